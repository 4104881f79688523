"""A plan, for a terminal and as JSON."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from pytest_qlora.core import estimates
from pytest_qlora.core.cards import CARDS, CONTEXT_BYTES, Card
from pytest_qlora.core.evidence.memory import Phase
from pytest_qlora.core.evidence.plan import Advice, Alternative, PredictedPeak, Prediction, Tenant, fit_of, highest
from pytest_qlora.core.text import count
from pytest_qlora.core.units import GiB, format_size

VALIDATED_ON = ("H200",)
_SERVED_TOKENS = 8192
_SHARDING = ("no sharding", "ZeRO-1", "ZeRO-2", "ZeRO-3 or FSDP")


@dataclass(frozen=True)
class Plan:
    model: str
    target: Card
    prediction: Prediction
    over_data: Prediction | None
    notes: Sequence[str]

    @property
    def peak(self) -> PredictedPeak:
        return self.prediction.peak_on(self.target.usable_bytes)

    @property
    def phases(self) -> list[PredictedPeak]:
        peaks = self.prediction.peaks_on(self.target.usable_bytes)
        return [highest(found) for phase in get_args(Phase) if (found := [p for p in peaks if p.phase == phase])]

    def needed_on(self, card: Card) -> int:
        """On a card of the target's architecture, for the worst shape or the data, whichever needs more."""
        return max(found.peak_on(card.usable_bytes).used_bytes for found in (self.prediction, self.over_data) if found)

    @property
    def verdict(self) -> str:
        return fit_of(self.needed_on(self.target), self.target.usable_bytes)

    def cards(self, advice: Advice | None) -> Iterator[tuple[Card, int]]:
        for card in CARDS:
            if card.architecture == self.target.architecture:
                yield card, self.needed_on(card)
            elif advice:
                yield card, advice.needed_bytes[card.architecture]

    def sharded(self, gpus: int) -> dict[str, int]:
        activations = max(peak.tenant_bytes["activations"] for peak in self.prediction.peaks)
        footprint = estimates.full_fine_tuning(self.prediction.parameters, activations)
        return {name: estimates.per_gpu(footprint, gpus=gpus, stage=stage) for stage, name in enumerate(_SHARDING)}

    @property
    def cache_bytes(self) -> int:
        """What merged 16-bit weights leave of the target."""
        return max(0, self.target.usable_bytes - CONTEXT_BYTES - 2 * self.prediction.parameters)

    @property
    def served_requests(self) -> int | None:
        if not (per_token := self.prediction.cache_bytes_per_token):
            return None
        return estimates.concurrent_requests(self.cache_bytes, bytes_per_token=per_token, tokens=_SERVED_TOKENS)


def answer_lines(plan: Plan) -> Iterator[str]:
    peak, needed, capacity = plan.peak, plan.needed_on(plan.target), plan.target.usable_bytes
    margin = f"{format_size(needed - capacity)} over" if needed > capacity else f"{1 - needed / capacity:.0%} spare"
    yield f"{plan.verdict}: needs {format_size(needed)} of {format_size(capacity)} on {plan.target.name}, {margin}"
    yield f"  {plan.model}: {plan.prediction.parameters:,} parameters, {plan.prediction.trainable_parameters:,} trained"
    yield f"  The predicted peak is in {peak}."
    if plan.over_data:
        real = format_size(plan.over_data.peak_on(capacity).used_bytes)
        yield f"  The worst shape needs {format_size(peak.used_bytes)}; the data, in its order, {real}."
    yield from (f"  {note}" for note in plan.notes)
    tenants: list[Tenant] = list(get_args(Tenant))
    yield ""
    yield f"{'GiB':<14}" + "".join(f"{phase.phase:>11}" for phase in plan.phases)
    rows = {tenant: [phase.tenant_bytes[tenant] for phase in plan.phases] for tenant in tenants}
    totals = {"total": [p.used_bytes for p in plan.phases], "  allocated": [p.allocated_bytes for p in plan.phases]}
    for name, sizes in [*rows.items(), *totals.items(), ("  reserved", [p.reserved_bytes for p in plan.phases])]:
        yield f"{name:<14}" + "".join(f"{size / GiB:>11.2f}" for size in sizes)


def alternative_lines(plan: Plan, advice: Advice) -> Iterator[str]:
    capacity = plan.target.usable_bytes

    def lines(title: str, change: Alternative) -> Iterator[str]:
        yield f"  {fit_of(change.needed_bytes, capacity):<6}{'~' + format_size(change.needed_bytes):>11}  {title}"
        yield from (f"{'':<23}{key} = {json.dumps(value)}" for key, value in change.settings.items())

    yield ""
    if advice.largest_batch and advice.longest_rows:
        yield "The most that still fits, one change at a time:"
        yield from lines(f"a micro-batch of {advice.largest_batch.what}", advice.largest_batch)
        yield from lines(f"rows of {advice.longest_rows.what}", advice.longest_rows)
    else:
        yield "Changes, least harmful first:"
    expanded = plan.prediction.with_expandable_segments_bytes
    changes = advice.changes
    if expanded and expanded < 0.99 * plan.peak.used_bytes:
        settings = {"target.expandable_segments": True}
        changes = [Alternative(what="expandable segments", settings=settings, needed_bytes=expanded), *changes]
    for change in changes:
        yield from lines(change.what, change)
    if not advice.largest_batch and all(change.needed_bytes > capacity for change in changes):
        yield f"  None is enough for {plan.target.name}; it takes a larger card or a smaller base."
    yield ""
    yield f"{'card':<11}{'usable':>11}{'needed':>12}  {'verdict':<9}bf16"
    for card, needed in plan.cards(advice):
        size = "~" * (card.architecture != plan.target.architecture) + format_size(needed)
        fit = fit_of(needed, card.usable_bytes)
        bf16 = "yes" if card.bf16 else "no: planned in float16"
        yield f"{card.name:<11}{format_size(card.usable_bytes):>11}{size:>12}  {fit:<9}{bf16}"
    yield "~ is extrapolated from a few layers. To trace one in full, pass its --set or --gpu."


def estimate_lines(plan: Plan, gpus: int) -> Iterator[str]:
    yield ""
    yield "Estimates by arithmetic, not traced:"
    yield f"  Full fine-tuning, 18 bytes a parameter plus activations, on each of {count(gpus, 'GPU')}:"
    yield "    " + "; ".join(f"{name} {format_size(size)}" for name, size in plan.sharded(gpus).items())
    if (requests := plan.served_requests) is not None:
        per_token, left = plan.prediction.cache_bytes_per_token, format_size(plan.cache_bytes)
        yield f"  Serving merged 16-bit weights on {plan.target.name}, at {per_token:,} bytes of KV cache a token:"
        yield f"    the {left} left hold {count(requests, 'request')} of {_SERVED_TOKENS:,} tokens"
    yield ""
    yield f"Predictions were validated on the {', '.join(VALIDATED_ON)}; for other cards, their kernels are modelled."


def plan_json(plan: Plan, advice: Advice | None, gpus: int) -> dict[str, Any]:
    peak, target = plan.peak, plan.target
    data = plan.over_data.peak_on(target.usable_bytes).model_dump(mode="json") if plan.over_data else None
    return {
        "verdict": plan.verdict,
        "peak_allocated_bytes": peak.allocated_bytes,
        "peak_reserved_bytes": peak.reserved_bytes,
        "needed_bytes": plan.needed_on(target),
        "source": "predicted",
        "target": {"name": target.name, "usable_bytes": target.usable_bytes},
        "validated_on": list(VALIDATED_ON),
        "parameters": plan.prediction.parameters,
        "trainable_parameters": plan.prediction.trainable_parameters,
        "tenant_bytes": peak.tenant_bytes,
        "phases": [phase.model_dump(mode="json") for phase in plan.phases],
        "data": data,
        "cards": [
            {
                "name": card.name,
                "usable_bytes": card.usable_bytes,
                "bf16": card.bf16,
                "needed_bytes": needed,
                "verdict": fit_of(needed, card.usable_bytes),
            }
            for card, needed in plan.cards(advice)
        ],
        "alternatives": advice and advice.model_dump(mode="json", exclude={"needed_bytes"}),
        "estimates": {
            "gpus": gpus,
            "full_fine_tuning_bytes_per_gpu": list(plan.sharded(gpus).values()),
            "cache_bytes_per_token": plan.prediction.cache_bytes_per_token,
            "requests_of_8192_tokens": plan.served_requests,
        },
        "notes": list(plan.notes),
    }
