"""Predicting memory without a GPU."""

from collections.abc import Mapping
from typing import Any

from pytest_qlora.core.cards import Architecture
from pytest_qlora.core.evidence.plan import Advice, Grid, PredictedPeak, Prediction
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.jobs.job import Job, ModelSpec, PinnedRows, TrainerSpec, UserFunction


class PlannedRun(Frozen):
    """A training on a kind of card."""

    model: ModelSpec
    trainer: TrainerSpec
    architecture: Architecture
    expandable_segments: bool
    processes: int = 1
    """More than one train together under DDP, each on a card of its own."""

    def on(self, architecture: Architecture) -> "PlannedRun":
        """The same run on other cards, with float16 and SDPA where they have no bfloat16 or FlashAttention."""
        return self.changed(self.substitutes(architecture)).model_copy(update={"architecture": architecture})

    def substitutes(self, architecture: Architecture) -> dict[str, Any]:
        if architecture != "turing":
            return {}
        settings: dict[str, Any] = {"base.dtype": "float16"} if self.model.dtype == "bfloat16" else {}
        if (self.model.quantization or {}).get("bnb_4bit_compute_dtype") == "bfloat16":
            settings["quantization.bnb_4bit_compute_dtype"] = "float16"
        if self.trainer.training["bf16"]:
            settings |= {"training.bf16": False, "training.fp16": True}
        if "flash" in (self.model.attn_implementation or ""):
            settings["base.attn_implementation"] = "sdpa"
        return settings

    def changed(self, settings: Mapping[str, Any]) -> "PlannedRun":
        """With other values in `[base]` and the library tables, each named as `table.key`."""

        def table(name: str) -> dict[str, Any]:
            return {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(f"{name}.")}

        quantization = (self.model.quantization or {}) | table("quantization")
        model = self.model.model_copy(update=table("base") | {"quantization": quantization or None})
        trainer = self.trainer.model_copy(update={"lora": self.trainer.lora | table("lora")})
        return self.model_copy(update={"model": model, "trainer": trainer.with_training(**table("training"))})


class PredictJob(Job[Prediction]):
    """The measured ledger's window, unless `lengths` or `in_their_order` asks for particular rows."""

    runs = "pytest_qlora.worker.predict.prediction:predict"
    evidence = Prediction
    uses_device = False

    run: PlannedRun
    capacities: list[int]
    """The target's usable bytes, then those of any other cards."""
    rows: PinnedRows | None = None
    in_their_order: bool = False
    lengths: list[int] | None = None
    adapter_bytes: int | None = None
    """Set to replace the recipe's rank by one at which the adapter takes this much in 16 bits."""


class AdviceJob(Job[Advice]):
    runs = "pytest_qlora.worker.predict.advice:advise"
    evidence = Advice
    uses_device = False

    run: PlannedRun
    predicted: PredictedPeak
    capacity_bytes: int
    fused_trainer: UserFunction
    rows: PinnedRows | None
    every_change: bool
    """Otherwise the search ends at the best next step."""
    other_cards: bool


class GridJob(Job[Grid]):
    runs = "pytest_qlora.worker.predict.advice:grid"
    evidence = Grid
    uses_device = False

    run: PlannedRun
    predicted: PredictedPeak
