"""The base of the recipe's own tables."""

from pydantic import BaseModel, ConfigDict


class Table(BaseModel):
    # Strict, so that `steps = "8"` or `steps = true` is reported and not guessed at.
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, protected_namespaces=())
