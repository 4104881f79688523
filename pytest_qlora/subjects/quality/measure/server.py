"""Gets answers from the served base and candidate that the recipe's `[scoring]` table names."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import BadInput, CannotMeasure
from pytest_qlora.core.files import discard, json_digest, write_atomically
from pytest_qlora.core.recipe.sources import Connection
from pytest_qlora.core.reply import Reply
from pytest_qlora.core.rows import Row
from pytest_qlora.core.text import count
from pytest_qlora.data.adapter_files import Adapter
from pytest_qlora.data.base_files import has_tokenizer
from pytest_qlora.data.model_folder import chat_template_of
from pytest_qlora.engine.client import Client, Question
from pytest_qlora.engine.evidence import CompleteJob, Completions, ReadAnswersJob, ServedReply
from pytest_qlora.engine.requests import StoredReply, ask_and_keep, question_for
from pytest_qlora.lab.candidate import candidate
from pytest_qlora.lab.exchange import read_entry
from pytest_qlora.lab.faults import Fault, ScrambledAdapter
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.quality.measure.samples import Sample
from pytest_qlora.subjects.quality.measure.steering import NOISE, planted_request, steering_for

_GROWTH = 4
"""A server cannot continue a cut reply, so the request is repeated with this many times the token limit."""
_THOUGHT_TOKENS = 4096
_SPOT_CHECKS = 8
"""How many of an earlier run's replies are requested again, to see whether the served model has changed."""
_OPENING_CHARACTERS = 24
_UNFINISHED = "unfinished"
"""The name of the marker file which records that the server failed during this run."""


@dataclass
class ServedModel:
    """A model behind an OpenAI-compatible server, which answers a cohort's rows in place of local generation."""

    lab: Lab
    url: str
    name: str
    table: Connection
    adapter: Adapter | None
    """The adapter whose tokenizer is used to read the replies. None means the base's tokenizer."""
    folder: Path
    """The folder in which the server's replies are cached."""
    request: dict[str, Any] = field(default_factory=dict)
    as_sent: Callable[[Row], Row] = lambda row: row
    """Changes a row just before it is sent to the server."""
    prompt_lengths: dict[str, dict[int, tuple[int, int]]] = field(default_factory=dict)
    """By cohort and line: a prompt's length in tokens with our chat template, and as the server counted it."""
    _done: dict[str, Completions] = field(default_factory=dict)

    def completions(self, sample: Sample, job: CompleteJob, fault: Fault | None) -> Completions:
        """Get from the server the answers that `job` would generate on this machine."""
        key = json_digest([job.digest(), repr(fault)])
        if key not in self._done:
            self._done[key] = self._request_completions(sample, job, fault)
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

    def _request_completions(self, sample: Sample, job: CompleteJob, fault: Fault | None) -> Completions:
        lab, room = self.lab, sample.table.answer_room
        plan = NOISE if isinstance(fault, ScrambledAdapter) else steering_for(lab, fault, sample)
        job = job.model_copy(update={"adapter": self.adapter and self.adapter.pinned})
        if plan:  # A local control skips the reasoning, but a served model may reason first and needs room for that.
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


@dataclass
class _ScoringModel(ServedModel):
    """A model that `[scoring]` names.

    The server may later serve other weights under the same name. So cached replies are reused only after a run that did
    not finish, and only after a spot check.
    """

    _checked: bool = False

    def completions(self, sample: Sample, job: CompleteJob, fault: Fault | None) -> Completions:
        done = super().completions(sample, job, fault)
        lengths = self.prompt_lengths.get(sample.name, {}).values()
        if 2 * sum(ours != theirs for ours, theirs in lengths) > len(lengths):
            self.lab.unverified.append(
                f"the chat template of {self.name}: on {sample.name} the server's prompts differ in length from ours"
            )
        return done

    def ask(self, questions: list[Question], label: str, *, planted: bool) -> list[ServedReply]:
        try:
            if not self._checked:
                self._check_earlier_replies()
            return super().ask(questions, label, planted=planted)
        except (CannotMeasure, BadInput):
            write_atomically(self.folder.parent / _UNFINISHED, "")
            raise

    def _check_earlier_replies(self) -> None:
        """Request a few of an earlier run's replies again, and discard all of them if the model seems to have changed.

        One in eight may differ, because greedy answers vary with the server's batches.
        """
        lab, files = self.lab, sorted(self.folder.glob("[0-9a-f]" * 64))
        earlier = [file for file in files if lab.workers.fresh_since <= file.stat().st_mtime < lab.started]
        sample = [kept for file in earlier[:_SPOT_CHECKS] if (kept := read_entry(file, StoredReply))]
        with tempfile.TemporaryDirectory(dir=lab.workers.scratch) as scratch:
            questions, label = [kept.question for kept in sample], "checking the answers of the last run"
            again = ask_and_keep(lab.workers, self.connect, questions, Path(scratch, self.folder.name), label)
        changed = sum(_opening(kept.reply) != _opening(reply) for kept, reply in zip(sample, again, strict=True))
        if changed > len(sample) // _SPOT_CHECKS:
            discard(self.folder)
        elif earlier:
            lab.unverified.append(
                f"that {self.name} was one model throughout: {count(len(earlier), 'answer')} came from a run that "
                f"broke off, and {len(sample)} of them were asked again"
            )
        self._checked = True


def served_models(lab: Lab) -> tuple[ServedModel, ServedModel]:
    """Return the served base and candidate, and note for the receipt what a server leaves unverified."""
    table, adapter = lab.recipe.scoring, candidate(lab)
    assert table is not None

    def model(url: str, name: str, request: dict[str, Any], own: Adapter | None) -> ServedModel:
        folder = _replies_folder(lab.workers.cache, lab.recipe.root) / json_digest([url, name, request, adapter.digest])
        return _ScoringModel(lab, url, name, table, own, folder, request)

    base, tuned = model(*table.of_the_base, None), model(table.url, table.model, table.request, adapter)
    lab.unverified += [
        f'that "{tuned.name}" at {tuned.url} is the candidate, and "{base.name}" at {base.url} its base: a server '
        "shows neither its weights nor their quantization",
        "the server's version, sampling defaults and stop tokens; and logits that are not finite or special tokens "
        "within an answer, which it does not pass on",
    ]
    return base, tuned


def forget_served_replies(cache: Path, project: Path) -> None:
    """Delete the cached replies at the end of an uninterrupted run. Keep them if the server failed during it."""
    folder = _replies_folder(cache, project)
    if (folder / _UNFINISHED).exists():
        (folder / _UNFINISHED).unlink()
    elif folder.exists():
        discard(folder)


def _replies_folder(cache: Path, project: Path) -> Path:
    return cache / "served" / json_digest(str(project.resolve()))


def _opening(reply: Reply) -> str:
    return (reply.reasoning or reply.spoken).strip()[:_OPENING_CHARACTERS]
