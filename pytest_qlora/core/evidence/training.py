"""What a training leaves beside its adapter."""

from pytest_qlora.core.frozen import Frozen


class TrainingLog(Frozen):
    steps: int
    losses: dict[int, float]
    """The logged training loss, by step."""
    rows: int
    trainable_parameters: int
