"""Other trainers' YAML configs. Each module has the `SIGNS` by which its own are known, and a `translate`."""

from pathlib import Path

from pytest_qlora.core.errors import BadInput
from pytest_qlora.drafting.configs import axolotl, llama_factory, trl_cli
from pytest_qlora.drafting.configs.config import Config
from pytest_qlora.drafting.draft import Draft
from pytest_qlora.drafting.files import example_files

_TOOLS = {"axolotl": axolotl, "LLaMA-Factory": llama_factory, "TRL": trl_cli}
_TRAINER = "training/sft.py"


def carry_over(draft: Draft, file: Path) -> tuple[str, str | None] | None:
    """Fills in the draft's tables. Returns the base and revision that the config names."""
    config = Config(file, draft)
    name = next((name for name, tool in _TOOLS.items() if config.has_any(tool.SIGNS)), None)
    if name is None:
        raise BadInput(
            f"{file} is no config of axolotl, LLaMA-Factory or TRL: it has no base_model or model_name_or_path"
        )
    model, revision = _TOOLS[name].translate(config)
    config.account_for_the_rest()
    draft.tables["trainer"] = {"build": f"{_TRAINER}:build_trainer"}
    draft.files |= example_files("training")
    draft.notes += [
        f"Read {file} as a config of {name}, with its defaults for what the file leaves out.",
        f"Memory figures describe our trainer, {_TRAINER}, not that of {name}: the trainer alone can double the peak.",
    ]
    return (model, revision) if model else None
