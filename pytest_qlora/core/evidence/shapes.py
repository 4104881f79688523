"""The batches of one epoch, and what their shapes cost."""

from pytest_qlora.core.evidence.memory import Shape
from pytest_qlora.core.frozen import Frozen


class ShapeCost(Frozen):
    name: str
    shape: Shape
    activation_bytes: int | None
    """The peak of a forward and backward pass above what was held before it; None if it ran out of memory."""


class Shapes(Frozen):
    rows: int
    truncated_rows: int
    max_length: int
    buckets: dict[int, int]
    """Rows by the power of two that their length does not exceed."""
    batches: int
    real_tokens: int
    padding_tokens: int
    alignment_tokens: int = 0
    """Padding that the trainer adds of its own accord, for its kernels' sake. Not in `padding_tokens`."""
    grouped_padding_tokens: int
    """What `padding_tokens` would be with batches of similar lengths."""
    worst_batch: Shape
    worst_batch_index: int
    largest_early_tokens: int
    """The largest of the batches that a brief run would meet."""
    costs: list[ShapeCost]
    checkpoints: list[str]
    """The modules whose activations are recomputed, and whose inputs are kept."""
    checkpoint_bytes_per_token: int
    trainable_state_bytes: int
    """Adapter weights, their gradients and the optimizer's state."""

    @property
    def padding_ratio(self) -> float:
        return self.padding_tokens / (self.real_tokens + self.padding_tokens)
