"""The keys that name an OpenAI-compatible server, for `[judge]` and `[serving]` alike."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator


def _api_root(url: str) -> str:
    parts = urlsplit(url)
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError("goes into receipts, so it may hold no password or query; use api_key_env for a key")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError('should be like "http://localhost:8000/v1"')
    root = url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return root if parts.path.strip("/") else f"{root}/v1"


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("is the name of an environment variable in capitals, never the key itself")
    return name


Url = Annotated[str, AfterValidator(_api_root)]
KeyVariable = Annotated[str, AfterValidator(_variable)]
