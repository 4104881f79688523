"""Reaching an OpenAI-compatible server, whether it judges or serves."""

import os
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

if TYPE_CHECKING:
    import httpx2


def read_key(variable: str) -> str | None:
    """None if the variable is not set, or holds what no HTTP header can."""
    key = os.environ.get(variable, "").strip()
    return key if key and key.isascii() and key.isprintable() else None


def connect(url: str, key: str | None, timeout_seconds: float, **options: Any) -> "httpx2.Client":
    import httpx2

    return httpx2.Client(
        base_url=url,
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=timeout_seconds,
        # A proxy in the environment would carry what is meant for this machine off it.
        trust_env=urlsplit(url).hostname not in ("localhost", "127.0.0.1", "::1"),
        **options,
    )


def hide_key(text: str, key: str | None) -> str:
    """Servers quote the key that they refuse."""
    return text.replace(key, "[key]") if key else text
