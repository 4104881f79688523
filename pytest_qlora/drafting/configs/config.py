"""A config whose every key is either carried over or accounted for."""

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

_WHY = {
    r"push_to_hub|hub_.*|.*_token$(?<!eos_token)(?<!pad_token)|hf_use_auth_token": "nothing is pushed before the gate",
    r"trust_remote_code": "remote code runs only if you set it in [base] yourself",
    r"(wandb|mlflow|comet|swanlab|trackio)_.*|use_(wandb|swanlab|tensorboard)|report_to|run_name|plot_loss|log.*": (
        "logging, which changes no weight"
    ),
    r"(overwrite_)?output_dir|save.*|resume_from_checkpoint|auto_resume_.*": "the gate keeps checkpoints by itself",
    r"eval.*|do_eval|val_(set_)?size|per_device_eval_.*|test_datasets": "the cohorts do the evaluation",
    r"deepspeed|fsdp.*|ddp_.*|ray_.*|num_processes": "contracts train on one device; scale the accumulation to match",
    r"(chat_)?template.*|special_tokens|tokens": "the base's own chat template and tokens are used, which may differ",
}
_MOST_LEVELS, _MOST_ITEMS = 6, 100_000
"""Of one key's value."""
_NO_COUNTERPART = "the recipe has no counterpart"
_KINDS: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
}


class Config:
    def __init__(self, file: Path, draft: Draft) -> None:
        self.file, self.draft = file, draft
        # Templates list many keys with no value, which all three tools take as unset.
        self._unread = {str(key): value for key, value in _load(file).items() if value is not None}

    def has_any(self, keys: Iterable[str]) -> bool:
        return not self._unread.keys().isdisjoint(keys)

    def peek(self, key: str) -> Any:
        return self._unread.get(key)

    def take(self, key: str, kind: type = object, default: Any = None) -> Any:
        if key not in self._unread:
            return default
        value = self._unread.pop(key)
        if kind in (int, float) and isinstance(value, str):
            with suppress(ValueError):
                value = float(value)  # To YAML 1.1, 2e-4 is text.
        if kind in (int, float):
            if (
                type(value) in (int, float)
                and abs(value) <= sys.float_info.max
                and (kind is float or value == int(value))
            ):
                return int(value) if kind is int else value
        elif isinstance(value, kind) and _is_plain(value):
            return value
        self.refuse(f"{key} should be {_KINDS.get(kind, 'plain data')}, not {_short(value)}")

    def names(self, key: str) -> list[str] | None:
        """A list, or names with commas between them."""
        value = self.take(key)
        if isinstance(value, str):
            value = [name.strip() for name in value.split(",") if name.strip()]
        if value is not None and not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
            self.refuse(f"{key} should be a list of names, not {_short(value)}")
        return value or None

    def take_all(self, kinds: Mapping[str, type]) -> dict[str, Any]:
        return {key: self.take(key, kind) for key, kind in kinds.items() if key in self._unread}

    def put(self, table: str, **values: Any) -> None:
        self.draft.tables.setdefault(table, {}).update(_without_nulls(values))

    def leave(self, key: str, why: str = _NO_COUNTERPART) -> None:
        self._unread.pop(key, None)
        self.draft.left_behind[key] = why

    def find(self, path: str) -> Path | None:
        """The tools read paths from where they were started: here, or somewhere above the config."""
        places = (start / Path(path).expanduser() for start in [Path.cwd(), *self.file.absolute().parents])
        return next((place for place in places if os.path.exists(place)), None)

    def refuse(self, why: str) -> NoReturn:
        raise BadInput(f"{self.file}: {why}")

    def account_for_the_rest(self) -> None:
        for key in list(self._unread):
            self.leave(key, next((why for keys, why in _WHY.items() if re.fullmatch(keys, key)), _NO_COUNTERPART))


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
    """YAML also has dates, sets, bytes, and aliases with which a few lines stand for endless lists."""
    level = [value]
    for _ in range(_MOST_LEVELS):
        if not all(item is None or isinstance(item, str | int | float | dict | list) for item in level):
            return False
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if sum(map(len, nested)) > _MOST_ITEMS:
            return False
        level = [child for children in nested for child in children]
    return not level


def _without_nulls(value: Any) -> Any:
    """TOML has none."""
    if isinstance(value, dict):
        return {str(key): _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value if item is not None] if isinstance(value, list) else value


def _short(value: Any) -> str:
    return _KINDS[type(value)] if isinstance(value, dict | list) else f"{value!r:.40}"
