"""Shows a plan as terminal text, as JSON or as a self-contained HTML page."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, get_args

import jinja2

from pytest_qlora.core.cards import CARDS, CONTEXT_BYTES, NCCL_BYTES, Card
from pytest_qlora.core.text import count, table_lines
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
    highest_peak,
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
    """The predictions for one recipe and target, and the figures that follow from them."""

    model: str
    target: Card
    prediction: Prediction
    over_data: Prediction | None
    """The prediction for the recipe's training rows, if it has any."""
    notes: Sequence[str]

    @property
    def peak(self) -> PredictedPeak:
        return self.prediction.peak_on(self.target.usable_bytes)

    @property
    def phases(self) -> list[PredictedPeak]:
        """The highest peak of each phase, over all steps."""
        peaks = self.prediction.peaks_on(self.target.usable_bytes)
        return [highest_peak(found) for phase in get_args(Phase) if (found := [p for p in peaks if p.phase == phase])]

    def needed_on(self, card: Card) -> int:
        """Return the bytes needed on a card of the target's architecture, for the worst shape or the data if higher."""
        return max(found.peak_on(card.usable_bytes).used_bytes for found in (self.prediction, self.over_data) if found)

    @property
    def verdict(self) -> str:
        return fit_of(self.needed_on(self.target), self.target.usable_bytes)

    def cards(self, advice: Advice | None) -> Iterator[tuple[Card, int]]:
        """Yield each known card with the bytes needed on it. Other architectures than the target's need `advice`."""
        for card in CARDS:
            if card.architecture == self.target.architecture:
                yield card, self.needed_on(card)
            elif advice and advice.needed_bytes:
                yield card, advice.needed_bytes[card.architecture]

    def sharded(self, gpus: int) -> dict[str, int]:
        """Estimate the bytes per GPU of full fine-tuning, for each kind of sharding."""
        activations = max(peak.tenant_bytes["activations"] for peak in self.prediction.peaks)
        footprint = estimates.full_fine_tuning(self.prediction.parameters, activations)
        return {name: estimates.per_gpu(footprint, gpus=gpus, stage=stage) for stage, name in enumerate(_SHARDING)}

    def split_over_cards(self) -> dict[str, int]:
        """Estimate the fullest card's bytes for each way to split the model. The result is empty for a single card."""
        if (gpus := self.target.count) == 1:
            return {}
        tenants, outer = self.peak.tenant_bytes, 2 * self.prediction.outer_parameters
        persistent = sum(tenants[tenant] for tenant in PERSISTENT)
        buckets = min(tenants["gradients"], tenants["adapters"])  # Only DDP needs gradient buckets.
        saved = min(self.prediction.saved_by_layers_bytes, tenants["activations"])
        temporary = self.peak.used_bytes - persistent - saved
        run = estimates.TracedPeak(self.prediction.layers, persistent - buckets - outer, outer, saved, temporary)
        one_process = run._replace(temporary=temporary - NCCL_BYTES)
        return {"layer_split": estimates.layer_split(one_process, gpus=gpus), "fsdp": estimates.fsdp(run, gpus=gpus)}

    def changes(self, advice: Advice) -> list[Alternative]:
        """Return the changes that save memory, least harmful first."""
        expanded = self.prediction.with_expandable_segments_bytes
        if not expanded or expanded >= 0.99 * self.peak.used_bytes:
            return advice.changes
        settings = {"target.expandable_segments": True}
        return [Alternative(what="expandable segments", settings=settings, needed_bytes=expanded), *advice.changes]

    @property
    def cache_bytes(self) -> int:
        """The bytes left for a KV cache when the target serves the merged 16-bit weights."""
        return max(0, self.target.usable_bytes - CONTEXT_BYTES - 2 * self.prediction.parameters)

    @property
    def served_requests(self) -> int | None:
        """How many requests of `_SERVED_TOKENS` tokens fit in that cache, or None if the config does not say."""
        if not (per_token := self.prediction.cache_bytes_per_token):
            return None
        return estimates.concurrent_requests(self.cache_bytes, bytes_per_token=per_token, tokens=_SERVED_TOKENS)


def answer_lines(plan: Plan) -> Iterator[str]:
    """Yield whether the run fits, the notes, and a table of memory by tenant and phase."""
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
    yield ""
    yield from _phase_table(plan.phases)


def split_lines(plan: Plan) -> Iterator[str]:
    """Yield estimates for splitting the model over the target's cards, unless the run fits without that."""
    if plan.verdict != "fits" and (splits := plan.split_over_cards()):
        yield ""
        yield "With the model shared between the cards (estimates by arithmetic, not traced), on the fullest card:"
        rows = [Alternative(what=_SPLITS[way], settings={}, needed_bytes=needed) for way, needed in splits.items()]
        yield from _change_table(plan, rows)


def next_step_lines(plan: Plan, advice: Advice) -> Iterator[str]:
    """Yield one suggestion.

    For a run that fits, it is the largest micro-batch. Otherwise it is the least harmful change that fits or, failing
    that, the change that saves most.
    """
    capacity, changes = plan.target.usable_bytes, plan.changes(advice)
    enough = next((change for change in changes if fit_of(change.needed_bytes, capacity) == "fits"), None)
    yield ""
    if advice.largest_batch:
        yield "The largest micro-batch that still fits:"
        yield from _change_table(plan, [advice.largest_batch])
    elif not enough and any(needed <= capacity for needed in plan.split_over_cards().values()):
        yield "The best next step is to share the model between the cards, as above."
    elif best := enough or min(changes, key=lambda change: change.needed_bytes, default=None):
        yield "The best next step:"
        yield from _change_table(plan, [best])
    yield from _nothing_is_enough(plan, advice)
    yield "For more, add --alternatives, --cards or --estimates (ZeRO and serving)."


def alternative_lines(plan: Plan, advice: Advice) -> Iterator[str]:
    """Yield every change that saves memory or, for a run that fits, the largest sizes that still fit."""
    changes = plan.changes(advice)
    yield ""
    if advice.largest_batch and advice.longest_rows:
        yield "The most that still fits, one change at a time:"
        limits = {"a micro-batch of": advice.largest_batch, "rows of": advice.longest_rows}
        named = [limit.model_copy(update={"what": f"{prefix} {limit.what}"}) for prefix, limit in limits.items()]
        changes = [*named, *changes]
    else:
        yield "Changes, least harmful first:"
    yield from _change_table(plan, changes)
    yield from _nothing_is_enough(plan, advice)
    yield "Sizes marked ~ are extrapolated from a few layers. To trace a change in full, pass its keys with --set."


def card_lines(plan: Plan | None = None, advice: Advice | None = None) -> Iterator[str]:
    """Yield a table of the known cards. Given a plan, add the memory needed on each and whether it fits."""
    needs = dict(plan.cards(advice)) if plan else {}
    rows = []
    for card in CARDS:
        row = [card.name, format_size(card.usable_bytes), "estimated" if card.estimated else "reported"]
        row.append("yes" if card.bf16 else "no")
        if plan and card in needs:
            mark = "~" * (card.architecture != plan.target.architecture)
            row += [mark + format_size(needs[card]), fit_of(needs[card], card.usable_bytes)]
        rows.append(row)
    headers = ["card", "usable", "size is", "bf16", *(["needed", "verdict"] if plan else [])]
    yield ""
    yield from table_lines(rows, headers)


def estimate_lines(plan: Plan, gpus: int) -> Iterator[str]:
    """Yield the estimates for full fine-tuning on `gpus` GPUs, and for serving on the target."""
    yield ""
    yield "Estimates by arithmetic, not traced:"
    yield f"  Full fine-tuning, 18 bytes a parameter plus activations, on each of {count(gpus, 'GPU')}:"
    yield "    " + "; ".join(f"{name} {format_size(size)}" for name, size in plan.sharded(gpus).items())
    if (requests := plan.served_requests) is not None:
        per_token, left = plan.prediction.cache_bytes_per_token, format_size(plan.cache_bytes)
        yield f"  Serving merged 16-bit weights on {plan.target.name}, at {per_token:,} bytes of KV cache a token:"
        yield f"    the {left} left hold {count(requests, 'request')} of {_SERVED_TOKENS:,} tokens"


def plan_json(plan: Plan, advice: Advice | None, gpus: int) -> dict[str, Any]:
    """Return the object that `qlora plan --json` prints."""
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
    """Return an HTML page on which the reader can vary the card, micro-batch, length and rank."""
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


def _phase_table(phases: Sequence[PredictedPeak]) -> list[str]:
    sizes = {tenant: [phase.tenant_bytes[tenant] for phase in phases] for tenant in get_args(Tenant)}
    sizes["total"] = [phase.used_bytes for phase in phases]
    sizes["torch allocated"] = [phase.allocated_bytes for phase in phases]
    sizes["torch reserved"] = [phase.reserved_bytes for phase in phases]
    rows = [[name, *(f"{size / GiB:.2f}" for size in row)] for name, row in sizes.items()]
    return table_lines(rows, ["GiB", *(phase.phase for phase in phases)], align="<" + ">" * len(phases))


def _change_table(plan: Plan, changes: Sequence[Alternative]) -> list[str]:
    """Return an indented row for each change, with the settings that make it on the rows below."""
    rows = []
    for change in changes:
        needed = change.needed_bytes
        rows.append([fit_of(needed, plan.target.usable_bytes), f"~{format_size(needed)}", change.what])
        rows += [["", "", f"{key} = {json.dumps(value)}"] for key, value in change.settings.items()]
    return [f"  {line}" for line in table_lines(rows, align="<>")]


def _nothing_is_enough(plan: Plan, advice: Advice) -> Iterator[str]:
    if not advice.largest_batch and all(c.needed_bytes > plan.target.usable_bytes for c in plan.changes(advice)):
        yield f"  No change of the recipe is enough for one {plan.target.model}."
