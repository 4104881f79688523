"""Reading an adapter's config and file digests, without loading its weights."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import json_digest
from pytest_qlora.core.integrity import Pinned, Watch, digests_of
from pytest_qlora.data.base_files import TOKENIZER_FILES, refuse_oversized
from pytest_qlora.data.fingerprint import stored_tensors

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
MANIFEST = "qlora-package.json"
OFF_THE_TEXT_PATH = re.compile(r"vision|visual|audio|multi_modal")
"""Matches the names of modules that text never passes through, such as a vision tower's."""
_SET_KEYS = ("target_modules", "exclude_modules", "modules_to_save", "target_parameters")


@dataclass(frozen=True)
class Adapter:
    path: Path
    config: dict[str, Any]
    """`adapter_config.json` in canonical form."""
    files: dict[str, str]
    """The SHA-256 of each file that affects how the adapter behaves."""
    watch: Watch | None = None

    @property
    def digest(self) -> str:
        """A digest of the adapter's files that does not depend on the order in which PEFT listed its targets."""
        return json_digest(self.files | {CONFIG: json_digest(self.config)})

    @property
    def pinned(self) -> Pinned:
        return Pinned(path=self.path, digest=self.digest, watch=self.watch)


def read_adapter(folder: Path) -> Adapter:
    """Read an adapter's config and hash its files. Raise BadInput if they are missing or damaged."""
    if not folder.is_dir():
        raise BadInput(f"there is no adapter folder {folder}")
    if not (folder / WEIGHTS).is_file():
        pickled = "; adapter_model.bin is a pickle, which is not loaded" * (folder / "adapter_model.bin").is_file()
        raise BadInput(f"{folder} has no {WEIGHTS}{pickled}")
    watch = Watch.start(folder, (CONFIG, WEIGHTS, "generation_config.json", *TOKENIZER_FILES))
    stored_tensors(folder / WEIGHTS)
    try:
        config = canonical(limits.parse_json(limits.read_bytes(folder / CONFIG, limits.GENERATED)))
    except FileNotFoundError:
        raise BadInput(f"{folder} has no {CONFIG}") from None
    except (ValueError, AttributeError, TypeError) as error:
        raise BadInput(f"{folder / CONFIG} is not a JSON object of PEFT settings: {error}") from None
    refuse_oversized(folder)
    return Adapter(folder, config, digests_of(folder, watch.before), watch)


def canonical(config: dict[str, Any]) -> dict[str, Any]:
    """Sort the lists that PEFT keeps as sets, because their order in the file differs between processes."""
    return {
        key: sorted(set(value)) if key in _SET_KEYS and isinstance(value, list) else value
        for key, value in config.items()
    }


def lora_pairs(keys: Collection[str]) -> Iterator[tuple[str, str, str]]:
    """Yield each adapted module's name, with the keys of its A and B matrices."""
    for a, b in ((".lora_A.weight", ".lora_B.weight"), (".lora_embedding_A", ".lora_embedding_B")):
        for module in sorted(key.removesuffix(a) for key in keys if key.endswith(a)):
            if module + b in keys:
                yield module, module + a, module + b


def lora_rank(config: dict[str, Any], module: str) -> int:
    return int(_module_setting(config, "r", "rank_pattern", module))


def lora_scaling(config: dict[str, Any], module: str) -> float:
    rank, alpha = lora_rank(config, module), _module_setting(config, "lora_alpha", "alpha_pattern", module)
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def base_changing_init(config: dict[str, Any]) -> str | None:
    """Return the config's initializer if it is one that alters the base's weights, such as PiSSA. Otherwise None."""
    init = config.get("init_lora_weights")
    changes = isinstance(init, str) and init.lower().startswith(
        ("pissa", "olora", "loftq", "corda", "astra", "lora_ga")
    )
    return init if changes else None


def _module_setting(config: dict[str, Any], name: str, patterns: str, module: str) -> Any:
    """Look up a module's rank or alpha as PEFT does: the first pattern that matches the end of its name wins."""
    module = module.removeprefix("base_model.model.")
    matching = (value for key, value in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", module))
    return next(matching, config.get(name, 8))
