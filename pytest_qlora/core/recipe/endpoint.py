"""The keys that name an OpenAI-compatible server, for `[judge]`, `[scoring]` and `[serving]` alike."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, NonNegativeInt, PositiveFloat, PositiveInt

from pytest_qlora.core.recipe.table import Table

OWN_FIELDS = ("model", "messages", "prompt", "stream", "max_tokens")
"""Fields of a request that a recipe may not set."""

_AZURES_QUERY = r"(api-version=[\w.-]+)?"


def _api_root(url: str) -> str:
    parts = urlsplit(url)
    if parts.username or parts.password or parts.fragment or not re.fullmatch(_AZURES_QUERY, parts.query):
        raise ValueError("goes into receipts, so it may hold no password, or query but api-version; use api_key_env")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError('should be like "http://localhost:8000/v1"')
    root = url.partition("?")[0].rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return (root if parts.path.strip("/") else f"{root}/v1") + f"?{parts.query}" * bool(parts.query)


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("is the name of an environment variable in capitals, never the key itself")
    return name


Url = Annotated[str, AfterValidator(_api_root)]
KeyVariable = Annotated[str, AfterValidator(_variable)]


class Connection(Table):
    """How requests are sent to a server."""

    api_key_env: KeyVariable | None = None
    concurrency: PositiveInt = 4
    timeout_seconds: PositiveFloat = 120
    retries: NonNegativeInt = 3
