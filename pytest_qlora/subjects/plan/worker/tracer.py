"""The tracer, which runs torch code without its arithmetic and records when each storage is allocated and freed."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_qlora.core.cards import Architecture
from pytest_qlora.subjects.plan.evidence import Tenant
from pytest_qlora.subjects.plan.worker.cuda import kernels
from pytest_qlora.subjects.plan.worker.placeholders import (
    is_placeholder,
    origin_of,
    outputs_of,
    placeholder_tensor,
    signature,
)
from pytest_qlora.subjects.plan.worker.trace import Origin, Trace

aten = torch.ops.aten
Tensor = torch.Tensor
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_IN_PLACE_IN_BACKWARD = (aten.add.Tensor, aten.index_put.default, aten.scatter.src, aten.scatter_add.default)
"""Autograd runs these operations in place on a tensor with no other owner, but not under a dispatch mode like ours."""


class Tracer(TorchDispatchMode):
    """A dispatch mode that answers each operation with placeholder tensors, and records them in `trace`.

    New allocations are charged to `tenant`, which the caller changes as the phases go by.
    """

    def __init__(self, architecture: Architecture, processes: int = 1) -> None:
        super().__init__()
        self.trace = Trace(processes=processes)
        self.tenant: Tenant = "weights"
        self.architecture = architecture
        self._handlers: dict[Any, Handler] = {}
        self._live_storages: dict[int, tuple[int, Any]] = {}
        self._workspaces: set[tuple[str, bool]] = set()
        self._on_host = False
        self._maybe_in_place: tuple[int, int, int] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would wrap the handler to hide it from torch.compile, which doubles the time of a trace.

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if self._maybe_in_place:
            self._resolve_in_place()
        handler = self._handlers.get(op) or self._handlers.setdefault(op, self._handler_for(op))
        return handler(op, args, kwargs or {})

    def allocate(self, size: int, origin: Origin, tenant: Tenant | None = None) -> int:
        """Record an allocation of `size` bytes, and return its number."""
        trace = self.trace
        number = len(trace.sizes)
        trace.events.append(number)
        trace.sizes.append(size)
        trace.tenants.append(tenant or self.tenant)
        trace.origins.append(origin)
        return number

    def assign(self, tensor: Any, tenant: Tenant) -> None:
        """Charge a tensor that is already allocated to another tenant."""
        if live := self._live_storages.get(tensor.untyped_storage()._cdata):
            self.trace.tenants[live[0]] = tenant

    def empty_cache(self) -> None:
        self.trace.events.append("empty-cache")

    @contextmanager
    def as_workspace(self) -> Iterator[None]:
        """Charge allocations in this block to the workspace, if they would otherwise count as activations."""
        before = self.tenant
        self.tenant = "workspace" if before == "activations" else before
        try:
            yield
        finally:
            self.tenant = before

    @contextmanager
    def on_the_host(self) -> Iterator[None]:
        """Do not count tensors that are made in this block until they are passed to `move_to_device`."""
        before, self._on_host = self._on_host, True
        try:
            yield
        finally:
            self._on_host = before

    def move_to_device(self, tensor: Any) -> None:
        """Start counting a tensor that was made on the host. A tensor that is already counted is left alone."""
        if not tensor.is_meta:
            self._track(tensor, origin_of(aten.to.device, tensor))

    def finish(self) -> Trace:
        """Stop recording frees, and return the trace."""
        self._live_storages.clear()
        return self.trace

    def _handler_for(self, op: Any) -> Handler:
        if op is aten.lift_fresh.default:
            return self._literal
        if op.overloadpacket is aten.set_:
            return self._set_storage
        if (
            op.is_view
            or op is aten._unsafe_view.default
            or torch.Tag.inplace_view in op.tags
            or op.namespace in ("profiler", "c10d")
        ):
            return lambda op, args, kwargs: op(*args, **kwargs)
        if torch.Tag.data_dependent_output in op.tags:
            return self._scalar_result
        if torch.Tag.dynamic_output_shape in op.tags:
            return self._shaped_by_values
        if op._schema.is_mutable:
            return self._mutation
        if op.name().startswith("aten::_foreach_"):
            return self._for_each
        if op is aten.topk.default:
            return self._topk
        return self._new_tensors

    def _literal(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle a tensor that is built from Python values, as by `torch.tensor`."""
        tensor = args[0]
        if tensor.dim() and not tensor.is_meta:  # Scalars, such as Adam's step counts, stay on the host.
            self._track(tensor, origin_of(op, tensor))
        return tensor

    def _set_storage(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle `set_`. `deepcopy` allocates a storage without any operation, and then sets a tensor on it."""
        tensor = op(*args, **kwargs)
        if not tensor.is_meta:
            self._track(tensor, origin_of(op, tensor))
        return tensor

    def _scalar_result(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle an operation that returns a Python value, such as `item`. A placeholder gives zero or False."""
        if _all_real(args):
            return op(*args, **kwargs)
        return torch.zeros((), dtype=args[0].dtype).item() if op is aten._local_scalar_dense.default else False

    def _shaped_by_values(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle an operation whose result's shape depends on its arguments' values, such as indexing by a mask."""
        if _all_real(args):
            return self._compute(op, args, kwargs)
        if op is aten.index.Tensor:
            indices: list[Any] = []
            for index in args[1]:
                masks = index is not None and index.dtype == torch.bool and not is_placeholder(index)
                indices += index.nonzero().unbind(1) if masks else [index]
            args = (args[0], indices)
        return self._new_tensors(op, args, kwargs)

    def _mutation(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle an in-place operation. It really runs only if none of its arguments is a placeholder."""
        if _all_real(args) and _all_real(kwargs.values()):
            return op(*args, **kwargs)
        self._blas_workspaces(op, args)
        written = [
            kwargs[argument.name] if argument.kwarg_only else args[at]
            for at, argument in _written_arguments(op)[: len(op._schema.returns)]
        ]
        return None if not written else written[0] if len(written) == 1 else tuple(written)

    def _for_each(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "norm" in op.name() or "max" in op.name():
            return [self._new_tensors(aten.new_empty.default, (tensor, []), {}) for tensor in args[0]]
        return [self._new_tensors(aten.empty_like.default, (tensor,), {}) for tensor in args[0]]

    def _topk(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle `topk` as a router that picks all experts equally often. Some models size tensors by its choice."""
        weights, chosen = self._new_tensors(op, args, kwargs)
        if is_placeholder(chosen):
            among = args[0].shape[args[2] if len(args) > 2 else -1]
            number = self._live_storages.pop(chosen.untyped_storage()._cdata)[0]
            chosen = torch.arange(chosen.numel()).remainder_(among).reshape(chosen.shape).clone()
            self._watch(chosen.untyped_storage(), number)
        return weights, chosen

    def _new_tensors(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Handle an ordinary operation: make its outputs, and record them and its kernel's scratch space."""
        tensors: list[Any] = []
        key = signature(args, tensors), signature(kwargs.items(), tensors) if kwargs else None
        device = kwargs.get("device")
        if device.type == "meta" if device is not None else tensors and tensors[0].is_meta:
            return op(*args, **kwargs)
        result = outputs_of(op, args, kwargs, key)
        if result.computable and not any(is_placeholder(tensor) or tensor.is_meta for tensor in tensors):
            return self._compute(op, args, kwargs)
        made = [out and placeholder_tensor(out.shape, out.strides, out.dtype, out.size) for out in result.outputs]
        for at, origin in result.origins.items():
            self._track(made[at], origin)
        if result.scratch:
            origin = Origin(op.overloadpacket.__name__, (), "")
            numbers = [self.allocate(size, origin, "workspace") for size in result.scratch]
            self.trace.events += [~number for number in reversed(numbers)]
        self._blas_workspaces(op, args)
        if op in _IN_PLACE_IN_BACKWARD and _in_backward() and not torch.is_grad_enabled():
            self._note_possible_in_place(args[0], made[0])
        return result.container(made) if result.container else made[0]

    def _compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Really run an operation, and record its outputs."""
        result = op(*args, **kwargs)
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor):
                if "empty" in op.name():
                    tensor.zero_()
                self._track(tensor, origin_of(op, tensor))
        return result

    def _track(self, tensor: Any, origin: Origin) -> None:
        """Record the allocation of a tensor's storage, unless it is empty, on the host or already recorded."""
        storage = tensor.untyped_storage()
        if (size := storage.nbytes()) and not self._on_host and storage._cdata not in self._live_storages:
            self._watch(storage, self.allocate(size, origin))

    def _watch(self, storage: Any, number: int) -> None:
        """Arrange for allocation `number` to be recorded as freed when Python frees `storage`."""
        self._live_storages[storage._cdata] = (
            number,
            weakref.ref(storage, functools.partial(self._on_freed, storage._cdata)),
        )

    def _on_freed(self, key: int, _: Any) -> None:
        self.trace.events.append(~self._live_storages.pop(key)[0])

    def _blas_workspaces(self, op: Any, args: tuple[Any, ...]) -> None:
        if op in kernels.BLAS:
            for name, size in kernels.blas_workspaces(op, args, self.architecture):
                # Each thread has its own workspaces, and the backward pass runs in a separate thread.
                if (workspace := (name, _in_backward())) not in self._workspaces:
                    self._workspaces.add(workspace)
                    self.allocate(size, Origin(name, (), ""), "workspace")

    def _note_possible_in_place(self, source: Any, result: Any) -> None:
        live = self._live_storages.get(source.untyped_storage()._cdata)
        if live and source._base is None and self.trace.sizes[live[0]] == source.nbytes == result.nbytes:
            self._maybe_in_place = live[0], result.untyped_storage()._cdata, len(self.trace.events) - 1

    def _resolve_in_place(self) -> None:
        """Merge a result with its source into one allocation, if the source was freed right after the operation."""
        assert self._maybe_in_place
        (source, key, at), self._maybe_in_place = self._maybe_in_place, None
        events, live = self.trace.events, self._live_storages.get(key)
        if live and events[at] == live[0] and ~source in events[at:]:
            events[at:] = [event for event in events[at + 1 :] if event != ~source]
            self._live_storages[key] = source, live[1]


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, Any]]:
    arguments = enumerate(op._schema.arguments)
    return [(at, argument) for at, argument in arguments if argument.alias_info and argument.alias_info.is_write]


def _all_real(values: Any) -> bool:
    """Return whether no value is a placeholder, or a list that holds one."""
    for value in values:
        if is_placeholder(value) if isinstance(value, Tensor) else isinstance(value, list) and not _all_real(value):
            return False
    return True
