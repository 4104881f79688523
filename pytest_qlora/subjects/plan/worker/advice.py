"""What else would fit: changes to a recipe that does not, and the limits of one that does."""

import gc
import itertools
from collections.abc import Callable, Iterator
from typing import Any, get_args

from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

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
from pytest_qlora.subjects.plan.worker.prediction import sampled_rows
from pytest_qlora.subjects.plan.worker.sketch import Sketcher

Settings = dict[str, Any]

_LENGTH_STEP = 128
_MOST_ROWS, _MOST_TOKENS = 512, 1 << 19
_MARGIN = 0.03
"""Of the card, kept back from a size that is said to fit, because a sketch is not exact."""


def advise(job: AdviceJob) -> Advice:
    gc.freeze()
    adviser, run = _Adviser(job), job.run
    needed = {kind: adviser.sketcher.needed(run.on(kind)) for kind in get_args(Architecture) if job.other_cards}
    if fit_of(job.predicted.used_bytes, job.capacity_bytes) != "fits":
        return Advice(needed_bytes=needed, changes=adviser.changes())
    longest = adviser.longest_rows() if job.every_change else None
    return Advice(needed_bytes=needed, largest_batch=adviser.largest_batch(), longest_rows=longest)


def grid(job: GridJob) -> Grid:
    gc.freeze()
    sketcher = Sketcher(job.run, job.predicted)
    shape, rank = worst_shape(job.run.trainer, sketcher.config), job.run.trainer.lora["r"]
    positions = max(shape.length, _positions(sketcher.config))
    axes = (
        _around(shape.rows, (1, 2, 4, 8), 4),
        _around(shape.length, [length for length in (512, 1024, 2048, 4096) if length <= positions], 4),
        _around(rank, (8, 16, 64), 3),
    )
    settings, points = list(itertools.product(*axes)), []
    for done, (rows, length, r) in enumerate(settings):
        progress.report(done, len(settings))
        changes = (_batch(rows) if rows != shape.rows else {}) | (_length(length) if length != shape.length else {})
        tenants = sketcher.tenants(job.run.changed(changes | {"lora.r": r}))
        points.append(GridPoint(rows=rows, length=length, rank=r, tenant_bytes=tenants))
    return Grid(points=points)


def _around(own: int, usual: Any, most: int) -> list[int]:
    return sorted(sorted({own, *usual}, key=lambda value: max(value / own, own / value))[:most])


def _batch(rows: int) -> Settings:
    return {"training.per_device_train_batch_size": rows, "training.per_device_eval_batch_size": rows}


def _length(length: int) -> Settings:
    return {"training.max_length": length}


def _positions(config: Any) -> int:
    return int(getattr(config.get_text_config(), "max_position_embeddings", None) or 32768)


def largest_within(needed: Callable[[int], int], budget: float, low: int, high: int) -> int | None:
    """The largest n from `low` to `high` whose need is within budget. Needs are nearly linear, so few are asked for."""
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


class _Adviser:
    def __init__(self, job: AdviceJob) -> None:
        self.job, self.sketcher = job, Sketcher(job.run, job.predicted)
        self.shape = worst_shape(job.run.trainer, self.sketcher.config)
        self.budget = (1 - TIGHT_BELOW - _MARGIN) * job.capacity_bytes

    def needed(self, settings: Settings) -> int:
        run: PlannedRun = self.job.run.changed(settings)
        if "trainer.build" in settings:
            run = run.model_copy(update={"trainer": run.trainer.model_copy(update={"build": self.job.fused_trainer})})
        return self.sketcher.needed(run)

    def change(self, what: str, settings: Settings) -> Alternative:
        return Alternative(what=what, settings=settings, needed_bytes=self.needed(settings))

    def largest_batch(self) -> Alternative:
        own = self.shape.rows
        most = max(own, min(_MOST_ROWS, _MOST_TOKENS // self.shape.length))
        rows = largest_within(lambda n: self.needed(_batch(n)), self.budget, own, most) or own
        return self.change(f"{rows} rows" + " (no more were tried)" * (rows == most), _batch(rows))

    def longest_rows(self) -> Alternative:
        own, positions = self.shape.length, _positions(self.sketcher.config)
        most = min(positions, _MOST_TOKENS // self.shape.rows) // _LENGTH_STEP
        length = max(own, self._longest({}, max(1, own // _LENGTH_STEP), most) or own)
        limit = " (the model's limit)" if length >= positions else " (no more were tried)"
        return self.change(f"{length:,} tokens" + limit * (length >= most * _LENGTH_STEP), _length(length))

    def changes(self) -> list[Alternative]:
        """Each by itself; then, if none is enough, as many of them together as it takes."""
        now = self.job.predicted.used_bytes
        alone = []
        for change in self._candidates({}):
            if change.needed_bytes < 0.995 * now:
                alone.append(change)
            if change.needed_bytes <= self.budget and not self.job.every_change:
                break
        if len(alone) < 2 or any(change.needed_bytes <= self.budget for change in alone):
            return alone
        settings: Settings = {}
        taken: list[Alternative] = []
        for change in self._candidates(settings):
            if change.needed_bytes < 0.995 * (taken[-1].needed_bytes if taken else now):
                settings |= change.settings
                taken.append(change)
            if change.needed_bytes <= self.budget:
                break
        together = self.change("together: " + "; ".join(change.what for change in taken), dict(settings))
        return [*alone, together] if len(taken) > 1 else alone

    def _candidates(self, given: Settings) -> Iterator[Alternative]:
        """Each is tried on top of `given` as that is when its turn comes."""
        for what, settings in self._ideas(given):
            try:
                yield self.change(what, given | settings)
            except BadInput:  # This trainer or base cannot take it.
                continue

    def _ideas(self, given: Settings) -> Iterator[tuple[str, Settings]]:
        run = self.job.run
        training, lora = run.trainer.training, run.trainer.lora
        for key in ("activation_checkpointing", "gradient_checkpointing"):
            if training.get(key) is False:
                yield "checkpointing", {f"training.{key}": True}
        if run.model.attn_implementation == "eager":
            yield "SDPA attention", {"base.attn_implementation": "sdpa"}
        if self.shape.rows > 1:
            yield "a smaller micro-batch", self._smaller_batch(given)
        own = run.trainer.build
        if own.digest != self.job.fused_trainer.digest and not builds_dpo(own.reference, own.root):
            yield "a fused loss", {"trainer.build": self.job.fused_trainer.reference}
        if not (run.model.quantization or {}).get("load_in_4bit"):
            bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
            bits |= {"bnb_4bit_compute_dtype": run.model.dtype} | (
                {"load_in_8bit": False} if run.model.quantization else {}
            )
            yield "a 4-bit base", {f"quantization.{key}": value for key, value in bits.items()}
        if (most := (self.shape.length - 1) // _LENGTH_STEP) >= 1:
            length = self._longest(given, min(2, most), most) or self.shape.length // 2
            yield f"shorter rows{self._share_cut(length)}", _length(length)
        if usual := USUAL_TARGETS.get(self.sketcher.config.model_type):
            yield "fewer targets", {"lora.target_modules": list(usual)}
        if lora["r"] > 4:
            yield "a lower rank", {"lora.r": lora["r"] // 2, "lora.lora_alpha": lora["lora_alpha"] / 2}

    def _smaller_batch(self, given: Settings) -> Settings:
        """A divisor of the batch, so that an optimizer step sees the same rows as before."""
        own, steps = self.shape.rows, self.job.run.trainer.training.get("gradient_accumulation_steps", 1)
        options = [
            _batch(rows) | {"training.gradient_accumulation_steps": steps * own // rows}
            for rows in range(own - 1, 0, -1)
            if own % rows == 0
        ]
        if self.needed(given | options[-1]) > self.budget:
            return options[-1]
        return next(option for option in options if self.needed(given | option) <= self.budget)

    def _longest(self, given: Settings, low: int, high: int) -> int | None:
        steps = largest_within(lambda n: self.needed(given | _length(n * _LENGTH_STEP)), self.budget, low, high)
        return steps and steps * _LENGTH_STEP

    def _share_cut(self, length: int) -> str:
        rows = sampled_rows(self.job.run, self.job.rows)
        return (
            f", which cuts {sum(len(row['input_ids']) > length for row in rows) / len(rows):.0%} of them"
            if rows
            else ""
        )
