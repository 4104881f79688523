"""The base and the candidate that `[scoring]` names."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import BadInput, CannotMeasure
from pytest_qlora.core.evidence.cohorts import Completions
from pytest_qlora.core.evidence.serving import ServedReply
from pytest_qlora.core.exchange import read_entry
from pytest_qlora.core.files import discard, json_digest, write_atomically
from pytest_qlora.core.jobs.completions import CompleteJob
from pytest_qlora.core.reply import Reply
from pytest_qlora.core.text import count
from pytest_qlora.data.adapter_files import Adapter
from pytest_qlora.faults import Fault
from pytest_qlora.measure.candidate import candidate
from pytest_qlora.measure.chat_client import Question
from pytest_qlora.measure.lab import Lab
from pytest_qlora.measure.questions import Kept, ask_and_keep
from pytest_qlora.measure.samples import Sample
from pytest_qlora.measure.served_model import ServedModel

_SPOT_CHECKS, _OPENING = 8, 24
_UNFINISHED = "unfinished"


@dataclass
class _RecipesModel(ServedModel):
    """A model of `[scoring]`. It can change under its name, so its replies outlive a run only if that run broke off."""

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
        """A few are asked again. One may differ, since greedy answers vary with the server's batches."""
        lab, files = self.lab, sorted(self.folder.glob("[0-9a-f]" * 64))
        earlier = [file for file in files if lab.workers.fresh_since <= file.stat().st_mtime < lab.started]
        sample = [kept for file in earlier[:_SPOT_CHECKS] if (kept := read_entry(file, Kept))]
        with tempfile.TemporaryDirectory(dir=lab.workers.scratch) as scratch:
            questions, label = [kept.question for kept in sample], "checking the answers of the last run"
            again = ask_and_keep(lab.workers, self.connect, questions, Path(scratch, self.folder.name), label)
        if (
            sum(_opening(kept.reply) != _opening(reply) for kept, reply in zip(sample, again, strict=True))
            > len(sample) // _SPOT_CHECKS
        ):
            discard(self.folder)
        elif earlier:
            lab.unverified.append(
                f"that {self.name} was one model throughout: {count(len(earlier), 'answer')} came from a run that "
                f"broke off, and {len(sample)} of them were asked again"
            )
        self._checked = True


def _opening(reply: Reply) -> str:
    return (reply.reasoning or reply.spoken).strip()[:_OPENING]


def served_models(lab: Lab) -> tuple[ServedModel, ServedModel]:
    """The base and the candidate of `[scoring]`."""
    table, adapter = lab.recipe.scoring, candidate(lab)
    assert table is not None

    def model(url: str, name: str, request: dict[str, Any], own: Adapter | None) -> ServedModel:
        folder = _folder_of(lab.workers.cache, lab.recipe.root) / json_digest([url, name, request, adapter.digest])
        return _RecipesModel(lab, url, name, table, own, folder, request)

    base, tuned = model(*table.of_the_base, None), model(table.url, table.model, table.request, adapter)
    lab.unverified += [
        f'that "{tuned.name}" at {tuned.url} is the candidate, and "{base.name}" at {base.url} its base: a server '
        "shows neither its weights nor their quantization",
        "the server's version, sampling defaults and stop tokens; and logits that are not finite or special tokens "
        "within an answer, which it does not pass on",
    ]
    return base, tuned


def _folder_of(cache: Path, project: Path) -> Path:
    return cache / "served" / json_digest(str(project.resolve()))


def forget_served_replies(cache: Path, project: Path) -> None:
    """At the end of a run that was not interrupted. They stay for the next one if the server failed in this one."""
    folder = _folder_of(cache, project)
    if (folder / _UNFINISHED).exists():
        (folder / _UNFINISHED).unlink()
    elif folder.exists():
        discard(folder)
