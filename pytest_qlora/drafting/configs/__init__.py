"""Translating another trainer's YAML config into recipe tables, for `qlora init --from`.

Each trainer has a module with `IDENTIFYING_KEYS`, any of which marks a config as that trainer's, and a `translate`
function. The modules are tried in the order of `_TOOLS`.
"""

from pathlib import Path

from pytest_qlora.core.errors import BadInput
from pytest_qlora.drafting.configs import axolotl, llama_factory, trl_cli
from pytest_qlora.drafting.configs.config import Config
from pytest_qlora.drafting.draft import Draft
from pytest_qlora.drafting.files import example_files

_TOOLS = {"axolotl": axolotl, "LLaMA-Factory": llama_factory, "TRL": trl_cli}
_TRAINER = "training/sft.py"


def carry_over(draft: Draft, file: Path) -> tuple[str, str | None] | None:
    """Fill in the draft's tables from a config file. Return the base and revision that it names, if any."""
    config = Config(file, draft)
    name = next((name for name, tool in _TOOLS.items() if config.has_any(tool.IDENTIFYING_KEYS)), None)
    if name is None:
        raise BadInput(
            f"{file} is not a config of axolotl, LLaMA-Factory or TRL: it has no base_model or model_name_or_path"
        )
    model, revision = _TOOLS[name].translate(config)
    config.leave_out_unread_keys()
    draft.tables["trainer"] = {"build": f"{_TRAINER}:build_trainer"}
    draft.files |= example_files("training")
    draft.notes += [
        f"Read {file} as a config of {name}, with its defaults for what the file leaves out.",
        f"Memory figures describe our trainer, {_TRAINER}, not that of {name}. "
        "The choice of trainer alone can double the peak.",
    ]
    return (model, revision) if model else None
