"""A draft's `qlora.toml`."""

import textwrap
from collections.abc import Mapping
from typing import Any

import tomlkit

from pytest_qlora.cli._init.files import RECIPE
from pytest_qlora.core.recipe import Recipe, parse_recipe
from pytest_qlora.core.text import printable
from pytest_qlora.drafting.draft import Draft

_PASSES_TO = {"quantization": "transformers.BitsAndBytesConfig", "lora": "peft.LoraConfig", "training": "trl.SFTConfig"}
_WIDTH = 118


def recipe_text(draft: Draft, offered: Mapping[str, Any]) -> str:
    """`offered` holds cohorts that are written as comments."""
    tables = {name: draft.tables[name] for name in Recipe.model_fields if draft.tables.get(name) is not None}
    parse_recipe(tables, draft.folder / RECIPE)
    parts = [_comment(f"To do: {step}") for step in draft.to_do]
    for name, table in tables.items():
        if name == "gate":
            table = table | {"require": tomlkit.item(table["require"]).multiline(True)}
        text = tomlkit.dumps({name: table})
        parts.append(text.replace("]\n", f"]  # {_PASSES_TO[name]}\n", 1) if name in _PASSES_TO else text)
        if name == "cohorts" and offered:
            lead = "More starter cohorts. Uncomment one, and the regression contract protects it."
            parts.append(_comment(lead) + _comment(tomlkit.dumps({"cohorts": offered})))
    if draft.left_behind:
        parts.append(_comment("\n".join(["Not carried over:", *left_behind_lines(draft)])))
    return "\n".join(parts)


def left_behind_lines(draft: Draft) -> list[str]:
    """Keys alone, grouped by reason: a value may be a token."""
    reasons = dict.fromkeys(draft.left_behind.values())
    return [
        f"  {', '.join(k for k, why in draft.left_behind.items() if why == reason)}: {reason}" for reason in reasons
    ]


def _comment(text: str) -> str:
    lines = [
        part
        for line in printable(text).splitlines()
        for part in textwrap.wrap(line, _WIDTH, subsequent_indent="    ", break_on_hyphens=False) or [""]
    ]
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)
