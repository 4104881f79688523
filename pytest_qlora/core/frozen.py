"""The base of everything that is stored or sent to a worker."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json


class Frozen(BaseModel):
    # NaN is written as a string: JSON has no such number, and null would lose it.
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings", protected_namespaces=())


def sparse(default: Any) -> Any:
    """A field that is stored only where it differs from its default."""
    return Field(default, exclude_if=lambda value: value == default)


def plain(value: object) -> Any:
    """As JSON data."""
    return json.loads(to_json(value, inf_nan_mode="strings", fallback=repr))
