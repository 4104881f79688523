"""Find and mask personal data and secrets that follow a pattern. Names and addresses are not found."""

import re
from collections.abc import Callable, Iterator
from typing import Any


def _is_card_number(text: str) -> bool:
    digits = [int(character) for character in reversed(text) if character.isdigit()]
    return sum(digits[::2] + [sum(divmod(2 * digit, 10)) for digit in digits[1::2]]) % 10 == 0


def _is_iban(text: str) -> bool:
    packed = text.replace(" ", "")
    return int("".join(str(int(character, 36)) for character in packed[4:] + packed[:4])) % 97 == 1


def _is_chinese_id(text: str) -> bool:
    total = sum(int(digit) * 2 ** (17 - at) for at, digit in enumerate(text[:17]))
    return "10X98765432"[total % 11] == text[17].upper()


def _has_phone_length(text: str) -> bool:
    return 9 <= sum(map(str.isdigit, text)) <= 15


def _standalone(pattern: str) -> re.Pattern[str]:
    """Compile the pattern so that it does not match inside a longer word or number."""
    return re.compile(rf"(?<![\w+])(?<!\d[.,-])(?:{pattern})(?!\w|[.,-]\d)", re.ASCII)


_Detector = tuple[str, re.Pattern[str], Callable[[str], bool]]
"""The kind of data, its pattern, and a function that confirms a match, such as a checksum."""

_EMAIL: _Detector = (
    "email",
    re.compile(r"(?<![\w.%+-])[\w.%+-]{1,64}@(?:[\w-]{1,63}\.){1,8}[A-Za-z]{2,24}", re.A),
    bool,
)
_KEY: _Detector = (
    "key",
    re.compile(
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[A-Za-z0-9+/=\s]*(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?"
        r"|(?<![\w-])(?:sk-[\w-]{20,}|[sr]k_(?:live|test)_\w{16,}|hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}"
        r"|glpat-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|xox[abprs]-[\w-]{10,}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+)",
        re.ASCII,
    ),
    bool,
)
_NUMBERS: list[_Detector] = [
    ("id", _standalone(r"[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?"), _is_iban),
    ("id", _standalone(r"\d{6}(?:19|20)\d{9}[\dXx]"), _is_chinese_id),
    ("card", _standalone(r"[2-6]\d{3}(?:[ -]?\d{4}){3}(?:\d{3})?|3\d{3}[ -]?\d{6}[ -]?\d{4,5}"), _is_card_number),
    ("id", _standalone(r"(?!000|666|9)\d{3}-(?!00)\d\d-(?!0000)\d{4}|[A-CEGHJ-PR-TW-Z]{2}(?: ?\d\d){3} ?[A-D]"), bool),
    (
        "phone",
        _standalone(
            r"\+[1-9]\d{0,14}(?:[ .-]?\(\d{1,4}\) ?\d{0,4})?(?:[ .-]\d{1,10}){0,5}"
            r"|(?:1[ .-])?(?:\(\d{3}\) ?\d{3}[ .-]|\d{3}-\d{3}-|\d{3}\.\d{3}\.)\d{4}"
            r"|0[1-9]\d{1,3}[ /-]\d{3,4} ?\d{3,4}|0[1-9](?:[ .]\d\d){4}"
        ),
        _has_phone_length,
    ),
]
# Most text contains neither of these, and testing for them first is ten times faster than running every pattern.
_KEY_STARTS = re.compile(r"sk-|k_live_|k_test_|hf_|gh[pousr]_|github_pat_|glpat-|A[KS]IA|AIza|xox|eyJ|PRIVATE KEY")
_MANY_DIGITS = re.compile(r"[0-9](?:[ ()./-]{0,2}[0-9]){5}")


def mask(text: str) -> tuple[str, set[str]]:
    """Replace personal data with `[EMAIL]`, `[PHONE]`, `[CARD]`, `[ID]` or `[KEY]`. Also return the kinds found."""
    kinds = set()
    for kind, pattern, is_real in _detectors_for(text):
        pieces, done = [], 0
        for found in pattern.finditer(text):
            if is_real(found[0]):
                pieces += [text[done : found.start()], f"[{kind.upper()}]"]
                done = found.end()
                kinds.add(kind)
        text = "".join([*pieces, text[done:]])
    return text, kinds


def mask_record(value: Any) -> Any:
    """Mask the personal data in every string and integer of a JSON value."""
    if isinstance(value, dict):
        return {key: mask_record(item) for key, item in value.items()}
    if isinstance(value, list):
        return [mask_record(item) for item in value]
    if isinstance(value, int) and (masked := mask(str(value)))[1]:
        return masked[0]
    return mask(value)[0] if isinstance(value, str) else value


def _detectors_for(text: str) -> Iterator[_Detector]:
    if _KEY_STARTS.search(text):
        yield _KEY
    if "@" in text:
        yield _EMAIL
    if _MANY_DIGITS.search(text):
        yield from _NUMBERS
