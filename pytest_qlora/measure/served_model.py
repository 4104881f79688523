"""A named model behind a server, whose replies are budgeted and read as local ones are."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_qlora.core.evidence.cohorts import Completions
from pytest_qlora.core.evidence.serving import ServedReply
from pytest_qlora.core.files import json_digest
from pytest_qlora.core.jobs.completions import CompleteJob, ReadAnswersJob
from pytest_qlora.core.recipe.endpoint import Connection
from pytest_qlora.core.reply import Reply
from pytest_qlora.core.rows import Row
from pytest_qlora.data.adapter_files import Adapter
from pytest_qlora.data.base_files import has_tokenizer
from pytest_qlora.data.model_folder import chat_template_of
from pytest_qlora.faults import Fault, ScrambledAdapter
from pytest_qlora.measure.chat_client import Client, Question
from pytest_qlora.measure.lab import Lab
from pytest_qlora.measure.questions import ask_and_keep, question_for
from pytest_qlora.measure.samples import Sample
from pytest_qlora.measure.served_faults import NOISE, planted_request
from pytest_qlora.measure.steering import steering_for

_GROWTH = 4
"""A server cannot go on with a cut reply, so one that needs more room is asked for again with this many times more."""
_THOUGHT_TOKENS = 4096


@dataclass
class ServedModel:
    lab: Lab
    url: str
    name: str
    table: Connection
    adapter: Adapter | None
    """Whose tokenizer reads the replies. None: the base's."""
    folder: Path
    """Where its replies are kept."""
    request: dict[str, Any] = field(default_factory=dict)
    as_sent: Callable[[Row], Row] = lambda row: row
    prompt_lengths: dict[str, dict[int, tuple[int, int]]] = field(default_factory=dict)
    """By cohort and line: a prompt's tokens under the judged template, and as the server counts them."""
    _done: dict[str, Completions] = field(default_factory=dict)

    def completions(self, sample: Sample, job: CompleteJob, fault: Fault | None) -> Completions:
        """What `job` would generate on this machine."""
        key = json_digest([job.digest(), repr(fault)])
        if key not in self._done:
            self._done[key] = self._asked(sample, job, fault)
        return self._done[key]

    @functools.cached_property
    def _template(self) -> str:
        own = self.adapter.path if self.adapter and has_tokenizer(self.adapter.path) else None
        return chat_template_of(own or self.lab.base_folder)

    def question(self, row: Row, max_tokens: int, **more: Any) -> Question:
        row = self.as_sent(self.lab.in_mode(row))
        return question_for(row, self.name, max_tokens, templated=bool(self._template), more=self.request | more)

    def connect(self) -> Client:
        return Client(self.url, self.table, "scoring")

    def ask(self, questions: list[Question], label: str, *, planted: bool) -> list[ServedReply]:
        folder = self.folder / "controls" if planted else self.folder
        return ask_and_keep(self.lab.workers, self.connect, questions, folder, label)

    def _asked(self, sample: Sample, job: CompleteJob, fault: Fault | None) -> Completions:
        lab, room = self.lab, sample.table.answer_room
        plan = NOISE if isinstance(fault, ScrambledAdapter) else steering_for(lab, fault, sample)
        job = job.model_copy(update={"adapter": self.adapter and self.adapter.pinned})
        if plan:  # A local control skips the thought. Here the model may think first.
            job = job.model_copy(update={"max_new_tokens": max(job.max_new_tokens, room + _THOUGHT_TOKENS)})

        def question(index: int, max_tokens: int) -> Question:
            more, mode = planted_request(plan, index, room, self._template) if plan else ({}, {})
            row = sample.rows[index]
            row = row.model_copy(update={"chat_template_kwargs": row.chat_template_kwargs | mode})
            return self.question(row, max_tokens, **more)

        limits, replies = dict.fromkeys(range(len(sample.rows)), room), dict[int, ServedReply]()
        while True:
            asked = self.ask([question(*item) for item in limits.items()], job.label, planted=bool(plan))
            replies |= zip(limits, asked, strict=True)
            parts = [Reply(**reply.parts()) for reply in replies.values()]
            read = lab.workers.measure(ReadAnswersJob(label="reading the server's replies", asked=job, replies=parts))
            limits = {
                index: min(ceiling, _GROWTH * limits[index])
                for index, ceiling in read.ceilings_of_the_cut.items()
                if limits.get(index, ceiling) < ceiling
            }
            if not limits:
                break
        for row, ours, reply in zip(sample.rows, read.prompt_tokens, replies.values(), strict=True):
            if reply.prompt_tokens and not fault:
                self.prompt_lengths.setdefault(sample.name, {})[row.line] = (ours, reply.prompt_tokens)
        path = f"server: {self.name} at {self.url}"
        return Completions(generations=dict(enumerate(read.generations)), batches=[], stop_tokens=[], path=path)
