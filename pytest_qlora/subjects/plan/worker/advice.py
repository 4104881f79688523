"""The jobs that try variants of a recipe: changes that make it fit, the largest sizes that fit, and the page's grid."""

import gc
import itertools
from collections.abc import Callable, Iterator
from typing import Any, get_args

from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS

from pytest_qlora.core.cards import Architecture
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.usercode import builds_dpo
from pytest_qlora.lab.worker import progress
from pytest_qlora.subjects.memory.worker.window import worst_shape
from pytest_qlora.subjects.plan.evidence import (
    TIGHT_BELOW,
    Advice,
    AdviceJob,
    Alternative,
    Grid,
    GridJob,
    GridPoint,
    PlannedRun,
    fit_of,
)
from pytest_qlora.subjects.plan.worker.extrapolation import Extrapolator
from pytest_qlora.subjects.plan.worker.prediction import sampled_rows

Settings = dict[str, Any]

_LENGTH_STEP = 128
_MAX_ROWS, _MAX_TOKENS = 512, 1 << 19
_MARGIN = 0.03
"""The share of the card that a suggested size must also leave free, because an extrapolation is not exact."""


def advise(job: AdviceJob) -> Advice:
    """Find changes that make a run fit or, if it already fits, how far its batch and rows can grow."""
    gc.freeze()
    adviser, run = _Adviser(job), job.run
    needed = {kind: adviser.extrapolator.needed(run.on(kind)) for kind in get_args(Architecture) if job.other_cards}
    if fit_of(job.predicted.used_bytes, job.capacity_bytes) != "fits":
        return Advice(needed_bytes=needed, changes=adviser.changes())
    longest = adviser.longest_rows() if job.every_change else None
    return Advice(needed_bytes=needed, largest_batch=adviser.largest_batch(), longest_rows=longest)


def grid(job: GridJob) -> Grid:
    """Estimate the memory at several micro-batch sizes, lengths and ranks around the recipe's."""
    gc.freeze()
    extrapolator = Extrapolator(job.run, job.predicted)
    shape, rank = worst_shape(job.run.trainer, extrapolator.config), job.run.trainer.lora["r"]
    positions = max(shape.length, _max_positions(extrapolator.config))
    axes = (
        _nearest_values(shape.rows, (1, 2, 4, 8), 4),
        _nearest_values(shape.length, [length for length in (512, 1024, 2048, 4096) if length <= positions], 4),
        _nearest_values(rank, (8, 16, 64), 3),
    )
    settings, points = list(itertools.product(*axes)), []
    for done, (rows, length, r) in enumerate(settings):
        progress.report(done, len(settings))
        changes = (_batch(rows) if rows != shape.rows else {}) | (_length(length) if length != shape.length else {})
        tenants = extrapolator.tenants(job.run.changed(changes | {"lora.r": r}))
        points.append(GridPoint(rows=rows, length=length, rank=r, tenant_bytes=tenants))
    return Grid(points=points)


class _Adviser:
    def __init__(self, job: AdviceJob) -> None:
        self.job, self.extrapolator = job, Extrapolator(job.run, job.predicted)
        self.shape = worst_shape(job.run.trainer, self.extrapolator.config)
        self.budget = (1 - TIGHT_BELOW - _MARGIN) * job.capacity_bytes

    def needed(self, settings: Settings) -> int:
        run: PlannedRun = self.job.run.changed(settings)
        if "trainer.build" in settings:
            run = run.model_copy(update={"trainer": run.trainer.model_copy(update={"build": self.job.fused_trainer})})
        return self.extrapolator.needed(run)

    def change(self, what: str, settings: Settings) -> Alternative:
        return Alternative(what=what, settings=settings, needed_bytes=self.needed(settings))

    def largest_batch(self) -> Alternative:
        current = self.shape.rows
        most = max(current, min(_MAX_ROWS, _MAX_TOKENS // self.shape.length))
        rows = _largest_within(lambda n: self.needed(_batch(n)), self.budget, current, most) or current
        return self.change(f"{rows} rows" + " (no more were tried)" * (rows == most), _batch(rows))

    def longest_rows(self) -> Alternative:
        current, positions = self.shape.length, _max_positions(self.extrapolator.config)
        most = min(positions, _MAX_TOKENS // self.shape.rows) // _LENGTH_STEP
        length = max(current, self._longest({}, max(1, current // _LENGTH_STEP), most) or current)
        limit = " (the model's limit)" if length >= positions else " (no more were tried)"
        return self.change(f"{length:,} tokens" + limit * (length >= most * _LENGTH_STEP), _length(length))

    def changes(self) -> list[Alternative]:
        """Return each change that saves memory by itself.

        If none is enough, add a combination of as many as it takes.
        """
        now = self.job.predicted.used_bytes
        alone = []
        for change in self._tried_changes({}):
            if change.needed_bytes < 0.995 * now:
                alone.append(change)
            if change.needed_bytes <= self.budget and not self.job.every_change:
                break
        if len(alone) < 2 or any(change.needed_bytes <= self.budget for change in alone):
            return alone
        settings: Settings = {}
        taken: list[Alternative] = []
        for change in self._tried_changes(settings):
            if change.needed_bytes < 0.995 * (taken[-1].needed_bytes if taken else now):
                settings |= change.settings
                taken.append(change)
            if change.needed_bytes <= self.budget:
                break
        together = self.change("together: " + "; ".join(change.what for change in taken), dict(settings))
        return [*alone, together] if len(taken) > 1 else alone

    def _tried_changes(self, given: Settings) -> Iterator[Alternative]:
        """Estimate each change on top of `given`. The caller may add to `given` between changes."""
        for what, settings in self._possible_changes(given):
            try:
                yield self.change(what, given | settings)
            except BadInput:  # This trainer or base does not support the change.
                continue

    def _possible_changes(self, given: Settings) -> Iterator[tuple[str, Settings]]:
        """Yield the description and settings of each change that applies to the run, least harmful first."""
        run = self.job.run
        training, lora = run.trainer.training, run.trainer.lora
        for key in ("activation_checkpointing", "gradient_checkpointing"):
            if training.get(key) is False:
                yield "checkpointing", {f"training.{key}": True}
        if run.model.attn_implementation == "eager":
            yield "SDPA attention", {"base.attn_implementation": "sdpa"}
        if self.shape.rows > 1:
            yield "a smaller micro-batch", self._smaller_batch(given)
        current = run.trainer.build
        if current.digest != self.job.fused_trainer.digest and not builds_dpo(current.reference, current.root):
            yield "a fused loss", {"trainer.build": self.job.fused_trainer.reference}
        if not (run.model.quantization or {}).get("load_in_4bit"):
            bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
            bits |= {"bnb_4bit_compute_dtype": run.model.dtype} | (
                {"load_in_8bit": False} if run.model.quantization else {}
            )
            yield "a 4-bit base", {f"quantization.{key}": value for key, value in bits.items()}
        if (most := (self.shape.length - 1) // _LENGTH_STEP) >= 1:
            length = self._longest(given, min(2, most), most) or self.shape.length // 2
            yield f"shorter rows{self._truncation_clause(length)}", _length(length)
        if usual := DEFAULT_TARGETS.get(self.extrapolator.config.model_type):
            yield "fewer targets", {"lora.target_modules": list(usual)}
        if lora["r"] > 4:
            yield "a lower rank", {"lora.r": lora["r"] // 2, "lora.lora_alpha": lora["lora_alpha"] / 2}

    def _smaller_batch(self, given: Settings) -> Settings:
        """Return the largest smaller micro-batch that fits, or else a single row.

        It divides the current one, and accumulation rises to match, so an optimizer step sees the same rows as before.
        """
        current, steps = self.shape.rows, self.job.run.trainer.training.get("gradient_accumulation_steps", 1)
        options = [
            _batch(rows) | {"training.gradient_accumulation_steps": steps * current // rows}
            for rows in range(current - 1, 0, -1)
            if current % rows == 0
        ]
        if self.needed(given | options[-1]) > self.budget:
            return options[-1]
        return next(option for option in options if self.needed(given | option) <= self.budget)

    def _longest(self, given: Settings, low: int, high: int) -> int | None:
        """Return the longest row that fits, in tokens. `low` and `high` are in units of `_LENGTH_STEP`."""
        steps = _largest_within(lambda n: self.needed(given | _length(n * _LENGTH_STEP)), self.budget, low, high)
        return steps and steps * _LENGTH_STEP

    def _truncation_clause(self, length: int) -> str:
        """Return a clause that says what share of the rows `length` would cut, or "" if there is no data."""
        rows = sampled_rows(self.job.run, self.job.rows)
        cut = sum(len(row["input_ids"]) > length for row in rows)
        return f", which cuts {cut / len(rows):.0%} of them" if rows else ""


def _nearest_values(current: int, usual: Any, most: int) -> list[int]:
    """Return `current` and the usual values nearest to it by ratio: `most` in all, in ascending order."""
    return sorted(sorted({current, *usual}, key=lambda value: max(value / current, current / value))[:most])


def _batch(rows: int) -> Settings:
    return {"training.per_device_train_batch_size": rows, "training.per_device_eval_batch_size": rows}


def _length(length: int) -> Settings:
    return {"training.max_length": length}


def _max_positions(config: Any) -> int:
    return int(getattr(config.get_text_config(), "max_position_embeddings", None) or 32768)


def _largest_within(needed: Callable[[int], int], budget: float, low: int, high: int) -> int | None:
    """Return the largest n from `low` to `high` with `needed(n)` within the budget, or None if `low` exceeds it.

    Each call of `needed` is a trace. Memory is nearly linear in n, so a few interpolated guesses come close enough.
    """
    good, good_need = low, needed(low)
    if good_need > budget:
        return None
    bad, bad_need, guess = high + 1, 0, min(high, 2 * low)
    for _ in range(7):
        if good + 1 >= bad or good_need > 0.99 * budget:
            break
        last, last_need = good, good_need
        if (need := needed(guess)) <= budget:
            good, good_need = guess, need
        else:
            bad, bad_need = guess, need
        slope = (bad_need - good_need) / (bad - good) if bad_need else (good_need - last_need) / (good - last)
        guess = min(bad - 1, good + max(1, int((budget - good_need) / max(slope, 1))))
    return good
