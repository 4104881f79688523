"""Greedy generation and teacher-forced logits on the fast path."""

import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pytest_qlora.engine.worker.fast.attention import Decode, Layer, Prefill
from pytest_qlora.engine.worker.fast.pointwise import faster_rotation
from pytest_qlora.lab.worker.patches.transformers import replacing_attention, replacing_rotation

Tokens = Sequence[int]
SteerLogits = Callable[[Sequence[int], Any], None]
"""Takes the indices of some rows of a batch and the logits of their next token, and changes the logits in place."""

_BEYOND_PLAIN_ATTENTION = ("softcap", "s_aux")
"""The options that need the architecture's own attention function: a cap on the scores, and attention sinks."""
_WORTH_A_GRAPH = 6
"""The fewest remaining steps for which a CUDA graph is captured. Capturing costs about two ordinary steps."""
_STEPS_BETWEEN_CHECKS = 4
"""The steps between two checks for finished rows on a GPU, which stands idle during each check."""
_CPU_PASS_TOKENS = 768
"""The tokens in one prefill pass on a CPU: enough for full speed, and few enough to reuse the last pass's memory."""
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN's kernel is left out, because it compiles a plan for every new length."""


class Unsupported(Exception):
    """The model does something that the fast path cannot follow."""


class Runner:
    """Runs the model's own code with this package's attention function, which keeps the cache of keys and values."""

    def __init__(self, model: Any) -> None:
        self.model, self.device = model, model.device
        self.windows: dict[int, int | None] = {}
        """By layer, the sliding window that the model passed to the attention function."""
        self._stage: Prefill | Decode | None = None
        self._calls = 0
        self._eager_only = not getattr(model, "_supports_sdpa", False)

    def _attend(self, module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> tuple[Any, None]:
        assert self._stage is not None
        if mask is not None or options.get("position_bias") is not None or not getattr(module, "is_causal", True):
            raise Unsupported("attention with a mask of its own")
        own = None
        if self._eager_only or any(options.get(name) is not None for name in _BEYOND_PLAIN_ATTENTION):
            eager = sys.modules[type(module).__module__].eager_attention_forward

            def own(*tensors: Any) -> Any:
                return eager(module, *tensors, **options)[0]

        layer = Layer(self._calls, options.get("scaling"), options.get("sliding_window"), own)
        self.windows[self._calls], self._calls = layer.window, self._calls + 1
        return self._stage.attend(layer, query, key, value), None

    def _forward(self, **inputs: Any) -> Any:
        self._calls = 0
        return self.model(**inputs, use_cache=False).logits

    @contextmanager
    def _attached(self) -> Iterator[None]:
        try:
            with (
                replacing_attention(self.model, self._attend),
                replacing_rotation(self.model, faster_rotation),
                torch.no_grad(),
                sdpa_kernel(ATTENTION_KERNELS),
            ):
                yield
        finally:
            self._stage = None

    def _stage_for(self, rows: Sequence[Tokens], keep: Sequence[int], slots: int) -> Prefill:
        """Set up the prefill of these rows, in which the prefix that they all share is computed once."""
        common = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False)))
        shared = min(common, *(len(row) - kept for row, kept in zip(rows, keep, strict=True)))
        return Prefill([len(row) for row in rows], shared, slots, self.device)

    def _parts(self, stage: Prefill) -> Iterator[range]:
        """Split the rows into the ranges that are prefilled in one pass each. A GPU takes all rows in one pass."""
        start = tokens = 0
        for row, length in enumerate(stage.lengths, start=1):
            tokens += length - stage.shared
            if row == len(stage.lengths) or (self.device.type == "cpu" and tokens >= _CPU_PASS_TOKENS):
                yield range(start, row)
                start, tokens = row, 0

    def _prefill(self, stage: Prefill, part: range, rows: Sequence[Tokens], keep: Sequence[int]) -> Any:
        """Run the rows in `part`, and return the logits at the last `keep[i]` positions of each, concatenated."""
        self._stage = stage
        stage.select(part)
        packed: list[int] = []
        wanted: list[int] = []
        for row in part:
            packed += rows[row][stage.shared if row else 0 :]
            wanted += range(len(packed) - keep[row], len(packed))
        return self._forward(
            input_ids=torch.tensor([packed], device=self.device),
            position_ids=stage.positions[None],
            logits_to_keep=torch.tensor(wanted, device=self.device),
        )[0]

    def logits(self, rows: Sequence[Tokens], keep: Sequence[int]) -> Iterator[Any]:
        """Yield, for each row `i`, the logits at its last `keep[i]` positions."""
        stage = self._stage_for(rows, keep, slots=0)
        for part in self._parts(stage):
            with self._attached():
                found = self._prefill(stage, part, rows, keep)
            yield from found.split([keep[row] for row in part])

    def generate(
        self,
        prompts: Sequence[Tokens],
        max_new_tokens: int,
        stop_tokens: Sequence[int],
        steer: SteerLogits | None = None,
    ) -> tuple[list[list[int]], list[list[bool]]]:
        """Return each row's new tokens, and whether each came from finite logits. Tokens after a stop are filler."""
        with self._attached():
            slots = -(-(max(map(len, prompts)) + max_new_tokens) // 16) * 16  # CUDA's kernels want masks aligned.
            # These are created first, because a copy to a GPU waits for all the work that is queued before it.
            positions = torch.tensor([len(prompt) for prompt in prompts], device=self.device)
            stops = torch.tensor(list(stop_tokens), dtype=torch.long, device=self.device)
            prefill = self._stage_for(prompts, last := [1] * len(prompts), slots)
            logits = torch.cat([self._prefill(prefill, part, prompts, last) for part in self._parts(prefill)])
            best, latest = logits.max(dim=-1)
            stage, watch_every = Decode(prefill.layers, positions), _STEPS_BETWEEN_CHECKS if positions.is_cuda else 1
            tokens = latest.new_zeros(len(prompts), max_new_tokens)
            finite = torch.ones_like(tokens, dtype=torch.bool)
            live, going = stage.rows, torch.ones_like(latest, dtype=torch.bool)
            advance: Callable[[], None] | None = None
            for step in range(max_new_tokens):
                if steer:
                    steer(live.tolist(), logits)
                    torch.argmax(logits, dim=-1, out=latest)
                tokens[live, step], finite[live, step] = latest, best.isfinite()
                going &= (latest[:, None] != stops).all(dim=1)
                remaining = len(live) if (step + 1) % watch_every else int(going.sum())
                steps_left = max_new_tokens - step - 1
                if not remaining or not steps_left:
                    break
                if self._worth_dropping(remaining, len(live), steps_left):
                    stage, live, latest, best = stage.only(going), live[going], latest[going], best[going]
                    logits, going, advance = logits[going] if steer else logits, going[going], None
                if advance is None:
                    advance = self._first_step(stage, latest, best, logits if steer else None, steps_left)
                else:
                    advance()
            return tokens.tolist(), finite.tolist()

    def _worth_dropping(self, remaining: int, rows: int, steps_left: int) -> bool:
        """Whether to remove the finished rows from the batch.

        On a GPU that needs a new graph, and below about a hundred rows a smaller batch is no faster.
        """
        if self.device.type == "cuda":
            return rows > 128 and remaining <= rows // 2 and steps_left > 4 * _WORTH_A_GRAPH
        return remaining <= rows * 7 // 8

    def _first_step(self, stage: Decode, latest: Any, best: Any, logits: Any, steps_left: int) -> Callable[[], None]:
        """Take one decoding step, and return a function that takes the next. On a GPU, that replays a CUDA graph.

        Each step updates `latest`, `best` and any `logits` in place.
        """
        self._stage = stage

        def step() -> None:
            stage.begin_step()
            found = self._forward(input_ids=latest[:, None], position_ids=stage.positions[:, None])[:, 0]
            torch.max(found, dim=-1, out=(best, latest))
            if logits is not None:
                logits.copy_(found)
            stage.positions.add_(1)

        if self.device.type != "cuda" or steps_left < _WORTH_A_GRAPH:
            step()
            return step
        # `torch.cuda.graph` is not used, because it collects garbage and empties the allocator's cache each time.
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            if capturable := not _waits_for_the_gpu(step):  # This step is also the warm-up that a capture needs.
                graph.capture_begin()
                try:
                    step()
                finally:
                    graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return graph.replay if capturable else step


def _waits_for_the_gpu(step: Callable[[], None]) -> bool:
    """Take the step, and return whether its Python code read a tensor's value, as some mixtures of experts do.

    Such a step cannot be replayed as a CUDA graph.
    """
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in said)


@functools.cache
def _capture_stream() -> Any:
    """Return the one stream for all captures. cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream()
