"""Quick estimates of memory: two copies of the base with few layers are traced, and extrapolated to its full depth."""

from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.lab.jobs import TrainerSpec
from pytest_qlora.lab.worker.load import load_config
from pytest_qlora.subjects.memory.worker.window import Observer, run_window, standard_schedule, worst_shape
from pytest_qlora.subjects.plan.evidence import PlannedRun, PredictedPeak, Tenant, highest_peak
from pytest_qlora.subjects.plan.worker.record import record
from pytest_qlora.subjects.plan.worker.replay import by_phase, replay
from pytest_qlora.subjects.plan.worker.weightless_base import Layout, config_only_base, layer_and_part, weights_layout

Tenants = dict[Tenant, int]


class Extrapolator:
    """Estimates the memory of variants of one run."""

    def __init__(self, run: PlannedRun, predicted: PredictedPeak) -> None:
        """`predicted` is the peak of `run` with every layer traced. It is used to correct the estimates."""
        with config_only_base(run.model) as base:
            self.config, layout = load_config(base), weights_layout(base)
        self._layers = self.config.get_text_config().num_hidden_layers
        self._depths = _shallow_depths(layout, self._layers)
        if run.trainer.lora.get("layers_to_transform") is not None:
            self._depths = None
        self._estimates: dict[str, Tenants] = {}
        self._run, self._predicted = run, predicted.tenant_bytes
        try:
            self._estimate(run)
        except BadInput:  # Some models cannot lose layers, such as those whose layers share a cache.
            self._depths = None

    def tenants(self, run: PlannedRun) -> Tenants:
        """Return the bytes of each tenant at the peak of a variant of the run."""
        if run == self._run:
            return self._predicted
        estimate, original = self._estimate(run), self._estimate(self._run)
        # The full model has more fragmentation than the shallow copies show. Add it in proportion to the activations.
        missed = self._predicted["fragmentation"] - original["fragmentation"]
        scale = min(1.0, estimate["activations"] / max(1, original["activations"]))
        return estimate | {"fragmentation": max(0, estimate["fragmentation"] + round(missed * scale))}

    def needed(self, run: PlannedRun) -> int:
        return sum(self.tenants(run).values())

    def _estimate(self, run: PlannedRun) -> Tenants:
        key = run.model_dump_json()
        if key not in self._estimates:
            self._estimates[key] = self._extrapolated(run) if self._depths else highest_peak(_peaks(run)).tenant_bytes
        return self._estimates[key]

    def _extrapolated(self, run: PlannedRun) -> Tenants:
        assert self._depths
        few, more = self._depths
        shallow, deeper = _peaks(run, few), _peaks(run, more)
        factor = (self._layers - more) / (more - few)
        phases: list[Tenants] = []
        for first, second in zip(shallow, deeper, strict=True):
            sizes = {
                t: size + round((size - first.tenant_bytes[t]) * factor) for t, size in second.tenant_bytes.items()
            }
            phases.append(sizes | {"fragmentation": highest_peak(deeper).tenant_bytes["fragmentation"]})
        return max(phases, key=lambda sizes: sum(sizes.values()))


def _shallow_depths(layout: Layout, layers: int) -> tuple[int, int] | None:
    """Return two numbers of layers that differ by one repeat of the base's pattern of layers.

    Return None if tracing both would be no cheaper than tracing the whole base.
    """
    kinds: list[set[Any]] = [set() for _ in range(layers)]
    for name, tensor in layout.items():
        if (found := layer_and_part(name)) and found[0] < layers:
            kinds[found[0]].add((found[1], tensor))
    # The pattern starts after the first layer, which differs because its input needs no gradient.
    patterns = (
        (start + period, start + 2 * period)
        for period in range(1, layers)
        for start in range(1, layers)
        if 2 * start + 3 * period < layers and kinds[start:-period] == kinds[start + period :]
    )
    return min(patterns, key=sum, default=None)


def _peaks(run: PlannedRun, layers: int | None = None) -> list[PredictedPeak]:
    """Trace only the two worst-shape steps of the standard schedule, and return their peaks."""

    def window(spec: TrainerSpec, model: Any, tokenizer: Any, observer: Observer) -> None:
        run_window(spec, model, tokenizer, standard_schedule(spec, worst_shape(spec, model.config), [])[2:], observer)

    return by_phase(replay(record(run, window, layers), expandable=run.expandable_segments, chunked=False).peaks)
