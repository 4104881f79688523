"""The geometry of the report's charts. The template draws them as inline SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from pytest_qlora.gate.decision import Judgement
from pytest_qlora.gate.receipt import Predicate
from pytest_qlora.report.views import CohortRow
from pytest_qlora.subjects.memory.evidence import MemoryTrace, Phase, PhasePeak
from pytest_qlora.subjects.rank.evidence import Frontier


@dataclass(frozen=True)
class Scale:
    """Maps values from `low` to `high` onto positions from `start` to `end`."""

    low: float
    high: float
    start: float = 0
    end: float = 100

    @classmethod
    def around(cls, values: Sequence[float], start: float = 0, end: float = 100) -> "Scale":
        margin = (max(values) - min(values)) * 0.07 or abs(values[0]) * 0.1 or 0.05
        return cls(min(values) - margin, max(values) + margin, start, end)

    def __call__(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * (value - self.low) / ((self.high - self.low) or 1), 2)

    @property
    def ticks(self) -> list[float]:
        rough = (self.high - self.low) / 6.5 or 1
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * times for times in (1, 2, 2.5, 5, 10) if power * times >= rough)
        return [round(n * step, 12) for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def forest_scale(rows: Sequence[CohortRow]) -> Scale:
    """Return a scale that covers zero and every cohort's interval and limit."""
    return Scale.around([0, *(value for row in rows for value in (row.low, row.high, row.limit or 0))])


@dataclass(frozen=True)
class MemoryChart:
    trace: MemoryTrace
    reserve: int
    phases: list[PhasePeak]
    """The highest peak of each phase."""
    scale: Scale


def memory_chart(run: Predicate) -> MemoryChart | None:
    for judgement, data in _judged(run, "MemoryTrace"):
        trace = MemoryTrace.model_validate(data)
        peaks = [*trace.peaks, *([trace.out_of_memory.during] if trace.out_of_memory else [])]
        by_phase = [[peak for peak in peaks if peak.phase == phase] for phase in get_args(Phase)]
        phases = [max(found, key=lambda peak: peak.used_bytes) for found in by_phase if found]
        most = max([trace.capacity_bytes, *(peak.used_bytes for peak in phases)])
        return MemoryChart(trace, judgement.limits.get("reserve", 0), phases, Scale(0, most * 1.005))
    return None


@dataclass(frozen=True)
class Ledger:
    rows: list[tuple[str, str, int]]
    """Each part's name, dtype and bytes."""
    total: int
    of: str
    """A phrase that says what `total` measures."""


def byte_ledger(run: Predicate) -> Ledger | None:
    """Break down the loaded base's bytes if a contract measured them, and otherwise those of the memory peak."""
    for _, data in _judged(run, "Inventory"):
        rows = [(f"{h['kind']} {h['name']}".strip(), h["dtype"], h["size_bytes"]) for h in data["holdings"]]
        rows.sort(key=lambda row: -row[2])
        rest = [(f"{len(rows) - 12} smaller holdings", "", sum(row[2] for row in rows[12:]))] * (len(rows) > 12)
        return Ledger(rows[:12] + rest, data["measured_bytes"], "measured after loading the base")
    if (memory := memory_chart(run)) and memory.phases:
        peak = max(memory.phases, key=lambda peak: peak.used_bytes)
        loaded = min(next((p.allocated_bytes for p in memory.phases if p.phase == "load"), 0), peak.allocated_bytes)
        rows = [
            ("tensors at the peak of loading", "", loaded),
            ("what training adds: adapter, activations, gradients, optimizer", "", peak.allocated_bytes - loaded),
            ("cached by the allocator", "", peak.reserved_bytes - peak.allocated_bytes),
            ("outside the allocator", "", peak.outside_bytes),
        ]
        return Ledger(rows, peak.used_bytes, f"at the peak, {peak}")
    return None


@dataclass(frozen=True)
class LineChart:
    """Points and axes for a drawing that is 480 wide and 240 high."""

    points: list[tuple[float, float]]
    x: Scale
    y: Scale

    @classmethod
    def of(cls, points: list[tuple[float, float]]) -> "LineChart":
        xs, ys = zip(*points, strict=True)
        return cls(points, Scale.around(xs, 52, 468), Scale.around(ys, 198, 22))


@dataclass(frozen=True)
class FrontierChart:
    frontier: Frontier
    cohort: str
    ranks: list[int]
    justified: list[int]
    line: LineChart
    """Each rank's score against its peak memory in MiB."""

    def crowded(self, index: int) -> bool:
        """Whether a label above this rank's point would cover a higher rank's."""
        (x, y), *later = ((self.line.x(x), self.line.y(y)) for x, y in self.line.points[index:])
        return any(abs(x - other_x) < 40 and abs(y - other_y) < 30 for other_x, other_y in later)


def frontier_chart(run: Predicate) -> FrontierChart | None:
    for judgement, data in _judged(run, "Frontier"):
        frontier, on = Frontier.model_validate(data), judgement.limits.get("on")
        cohort = str(on[0] if isinstance(on, list) and on else on)
        arms = [a for a in frontier.arms if all(a.scores.get(cohort) or [[]]) and math.isfinite(a.mean(cohort))]
        if arms:
            line = LineChart.of([(arm.peak_bytes / 2**20, arm.mean(cohort)) for arm in arms])
            justified = judgement.figures.get("justified_ranks", [])
            return FrontierChart(frontier, cohort, [arm.rank for arm in arms], justified, line)
    return None


@dataclass(frozen=True)
class StepChart:
    frame: LineChart
    """A chart with axes but no points."""
    curves: Mapping[str, Sequence[tuple[int, float, float, float]]]
    """For each training run, its checkpoints' step, score and interval."""
    levels: Mapping[str, float]
    """The scores of entries that have no step, such as the base."""


def step_chart(
    curves: Mapping[str, Sequence[tuple[int, float, float, float]]], levels: Mapping[str, float]
) -> StepChart | None:
    if not (points := [point for curve in curves.values() for point in curve]):
        return None
    steps, scores = (
        [0, *(point[0] for point in points)],
        [*levels.values(), *(end for point in points for end in point[2:])],
    )
    return StepChart(LineChart([], Scale.around(steps, 52, 468), Scale.around(scores, 198, 22)), curves, levels)


def loss_chart(run: Predicate) -> LineChart | None:
    points = [(float(step), loss) for step, loss in run.losses if loss is not None]
    return LineChart.of(points) if len(points) > 1 else None


def _judged(run: Predicate, kind: str) -> Iterator[tuple[Judgement, Any]]:
    """Yield each of the candidate's judgements on this kind of evidence, with the evidence's data."""
    for judgement in (j for result in run.results if not result.control for j in result.judgements):
        if run.evidence[judgement.evidence].kind == kind:
            yield judgement, run.evidence[judgement.evidence].data
