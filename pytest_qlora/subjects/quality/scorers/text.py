"""Scorers that read the text of an answer."""

import functools
import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NoReturn

Example = Mapping[str, Any]

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
"""Thai, Lao, Burmese, Khmer, kana and Han, which put no space between words."""
_OF_A_NUMBER = re.compile(r"((?<=\d)[.,:/-](?=\d)|(?<!\w)-(?=\.?\d)|(?<![\w.])\.(?=\d)|(?<=[a-z])#)")
_THOUSANDS = re.compile(r"(?<!\d)(?<!\d[.,])[1-9]\d{0,2}(?:(?:,\d{3})+|(?:,\d\d)+,\d{3})(?!,?\d)")
_WHOLE_NUMBER = re.compile(
    r"(?:(?<![\w)%-])[-\u2013][$\u20ac\u00a3]?)?"
    r"(?:(?<!\d[,/])\d+[,/]\d+(?![.,/]?\d)|\d+(?:[.:]\d+)*|(?<![\w.])\.\d+)(?:e[-+]?\d+)?"
)
"""With its sign. One comma or slash makes a decimal or a fraction; several make a list or a date."""


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").replace("\u2212", "-")


def exact(example: Example, completion: str) -> bool:
    """Equal, apart from white space at the ends."""
    return bool(completion.strip() == example["reference"].strip())


def _plain_numbers(text: str) -> str:
    """With 80,000 as 80000 and 3.0 as 3."""
    text = _THOUSANDS.sub(lambda found: found[0].replace(",", ""), text)
    return re.sub(r"(?<![\d.])(\d+)\.0+(?![.,]?\d)", r"\1", text)


def _occurs(wanted: str, text: str) -> bool:
    """Neither end may lie within a word or a number, so 3 is not in -3, 3.5 or 3/4."""
    wanted, text = _plain_numbers(wanted), _plain_numbers(text)
    within = {at for number in _WHOLE_NUMBER.finditer(text) for at in range(number.start() + 1, number.end())}
    # ASCII only: scripts that put no space between words have no boundaries to respect.
    starts_a_word, ends_a_word = re.match(r"[a-z0-9]|-\d", wanted), re.match(r"[a-z0-9]", wanted[-1:])
    pattern = r"(?<![a-z0-9])" * bool(starts_a_word) + f"(?={re.escape(wanted)}{'(?![a-z0-9])' * bool(ends_a_word)})"
    return any(within.isdisjoint((at.start(), at.start() + len(wanted))) for at in re.finditer(pattern, text))


def contains(example: Example, completion: str) -> bool:
    """The reference occurs in the answer, in any letter case, and not as part of a longer word or number."""
    return _occurs(folded(example["reference"].strip()), folded(completion))


def normal_form(text: str) -> str:
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", folded(text))
    # Odd pieces are the marks that tell -5 from 5, 3.14 from 314 and C# from C.
    pieces = [
        piece if at % 2 else "".join(c for c in piece if c != "`" and not unicodedata.category(c).startswith("P"))
        for at, piece in enumerate(_OF_A_NUMBER.split(text))
    ]
    found = "".join(pieces).split() or text.split()
    joined = " ".join(found[1:] if len(found) > 1 and found[0] in ("a", "an", "the") else found)
    return re.sub(f" (?=[{_UNSPACED}])|(?<=[{_UNSPACED}]) ", "", joined)


def normalized(example: Example, completion: str) -> bool:
    """Equal, apart from letter case, Unicode form, spacing, punctuation and a leading article."""
    return normal_form(completion) == normal_form(example["reference"])


def keywords(example: Example, completion: str) -> bool:
    """Every keyword occurs, in one of its forms."""
    text = folded(completion)
    return all(any(_occurs(folded(form), text) for form in forms) for forms in example["keywords"])


def regex(example: Example, completion: str) -> bool:
    return example["pattern"].search(completion.strip()) is not None


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is Python's, not JSON's")


def is_json(example: Example, completion: str) -> bool:
    """The whole answer, as a program would read it: a code fence or a remark around it fails."""
    try:
        json.loads(completion, parse_constant=_not_json)
    except (ValueError, RecursionError):
        return False
    return True


def json_schema(example: Example, completion: str) -> bool:
    return is_json(example, completion) and bool(example["json_schema"].is_valid(json.loads(completion)))


def words(text: str) -> list[str]:
    """rouge-score's tokens for ASCII. It drops every other letter; here they stay, and Han counts by the character."""
    kept = "".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in folded(text))
    return re.sub(f"[{_UNSPACED}]", r" \g<0> ", kept).split()


def rouge_l(example: Example, completion: str) -> float:
    """The F1 of the longest common subsequence of words."""
    from rapidfuzz.distance import LCSseq

    ids: dict[str, int] = {}
    wanted, given = ([ids.setdefault(w, len(ids)) for w in words(t)] for t in (example["reference"], completion))
    return 2 * LCSseq.similarity(wanted, given) / (len(wanted) + len(given) or 1)


@functools.cache
def _chrf() -> Any:
    from sacrebleu.metrics.chrf import CHRF

    return CHRF()


def chrf(example: Example, completion: str) -> float:
    return float(_chrf().sentence_score(completion, [example["reference"]]).score / 100)


@functools.cache
def _identifier() -> Any:
    import importlib

    langid = importlib.import_module("py3langid.langid")  # It has no types.
    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE)


def known_languages() -> set[str]:
    return set(_identifier().nb_classes)


def language_of(text: str) -> str | None:
    if not any(char.isalpha() for char in text):
        return None
    code = str(_identifier().classify(text)[0])
    return "zh" if code in ("wuu", "yue") else code  # A sentence or two of Mandarin is often taken for these.


def language(example: Example, completion: str) -> bool:
    return bool(language_of(completion) == example["language"])
