"""Reading a trainer's YAML config so that every key is either carried over or reported as left out."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import yaml

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput
from pytest_qlora.drafting.draft import Draft

_REASONS_TO_LEAVE_OUT = {
    r"push_to_hub|hub_.*|.*_token$(?<!eos_token)(?<!pad_token)|hf_use_auth_token": "nothing is pushed before the gate",
    r"trust_remote_code": "remote code runs only if you set it in [base] yourself",
    r"(wandb|mlflow|comet|swanlab|trackio)_.*|use_(wandb|swanlab|tensorboard)|report_to|run_name|plot_loss|log.*": (
        "logging does not affect the weights"
    ),
    r"(overwrite_)?output_dir|save.*|resume_from_checkpoint|auto_resume_.*": "the gate manages checkpoints itself",
    r"eval.*|do_eval|val_(set_)?size|per_device_eval_.*|test_datasets": "the cohorts do the evaluation",
    r"deepspeed|fsdp.*|ddp_.*|ray_.*|num_processes": "contracts train on one device; scale the accumulation to match",
    r"(chat_)?template.*|special_tokens|tokens": "the base's own chat template and tokens are used, which may differ",
}
"""Maps a pattern of keys to the reason that the user is given for leaving them out."""
_MAX_DEPTH, _MAX_ITEMS = 6, 100_000
"""How deeply one key's value may nest, and how many items it may have at each depth."""
_NO_COUNTERPART = "the recipe has no equivalent setting"
_TYPE_NAMES: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
}


class Config:
    """A trainer's config, and the draft that it is translated into. Each key can be taken once."""

    def __init__(self, file: Path, draft: Draft) -> None:
        self.file, self.draft = file, draft
        # Templates list many keys with no value, and all three tools treat those as unset.
        self._unread = {str(key): value for key, value in _load(file).items() if value is not None}

    def has_any(self, keys: Iterable[str]) -> bool:
        return not self._unread.keys().isdisjoint(keys)

    def peek(self, key: str) -> Any:
        """Return a key's value without marking the key as read."""
        return self._unread.get(key)

    def take(self, key: str, kind: type = object, default: Any = None) -> Any:
        """Mark a key as read and return its value, or `default`. Raise BadInput unless the value is of type `kind`."""
        if key not in self._unread:
            return default
        value = self._unread.pop(key)
        if kind in (int, float) and isinstance(value, str):
            with suppress(ValueError):
                value = float(value)  # YAML 1.1 reads 2e-4 as a string.
        if kind in (int, float):
            if (
                type(value) in (int, float)
                and abs(value) <= sys.float_info.max
                and (kind is float or value == int(value))
            ):
                return int(value) if kind is int else value
        elif isinstance(value, kind) and _is_plain(value):
            return value
        self.refuse(f"{key} should be {_TYPE_NAMES.get(kind, 'plain data')}, not {_describe(value)}")

    def take_names(self, key: str) -> list[str] | None:
        """Take a list of names, which may also be written as one comma-separated string."""
        value = self.take(key)
        if isinstance(value, str):
            value = [name.strip() for name in value.split(",") if name.strip()]
        if value is not None and not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
            self.refuse(f"{key} should be a list of names, not {_describe(value)}")
        return value or None

    def take_all(self, kinds: Mapping[str, type]) -> dict[str, Any]:
        return {key: self.take(key, kind) for key, kind in kinds.items() if key in self._unread}

    def put(self, table: str, **values: Any) -> None:
        """Set keys in one of the draft's tables, skipping values that are None."""
        self.draft.tables.setdefault(table, {}).update(_without_nulls(values))

    def leave_out(self, key: str, why: str = _NO_COUNTERPART) -> None:
        """Record that a key is not carried over, with the reason to show the user."""
        self._unread.pop(key, None)
        self.draft.left_behind[key] = why

    def find_path(self, path: str) -> Path | None:
        """Return the existing file or folder that a path in the config refers to, or None.

        A relative path starts where the trainer was run, so try the current folder and each folder above the config.
        """
        places = (start / Path(path).expanduser() for start in [Path.cwd(), *self.file.absolute().parents])
        return next((place for place in places if os.path.exists(place)), None)

    def refuse(self, why: str) -> NoReturn:
        raise BadInput(f"{self.file}: {why}")

    def leave_out_unread_keys(self) -> None:
        for key in list(self._unread):
            self.leave_out(
                key,
                next((why for keys, why in _REASONS_TO_LEAVE_OUT.items() if re.fullmatch(keys, key)), _NO_COUNTERPART),
            )


def _load(file: Path) -> dict[Any, Any]:
    try:
        loaded = yaml.safe_load(limits.read_bytes(file, limits.TYPED))
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInput(f"{file}{where}: not plain YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise BadInput(f"{file} is not YAML text") from None
    if not isinstance(loaded, dict):
        raise BadInput(f"{file} is not a YAML mapping of settings")
    return loaded


def _is_plain(value: Any) -> bool:
    """Whether a value is made only of strings, numbers, lists and mappings, and is of limited size.

    YAML also has dates, sets and bytes, and its aliases let a few lines expand into endless lists.
    """
    level = [value]
    for _ in range(_MAX_DEPTH):
        if not all(item is None or isinstance(item, str | int | float | dict | list) for item in level):
            return False
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if sum(map(len, nested)) > _MAX_ITEMS:
            return False
        level = [child for children in nested for child in children]
    return not level


def _without_nulls(value: Any) -> Any:
    """Remove every None from nested lists and mappings, since TOML has no null."""
    if isinstance(value, dict):
        return {str(key): _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value if item is not None] if isinstance(value, list) else value


def _describe(value: Any) -> str:
    return _TYPE_NAMES[type(value)] if isinstance(value, dict | list) else f"{value!r:.40}"
