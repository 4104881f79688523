"""Finding a base's files, in a folder or on the Hub."""

import re
from pathlib import Path, PurePosixPath

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.integrity import digests_of
from pytest_qlora.data.model_folder import read_settings

NAMED_TEMPLATES = "additional_chat_templates"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    f"{NAMED_TEMPLATES}/*.jinja",
)
PROCESSOR_FILES = "*processor_config.json"
CONFIG_FILES = ("config.json", "generation_config.json")
INDEX = "model.safetensors.index.json"
SETTINGS_FILES = (*CONFIG_FILES, *TOKENIZER_FILES, "*.py", "adapter_config.json", "adapter_model.safetensors")
"""The files other than weights that decide how a base behaves. transformers also applies an adapter in its folder."""


def find_base(
    model: str,
    revision: str | None,
    root: Path,
    *,
    subfolder: str | None = None,
    weights: bool = True,
    code: bool = False,
) -> Path:
    """Return the folder with the base's config, tokenizer and, if asked, weights. Download whatever is missing."""
    if is_hub_id(model, root):
        folder = _snapshot(model, revision, subfolder, weights, code)
    else:
        folder = root / Path(model).expanduser() / (subfolder or "")
    if not folder.is_dir():
        raise BadInput(f'the base "{model}" is missing: there is no such folder')
    if not (folder / "config.json").is_file():
        adapter = "; it holds an adapter, so name that adapter's base" * (folder / "adapter_config.json").is_file()
        raise BadInput(f'the base "{model}" has no config.json{adapter}')
    refuse_oversized(folder)
    read_settings(folder / "config.json")
    if weights and (absent := [file.name for file in weight_files(folder) if not file.is_file()]):
        raise BadInput(f'the base "{model}" has no {absent[0]}; only safetensors weights are read, never a pickle')
    return folder


def download(repo: str, revision: str | None, patterns: list[str], *, what: str, subfolder: str | None = None) -> Path:
    """Download a Hub repository's matching files. An error says whether it is missing, gated or unreachable."""
    from huggingface_hub import constants, errors, hf_hub_download, snapshot_download

    name, within = f'the {what} "{repo}"', PurePosixPath((subfolder or "").strip("/"))
    patterns = [str(within / pattern) for pattern in patterns]
    try:
        # One file is fetched first, because `snapshot_download` hides an error if part of the repository is cached.
        # The rest comes from that file's commit, even if the branch moves in the meantime.
        commit = Path(hf_hub_download(repo, patterns[0], revision=revision)).parents[len(within.parts)].name
        return Path(snapshot_download(repo, revision=commit, allow_patterns=patterns), within)
    except errors.GatedRepoError:
        raise BadInput(
            f"{name} is gated: accept its licence at https://huggingface.co/{repo}, then run `hf auth login`"
        ) from None
    except errors.RepositoryNotFoundError:
        raise BadInput(
            f"{name} is missing: it is not a folder here and was not found on the Hub; "
            "check the name, or run `hf auth login` if it is private"
        ) from None
    except errors.RevisionNotFoundError:
        raise BadInput(f"{name} exists, but its revision {revision} is missing") from None
    except errors.RemoteEntryNotFoundError:
        raise BadInput(
            f"{name} has no {patterns[0]}" + "; if it lies deeper, name its subfolder" * (not subfolder)
        ) from None
    except Exception as error:  # The HTTP client's own errors pass through the Hub library unchanged.
        refusal = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if isinstance(refusal, errors.HfHubHTTPError):
            raise BadInput(f"{name} was refused by the Hub with HTTP {refusal.response.status_code}") from None
        if isinstance(error, OSError) and error.errno:
            raise BadInput(f"{name} could not be saved: {error.strerror}") from None
        why = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the Hub cannot be reached"
        raise BadInput(f"{name} is not in the local cache and this machine is offline: {why}") from None


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"))


def tokenizer_files(folder: Path) -> list[str]:
    """List the tokenizer and chat template files that the folder has, by relative path."""
    return _matching(folder, TOKENIZER_FILES)


def settings_digests(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each of the `SETTINGS_FILES` that the folder has."""
    return digests_of(folder, _matching(folder, SETTINGS_FILES))


def refuse_oversized(folder: Path) -> None:
    """Raise BadInput for an oversized config or tokenizer file, which transformers would read whole."""
    for name in _matching(folder, (*CONFIG_FILES, *TOKENIZER_FILES)):
        limits.refuse_larger(folder / name, limits.TYPED if name.endswith(".jinja") else limits.GENERATED)


def side_files(folder: Path) -> list[str]:
    """List the other files that a server reads from the folder: image and audio settings, and remote code."""
    code = ("*.py",) * ("auto_map" in read_settings(folder / "config.json"))
    return _matching(folder, (PROCESSOR_FILES, *code))


def is_hub_id(model: str, root: Path) -> bool:
    """Whether `model` names a Hub repository. A folder of the same name takes precedence, as in transformers."""
    return not (root / model).exists() and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model) is not None


def is_commit(revision: str | None) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", revision or "") is not None


def weight_files(folder: Path) -> list[Path]:
    """List the safetensors files that transformers would load, whether or not they exist."""
    single = folder / "model.safetensors"
    if single.is_file() or not (folder / INDEX).is_file():
        return [single]
    try:
        return [folder / name for name in sorted(set(read_settings(folder / INDEX)["weight_map"].values()))]
    except (AttributeError, KeyError, TypeError):
        raise BadInput(f"the base's {INDEX} is damaged") from None


def _snapshot(model: str, revision: str | None, subfolder: str | None, weights: bool, code: bool) -> Path:
    from huggingface_hub import constants

    # A commit never changes, so a complete cached copy needs no network.
    if revision and is_commit(revision) and not code:
        cached = Path(
            constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}", "snapshots", revision, subfolder or ""
        )
        whole = (cached / "config.json").is_file() and has_tokenizer(cached)
        if whole and (not weights or all(file.is_file() for file in weight_files(cached))):
            return cached
    patterns = [
        *CONFIG_FILES,
        *TOKENIZER_FILES,
        PROCESSOR_FILES,
        *["model*.safetensors", INDEX] * weights,
        *["*.py"] * code,
    ]
    return download(model, revision, patterns, what="base", subfolder=subfolder)


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    found = (file for pattern in patterns for file in sorted(folder.glob(pattern)) if file.is_file())
    return [file.relative_to(folder).as_posix() for file in found]
