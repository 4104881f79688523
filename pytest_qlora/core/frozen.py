"""The immutable base model of everything that is stored or sent to a worker, and its conversion to JSON."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json


class Frozen(BaseModel):
    # NaN is written as a string: JSON has no such number, and null would lose it.
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings", protected_namespaces=())


def sparse(default: Any) -> Any:
    """Declare a field that is left out of the JSON when it has its default value."""
    return Field(default, exclude_if=lambda value: value == default)


def plain(value: object) -> Any:
    """Convert any value to plain JSON data. An object that has no JSON form becomes its `repr`."""
    return json.loads(to_json(value, inf_nan_mode="strings", fallback=repr))
