"""Estimates from a few layers: two shallow copies of the model are traced, and extrapolated to its depth."""

from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.lab.jobs import TrainerSpec
from pytest_qlora.lab.worker.load import load_config
from pytest_qlora.subjects.memory.worker.window import Observer, run_window, standard_schedule, worst_shape
from pytest_qlora.subjects.plan.evidence import PlannedRun, PredictedPeak, Tenant, highest
from pytest_qlora.subjects.plan.worker.checkpoint import Layout, checkpoint_layout, layer_and_part, staged
from pytest_qlora.subjects.plan.worker.record import record
from pytest_qlora.subjects.plan.worker.replay import by_phase, replay

Tenants = dict[Tenant, int]


class Sketcher:
    def __init__(self, run: PlannedRun, predicted: PredictedPeak) -> None:
        """`predicted` is the run's own peak with every layer traced, which corrects the sketches of its variants."""
        with staged(run.model) as base:
            self.config, layout = load_config(base), checkpoint_layout(base)
        self._layers = self.config.get_text_config().num_hidden_layers
        self._depths = shallow_depths(layout, self._layers)
        if run.trainer.lora.get("layers_to_transform") is not None:
            self._depths = None
        self._sketches: dict[str, Tenants] = {}
        self._run, self._predicted = run, predicted.tenant_bytes
        try:
            self._sketch(run)
        except BadInput:  # Some models cannot be cut short, such as those whose layers share a cache.
            self._depths = None

    def tenants(self, run: PlannedRun) -> Tenants:
        if run == self._run:
            return self._predicted
        sketch, own = self._sketch(run), self._sketch(self._run)
        # Depth adds fragmentation, in step with the activations, that shallow copies do not show.
        missed = self._predicted["fragmentation"] - own["fragmentation"]
        scale = min(1.0, sketch["activations"] / max(1, own["activations"]))
        return sketch | {"fragmentation": max(0, sketch["fragmentation"] + round(missed * scale))}

    def needed(self, run: PlannedRun) -> int:
        return sum(self.tenants(run).values())

    def _sketch(self, run: PlannedRun) -> Tenants:
        key = run.model_dump_json()
        if key not in self._sketches:
            self._sketches[key] = self._extrapolated(run) if self._depths else highest(_peaks(run)).tenant_bytes
        return self._sketches[key]

    def _extrapolated(self, run: PlannedRun) -> Tenants:
        assert self._depths
        few, more = self._depths
        shallow, deeper = _peaks(run, few), _peaks(run, more)
        stretch = (self._layers - more) / (more - few)
        phases: list[Tenants] = []
        for first, second in zip(shallow, deeper, strict=True):
            sizes = {
                t: size + round((size - first.tenant_bytes[t]) * stretch) for t, size in second.tenant_bytes.items()
            }
            phases.append(sizes | {"fragmentation": highest(deeper).tenant_bytes["fragmentation"]})
        return max(phases, key=lambda sizes: sum(sizes.values()))


def shallow_depths(layout: Layout, layers: int) -> tuple[int, int] | None:
    """Two depths that differ by one turn of the layers' pattern; None if that is no cheaper than the whole model."""
    kinds: list[set[Any]] = [set() for _ in range(layers)]
    for name, tensor in layout.items():
        if (found := layer_and_part(name)) and found[0] < layers:
            kinds[found[0]].add((found[1], tensor))
    # The first layer is never typical: its input needs no gradient.
    patterns = (
        (start + period, start + 2 * period)
        for period in range(1, layers)
        for start in range(1, layers)
        if 2 * start + 3 * period < layers and kinds[start:-period] == kinds[start + period :]
    )
    return min(patterns, key=sum, default=None)


def _peaks(run: PlannedRun, layers: int | None = None) -> list[PredictedPeak]:
    def window(spec: TrainerSpec, model: Any, tokenizer: Any, observer: Observer) -> None:
        run_window(spec, model, tokenizer, standard_schedule(spec, worst_shape(spec, model.config), [])[2:], observer)

    return by_phase(replay(record(run, window, layers), expandable=run.expandable_segments, chunked=False).peaks)
