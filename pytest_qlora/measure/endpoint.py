"""Reaching an OpenAI-compatible server, whether it judges or serves."""

import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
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

    root, _, query = url.partition("?")  # Only Azure's URLs have one, and it reads the key from a header of its own.
    return httpx2.Client(
        base_url=root,
        params=query or None,
        headers={"Authorization": f"Bearer {key}"} | ({"api-key": key} if query else {}) if key else {},
        timeout=timeout_seconds,
        # A proxy in the environment would carry what is meant for this machine off it.
        trust_env=urlsplit(url).hostname not in ("localhost", "127.0.0.1", "::1"),
        **options,
    )


def asked_wait(headers: Mapping[str, str]) -> float | None:
    """The seconds that a busy server asks for: a number, which may be fractional, or a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(0, seconds)
    with suppress(KeyError, ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def hide_key(text: str, key: str | None) -> str:
    """Servers quote the key that they refuse."""
    return text.replace(key, "[key]") if key else text
