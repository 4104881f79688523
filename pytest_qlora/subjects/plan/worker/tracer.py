"""Running torch code without its arithmetic, and noting each storage's birth and death."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_qlora.core.cards import Architecture
from pytest_qlora.subjects.plan.evidence import Tenant
from pytest_qlora.subjects.plan.worker import kernels
from pytest_qlora.subjects.plan.worker.hollow import hollow_tensor, is_hollow
from pytest_qlora.subjects.plan.worker.shapes import origin_of, result_of, signature
from pytest_qlora.subjects.plan.worker.trace import Origin, Trace

aten = torch.ops.aten
Tensor = torch.Tensor
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_IN_PLACE_IN_BACKWARD = (aten.add.Tensor, aten.index_put.default, aten.scatter.src, aten.scatter_add.default)
"""Autograd runs these in place on a tensor that nobody else holds, except under a dispatch mode such as ours."""


class Tracer(TorchDispatchMode):
    def __init__(self, architecture: Architecture, processes: int = 1) -> None:
        super().__init__()
        self.trace = Trace(processes=processes)
        self.tenant: Tenant = "weights"
        self.architecture = architecture
        self._handlers: dict[Any, Handler] = {}
        self._living: dict[int, tuple[int, Any]] = {}
        self._workspaces: set[tuple[str, bool]] = set()
        self._on_host = False
        self._maybe_in_place: tuple[int, int, int] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that hides a handler from torch.compile would double our cost.

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if self._maybe_in_place:
            self._settle_in_place()
        handler = self._handlers.get(op) or self._handlers.setdefault(op, self._handler_for(op))
        return handler(op, args, kwargs or {})

    def allocate(self, size: int, origin: Origin, tenant: Tenant | None = None) -> int:
        trace = self.trace
        number = len(trace.sizes)
        trace.events.append(number)
        trace.sizes.append(size)
        trace.tenants.append(tenant or self.tenant)
        trace.origins.append(origin)
        return number

    def assign(self, tensor: Any, tenant: Tenant) -> None:
        if living := self._living.get(tensor.untyped_storage()._cdata):
            self.trace.tenants[living[0]] = tenant

    @contextmanager
    def as_workspace(self) -> Iterator[None]:
        before = self.tenant
        self.tenant = "workspace" if before == "activations" else before
        try:
            yield
        finally:
            self.tenant = before

    @contextmanager
    def on_the_host(self) -> Iterator[None]:
        """Tensors made in this block take no room until they are passed to `arrive`."""
        before, self._on_host = self._on_host, True
        try:
            yield
        finally:
            self._on_host = before

    def arrive(self, tensor: Any) -> None:
        if not tensor.is_meta:
            self._follow(tensor, origin_of(aten.to.device, tensor))

    def finish(self) -> Trace:
        self._living.clear()
        return self.trace

    def _handler_for(self, op: Any) -> Handler:
        if op is aten.lift_fresh.default:
            return self._literal
        if op.overloadpacket is aten.set_:
            return self._given_storage
        if (
            op.is_view
            or op is aten._unsafe_view.default
            or torch.Tag.inplace_view in op.tags
            or op.namespace in ("profiler", "c10d")
        ):
            return lambda op, args, kwargs: op(*args, **kwargs)
        if torch.Tag.data_dependent_output in op.tags:
            return self._value
        if torch.Tag.dynamic_output_shape in op.tags:
            return self._shaped_by_values
        if op._schema.is_mutable:
            return self._mutation
        if op.name().startswith("aten::_foreach_"):
            return self._for_each
        if op is aten.topk.default:
            return self._routing
        return self._fresh

    def _literal(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor = args[0]
        if tensor.dim() and not tensor.is_meta:  # Lone numbers, such as Adam's step counts, stay on the host.
            self._follow(tensor, origin_of(op, tensor))
        return tensor

    def _given_storage(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`deepcopy` makes a storage without any operation, and then sets a tensor on it."""
        tensor = op(*args, **kwargs)
        if not tensor.is_meta:
            self._follow(tensor, origin_of(op, tensor))
        return tensor

    def _value(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _all_known(args):
            return op(*args, **kwargs)
        return torch.zeros((), dtype=args[0].dtype).item() if op is aten._local_scalar_dense.default else False

    def _shaped_by_values(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _all_known(args):
            return self._compute(op, args, kwargs)
        if op is aten.index.Tensor:
            indices: list[Any] = []
            for index in args[1]:
                masks = index is not None and index.dtype == torch.bool and not is_hollow(index)
                indices += index.nonzero().unbind(1) if masks else [index]
            args = (args[0], indices)
        return self._fresh(op, args, kwargs)

    def _mutation(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _all_known(args) and _all_known(kwargs.values()):
            return op(*args, **kwargs)
        self._blas_workspaces(op, args)
        written = [
            kwargs[argument.name] if argument.kwarg_only else args[at]
            for at, argument in _written_arguments(op)[: len(op._schema.returns)]
        ]
        return None if not written else written[0] if len(written) == 1 else tuple(written)

    def _for_each(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "norm" in op.name() or "max" in op.name():
            return [self._fresh(aten.new_empty.default, (tensor, []), {}) for tensor in args[0]]
        return [self._fresh(aten.empty_like.default, (tensor,), {}) for tensor in args[0]]

    def _routing(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A router's choice of experts, taken to be even, for models that size tensors by it."""
        weights, chosen = self._fresh(op, args, kwargs)
        if is_hollow(chosen):
            among = args[0].shape[args[2] if len(args) > 2 else -1]
            number = self._living.pop(chosen.untyped_storage()._cdata)[0]
            chosen = torch.arange(chosen.numel()).remainder_(among).reshape(chosen.shape).clone()
            self._watch(chosen.untyped_storage(), number)
        return weights, chosen

    def _fresh(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors: list[Any] = []
        key = signature(args, tensors), signature(kwargs.items(), tensors) if kwargs else None
        device = kwargs.get("device")
        if device.type == "meta" if device is not None else tensors and tensors[0].is_meta:
            return op(*args, **kwargs)
        result = result_of(op, args, kwargs, key)
        if result.computable and not any(is_hollow(tensor) or tensor.is_meta for tensor in tensors):
            return self._compute(op, args, kwargs)
        made = [out and hollow_tensor(out.shape, out.strides, out.dtype, out.size) for out in result.outputs]
        for at, origin in result.origins.items():
            self._follow(made[at], origin)
        if result.scratch:
            origin = Origin(op.overloadpacket.__name__, (), "")
            numbers = [self.allocate(size, origin, "workspace") for size in result.scratch]
            self.trace.events += [~number for number in reversed(numbers)]
        self._blas_workspaces(op, args)
        if op in _IN_PLACE_IN_BACKWARD and _in_backward() and not torch.is_grad_enabled():
            self._suspect_in_place(args[0], made[0])
        return result.container(made) if result.container else made[0]

    def _compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor):
                if "empty" in op.name():
                    tensor.zero_()
                self._follow(tensor, origin_of(op, tensor))
        return result

    def _follow(self, tensor: Any, origin: Origin) -> None:
        storage = tensor.untyped_storage()
        if (size := storage.nbytes()) and not self._on_host and storage._cdata not in self._living:
            self._watch(storage, self.allocate(size, origin))

    def _watch(self, storage: Any, number: int) -> None:
        self._living[storage._cdata] = number, weakref.ref(storage, functools.partial(self._died, storage._cdata))

    def _died(self, key: int, _: Any) -> None:
        self.trace.events.append(~self._living.pop(key)[0])

    def _blas_workspaces(self, op: Any, args: tuple[Any, ...]) -> None:
        if op in kernels.BLAS:
            for name, size in kernels.blas_workspaces(op, args, self.architecture):
                if (held := (name, _in_backward())) not in self._workspaces:  # Backward has a thread of its own.
                    self._workspaces.add(held)
                    self.allocate(size, Origin(name, (), ""), "workspace")

    def _suspect_in_place(self, source: Any, result: Any) -> None:
        living = self._living.get(source.untyped_storage()._cdata)
        if living and source._base is None and self.trace.sizes[living[0]] == source.nbytes == result.nbytes:
            self._maybe_in_place = living[0], result.untyped_storage()._cdata, len(self.trace.events) - 1

    def _settle_in_place(self) -> None:
        """If the source died as soon as the result was made, they are one allocation."""
        assert self._maybe_in_place
        (source, key, at), self._maybe_in_place = self._maybe_in_place, None
        events, living = self.trace.events, self._living.get(key)
        if living and events[at] == living[0] and ~source in events[at:]:
            events[at:] = [event for event in events[at + 1 :] if event != ~source]
            self._living[key] = source, living[1]


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, Any]]:
    arguments = enumerate(op._schema.arguments)
    return [(at, argument) for at, argument in arguments if argument.alias_info and argument.alias_info.is_write]


def _all_known(values: Any) -> bool:
    for value in values:
        if is_hollow(value) if isinstance(value, Tensor) else isinstance(value, list) and not _all_known(value):
            return False
    return True
