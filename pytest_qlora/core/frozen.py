"""The base of everything that is stored or sent to a worker."""

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    # NaN is written as a string: JSON has no such number, and null would lose it.
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings", protected_namespaces=())
