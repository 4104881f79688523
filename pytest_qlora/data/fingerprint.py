"""The fingerprint that identifies a base's weights, and the safetensors headers that it is read from."""

import hashlib
import operator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import json_digest
from pytest_qlora.core.limits import parse_json
from pytest_qlora.core.units import MiB
from pytest_qlora.data.base_files import weight_files

_LARGEST_HEADER = 100 * MiB
"""The safetensors library has the same limit."""


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    """The offset of its first byte in the file."""
    size: int


def weights_fingerprint(folder: Path) -> str:
    """Return a digest of every tensor's name, dtype, shape and bytes, which does not depend on the sharding."""
    tensors = [tensor for file in weight_files(folder) for tensor in stored_tensors(file)]
    # The largest go first. Otherwise the output head, which is stored last, is hashed while other threads idle.
    tensors.sort(key=lambda tensor: -tensor.size)
    with ThreadPoolExecutor(16) as pool:
        return json_digest(sorted(pool.map(_identify, tensors)))


def stored_tensors(file: Path) -> list[StoredTensor]:
    """Read each tensor's position from a safetensors header. The safetensors library does not expose offsets."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        lead = stream.read(8)
        if lead == b"version ":
            raise BadInput(f"{file.name} is a Git LFS pointer, not the weights; run `git lfs pull`")
        length = int.from_bytes(lead, "little")
        try:
            header = parse_json(stream.read(length if length <= _LARGEST_HEADER else 0))
            header.pop("__metadata__", None)
            tensors = [
                StoredTensor(file, name, entry["dtype"], tuple(entry["shape"]), 8 + length + start, end - start)
                for name, entry in header.items()
                for start, end in [map(operator.index, entry["data_offsets"])]
            ]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise BadInput(f"{file.name} is cut short or is no safetensors file: its header is unreadable") from None
    if (needed := max((tensor.start + tensor.size for tensor in tensors), default=0)) > size:
        raise BadInput(f"{file.name} is cut short: it has {size:,} of {needed:,} bytes")
    return tensors


def _identify(tensor: StoredTensor) -> tuple[str, str, tuple[int, ...], str]:
    digest = hashlib.sha256()
    with tensor.file.open("rb") as stream:
        stream.seek(tensor.start)
        for done in range(0, tensor.size, 4 * MiB):
            digest.update(stream.read(min(4 * MiB, tensor.size - done)))
    return tensor.name, tensor.dtype, tensor.shape, digest.hexdigest()
