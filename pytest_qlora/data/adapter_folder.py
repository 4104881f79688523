"""Finding an adapter's folder, and describing the files in it that are damaged or of the wrong kind."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.verdict import Violation
from pytest_qlora.data.adapter_files import CONFIG, MANIFEST, WEIGHTS
from pytest_qlora.data.base_files import TOKENIZER_FILES, download, is_hub_id, weight_files
from pytest_qlora.data.fingerprint import stored_tensors
from pytest_qlora.data.model_folder import read_settings

PICKLE = "adapter_model.bin"
AUDITED = (CONFIG, WEIGHTS, PICKLE, MANIFEST, "config.json", "generation_config.json", *TOKENIZER_FILES)
"""The files of an adapter's folder that are downloaded and checked."""
_MLX_KEYS = {"lora_parameters", "fine_tune_type", "lora_layers"}
_FOLDER_NAMES = re.compile(r"(models?|checkpoints?|outputs?|out|data|weights|pretrained|base|tmp|cache|runs|saves)/")


def find_adapter(name: str, revision: str | None, subfolder: str | None = None) -> Path:
    """Return the folder of that name, or download the adapter if the name is a Hub id."""
    if is_hub_id(name, Path.cwd()):
        return download(name, revision, list(AUDITED), what="adapter", subfolder=subfolder)
    folder = Path(name, subfolder or "").expanduser().absolute()
    if revision:
        raise BadInput(f"--revision is for a Hub id, and {name} is a path")
    if not folder.is_dir():
        raise BadInput(f"there is no adapter folder {name}" + "; name the folder, not a file in it" * folder.is_file())
    if not (folder / CONFIG).is_file():
        below = sorted(file.parent.name for file in folder.glob(f"*/{CONFIG}"))
        whole = "; it holds a whole model" * (folder / "config.json").is_file()
        choose = ", and `qlora compare` chooses among checkpoints" * (len(below) > 1)
        raise BadInput(f"{name} has no {CONFIG}" + (f"; its folder {below[-1]} has one{choose}" if below else whole))
    return folder


def is_path(reference: str) -> bool:
    """Whether the base that an adapter records is a folder, on this machine or its author's, and not a Hub id.

    A name such as `models/llama` has the form of a Hub id, but counts as a folder.
    """
    return not is_hub_id(reference, Path.cwd()) or _FOLDER_NAMES.match(reference) is not None


def read_config(folder: Path) -> tuple[dict[str, Any], list[Violation]]:
    """Return the adapter's config, and the violations that keep PEFT from loading the folder."""
    try:
        config = read_settings(folder / CONFIG)
    except BadInput as error:
        return {}, [_damaged(error), *_weight_problems(folder)]
    if "peft_type" not in config:
        mlx = config.keys() & _MLX_KEYS or (folder / "adapters.safetensors").is_file()
        message = (
            "this is an MLX adapter, which PEFT cannot load; convert it, or fuse it with mlx_lm.fuse"
            if mlx
            else f"{CONFIG} has no peft_type, so PEFT did not write it and cannot load it"
        )
        return config, [Violation(code="adapter.not_peft", message=message)]
    return config, list(_weight_problems(folder))


def side_problems(folder: Path) -> Iterator[Violation]:
    """Yield violations for the files other than the adapter's config and weights."""
    for name in AUDITED:
        if name.endswith(".json") and name != CONFIG:
            try:
                read_settings(folder / name)
            except BadInput as error:
                yield _damaged(error)
    if (folder / "config.json").is_file() and any(file.is_file() for file in weight_files(folder)):
        message = "the folder also holds a whole model; if that is the merged one, loading applies the adapter twice"
        yield Violation(code="adapter.applied_twice", message=message)


def _weight_problems(folder: Path) -> Iterator[Violation]:
    if (folder / WEIGHTS).is_file():
        try:
            stored_tensors(folder / WEIGHTS)
        except BadInput as error:
            yield _damaged(error)
    elif not (folder / PICKLE).is_file():
        yield Violation(code="adapter.no_weights", message=f"there is neither {WEIGHTS} nor {PICKLE}")
    else:
        with (folder / PICKLE).open("rb") as file:
            if file.read(8) == b"version ":
                yield _damaged(BadInput(f"{PICKLE} is a Git LFS pointer, not the weights; run `git lfs pull`"))


def _damaged(error: BadInput) -> Violation:
    return Violation(code="adapter.lfs_pointer" if "LFS" in str(error) else "adapter.truncated", message=str(error))
