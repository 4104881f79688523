"""A plan for a terminal, as JSON and as one offline page."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, get_args

import jinja2
from tabulate import tabulate

from pytest_qlora.core.cards import CARDS, CONTEXT_BYTES, NCCL_BYTES, Card
from pytest_qlora.core.text import count
from pytest_qlora.core.units import GiB, format_size
from pytest_qlora.subjects.memory.evidence import Phase
from pytest_qlora.subjects.plan import estimates
from pytest_qlora.subjects.plan.evidence import (
    PERSISTENT,
    TIGHT_BELOW,
    Advice,
    Alternative,
    Grid,
    PredictedPeak,
    Prediction,
    Tenant,
    fit_of,
    highest,
)

VALIDATED_ON = ("H100", "H200")
_SERVED_TOKENS = 8192
_SPLITS = {
    "layer_split": 'the layers split over the cards, in one process: device_map="auto"',
    "fsdp": 'FSDP with QLoRA, which needs bnb_4bit_quant_storage="bfloat16"',
}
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
            elif advice and advice.needed_bytes:
                yield card, advice.needed_bytes[card.architecture]

    def sharded(self, gpus: int) -> dict[str, int]:
        activations = max(peak.tenant_bytes["activations"] for peak in self.prediction.peaks)
        footprint = estimates.full_fine_tuning(self.prediction.parameters, activations)
        return {name: estimates.per_gpu(footprint, gpus=gpus, stage=stage) for stage, name in enumerate(_SHARDING)}

    def split_over_cards(self) -> dict[str, int]:
        """The fullest card's bytes where the target's cards share the model; nothing for a single card."""
        if (gpus := self.target.count) == 1:
            return {}
        tenants, outer = self.peak.tenant_bytes, 2 * self.prediction.outer_parameters
        persistent = sum(tenants[tenant] for tenant in PERSISTENT)
        buckets = min(tenants["gradients"], tenants["adapters"])  # Only DDP has them.
        saved = min(self.prediction.saved_by_layers_bytes, tenants["activations"])
        passing = self.peak.used_bytes - persistent - saved
        run = estimates.Traced(self.prediction.layers, persistent - buckets - outer, outer, saved, passing)
        one_process = run._replace(passing=passing - NCCL_BYTES)
        return {"layer_split": estimates.layer_split(one_process, gpus=gpus), "fsdp": estimates.fsdp(run, gpus=gpus)}

    def changes(self, advice: Advice) -> list[Alternative]:
        """Those that save memory, least harmful first."""
        expanded = self.prediction.with_expandable_segments_bytes
        if not expanded or expanded >= 0.99 * self.peak.used_bytes:
            return advice.changes
        settings = {"target.expandable_segments": True}
        return [Alternative(what="expandable segments", settings=settings, needed_bytes=expanded), *advice.changes]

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
    where = "each of " * (plan.target.count > 1) + plan.target.name
    yield f"{plan.verdict}: needs {format_size(needed)} of {format_size(capacity)} on {where}, {margin}"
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


def split_lines(plan: Plan) -> Iterator[str]:
    if plan.verdict != "fits" and (splits := plan.split_over_cards()):
        yield ""
        yield "With the model shared between the cards (estimates by arithmetic, not traced), on the fullest card:"
        for way, needed in splits.items():
            yield _sized(plan, needed, _SPLITS[way])


def next_step_lines(plan: Plan, advice: Advice) -> Iterator[str]:
    """The largest batch where the run fits. Else the least harmful change that fits, or the one that saves most."""
    capacity, changes = plan.target.usable_bytes, plan.changes(advice)
    enough = next((change for change in changes if fit_of(change.needed_bytes, capacity) == "fits"), None)
    yield ""
    if advice.largest_batch:
        yield "The largest micro-batch that still fits:"
        yield from _change_lines(plan, advice.largest_batch)
    elif not enough and any(needed <= capacity for needed in plan.split_over_cards().values()):
        yield "The best next step is to share the model between the cards, as above."
    elif best := enough or min(changes, key=lambda change: change.needed_bytes, default=None):
        yield "The best next step:"
        yield from _change_lines(plan, best)
    yield from _nothing_is_enough(plan, advice)
    yield "More on request: --alternatives, --cards, --estimates (ZeRO and serving)."


def alternative_lines(plan: Plan, advice: Advice) -> Iterator[str]:
    yield ""
    if advice.largest_batch and advice.longest_rows:
        yield "The most that still fits, one change at a time:"
        yield from _change_lines(plan, advice.largest_batch, "a micro-batch of ")
        yield from _change_lines(plan, advice.longest_rows, "rows of ")
    else:
        yield "Changes, least harmful first:"
    for change in plan.changes(advice):
        yield from _change_lines(plan, change)
    yield from _nothing_is_enough(plan, advice)
    yield "~ is extrapolated from a few layers. To trace one in full, pass its keys with --set."


def _sized(plan: Plan, needed: int, title: str) -> str:
    return f"  {fit_of(needed, plan.target.usable_bytes):<6}{'~' + format_size(needed):>11}  {title}"


def _change_lines(plan: Plan, change: Alternative, prefix: str = "") -> Iterator[str]:
    yield _sized(plan, change.needed_bytes, prefix + change.what)
    yield from (f"{'':<23}{key} = {json.dumps(value)}" for key, value in change.settings.items())


def _nothing_is_enough(plan: Plan, advice: Advice) -> Iterator[str]:
    if not advice.largest_batch and all(c.needed_bytes > plan.target.usable_bytes for c in plan.changes(advice)):
        yield f"  No change of the recipe is enough for one {plan.target.model}."


def card_lines(plan: Plan | None = None, advice: Advice | None = None) -> Iterator[str]:
    """Every known card and, given a plan, the verdict on it."""
    needs = dict(plan.cards(advice)) if plan else {}
    rows = []
    for card in CARDS:
        row = [card.name, format_size(card.usable_bytes), "estimated" if card.estimated else "reported"]
        row.append("yes" if card.bf16 else "no")
        if plan and card in needs:
            sketched = "~" * (card.architecture != plan.target.architecture)
            row += [sketched + format_size(needs[card]), fit_of(needs[card], card.usable_bytes)]
        rows.append(row)
    headers = ["card", "usable", "size is", "bf16", *(["needed", "verdict"] if plan else [])]
    yield ""
    yield tabulate(rows, headers, tablefmt="plain", disable_numparse=True)


def estimate_lines(plan: Plan, gpus: int) -> Iterator[str]:
    yield ""
    yield "Estimates by arithmetic, not traced:"
    yield f"  Full fine-tuning, 18 bytes a parameter plus activations, on each of {count(gpus, 'GPU')}:"
    yield "    " + "; ".join(f"{name} {format_size(size)}" for name, size in plan.sharded(gpus).items())
    if (requests := plan.served_requests) is not None:
        per_token, left = plan.prediction.cache_bytes_per_token, format_size(plan.cache_bytes)
        yield f"  Serving merged 16-bit weights on {plan.target.name}, at {per_token:,} bytes of KV cache a token:"
        yield f"    the {left} left hold {count(requests, 'request')} of {_SERVED_TOKENS:,} tokens"


def plan_json(plan: Plan, advice: Advice | None, gpus: int) -> dict[str, Any]:
    peak, target = plan.peak, plan.target
    data = plan.over_data.peak_on(target.usable_bytes).model_dump(mode="json") if plan.over_data else None
    return {
        "verdict": plan.verdict,
        "peak_allocated_bytes": peak.allocated_bytes,
        "peak_reserved_bytes": peak.reserved_bytes,
        "needed_bytes": plan.needed_on(target),
        "source": "predicted",
        "target": {
            "name": target.name,
            "usable_bytes": target.usable_bytes,
            "estimated": target.estimated,
            "count": target.count,
        },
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
                "estimated": card.estimated,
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
            **{f"{way}_bytes_per_gpu": needed for way, needed in plan.split_over_cards().items()},
            "cache_bytes_per_token": plan.prediction.cache_bytes_per_token,
            "requests_of_8192_tokens": plan.served_requests,
        },
        "notes": list(plan.notes),
    }


def plan_page(plan: Plan, grid: Grid, rank: int) -> str:
    cards = CARDS if plan.target in CARDS else (plan.target, *CARDS)
    shape = plan.prediction.worst_shape
    data = {
        "tenants": get_args(Tenant),
        "tightBelow": TIGHT_BELOW,
        "cards": [
            {"name": card.name, "bytes": card.usable_bytes, "alike": card.architecture == plan.target.architecture}
            for card in cards
        ],
        "recipe": {"card": plan.target.name, "rows": shape.rows, "length": shape.length, "rank": rank},
        "points": [point.model_dump() for point in grid.points],
    }
    source = resources.files(__package__).joinpath("plan_page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    return template.render(plan=plan, data=data, validated=", ".join(VALIDATED_ON))
