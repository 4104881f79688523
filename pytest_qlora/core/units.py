"""Parsing and formatting sizes and durations. Everywhere else, a size is an integer number of bytes."""

import re

KiB = 1024
MiB = 1024 * KiB
GiB = 1024 * MiB

_UNITS = {"b": 1, "kib": KiB, "mib": MiB, "gib": GiB, "tib": 1024 * GiB, "kb": 10**3, "mb": 10**6, "gb": 10**9}


def parse_size(text: str) -> int:
    """Convert a size such as "16 GiB" or "24GB" to bytes. The unit is required, since GiB and GB differ by 7%."""
    match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?)\s*([a-z]+)\s*", text.lower())
    if not match or match[2] not in _UNITS:
        raise ValueError(f'"{text}" is not a size; write a number and a unit, such as "16 GiB"')
    return round(float(match[1]) * _UNITS[match[2]])


def format_size(size: float) -> str:
    if abs(size) >= GiB / 2:
        return f"{size / GiB:.2f} GiB"
    if abs(size) >= MiB / 2:
        return f"{size / MiB:.1f} MiB"
    return f"{size / KiB:.1f} KiB" if abs(size) >= 10 * KiB else f"{size:,.0f} B"


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02d} min"
    return f"{minutes} min {rest:02d} s" if minutes else f"{rest} s"
