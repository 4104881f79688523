"""Scorers that read the text of an answer."""

import functools
import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NoReturn

Example = Mapping[str, Any]

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
"""The Thai, Lao, Burmese, Khmer, kana and Han scripts, which put no space between words."""
_MEANINGFUL_MARK = re.compile(r"((?<=\d)[.,:/-](?=\d)|(?<!\w)-(?=\.?\d)|(?<![\w.])\.(?=\d)|(?<=[a-z])#)")
"""Matches punctuation that changes a meaning: a minus sign, a mark within a number, or the # of C#."""
_THOUSANDS = re.compile(r"(?<!\d)(?<!\d[.,])[1-9]\d{0,2}(?:(?:,\d{3})+|(?:,\d\d)+,\d{3})(?!,?\d)")
_WHOLE_NUMBER = re.compile(
    r"(?:(?<![\w)%-])[-\u2013][$\u20ac\u00a3]?)?"
    r"(?:(?<!\d[,/])\d+[,/]\d+(?![.,/]?\d)|\d+(?:[.:]\d+)*|(?<![\w.])\.\d+)(?:e[-+]?\d+)?"
)
"""Matches a number with its sign. One comma or slash makes a decimal or fraction; several make a list or date."""


def exact(example: Example, completion: str) -> bool:
    """Pass if the answer equals the reference, ignoring white space at the ends."""
    return bool(completion.strip() == example["reference"].strip())


def contains(example: Example, completion: str) -> bool:
    """Pass if the reference is in the answer, in any letter case, and not as part of a longer word or number."""
    return _occurs(folded(example["reference"].strip()), folded(completion))


def normalized(example: Example, completion: str) -> bool:
    """Pass if the answer is the reference, ignoring case, Unicode form, spacing, punctuation and a first article."""
    return normal_form(completion) == normal_form(example["reference"])


def keywords(example: Example, completion: str) -> bool:
    """Pass if the answer contains every keyword, in one of its accepted spellings."""
    text = folded(completion)
    return all(any(_occurs(folded(form), text) for form in forms) for forms in example["keywords"])


def regex(example: Example, completion: str) -> bool:
    return example["pattern"].search(completion.strip()) is not None


def is_json(example: Example, completion: str) -> bool:
    """Pass if the whole answer is valid JSON. An answer with a code fence or a remark around the JSON fails."""
    try:
        json.loads(completion, parse_constant=_reject_constant)
    except (ValueError, RecursionError):
        return False
    return True


def json_schema(example: Example, completion: str) -> bool:
    return is_json(example, completion) and bool(example["json_schema"].is_valid(json.loads(completion)))


def rouge_l(example: Example, completion: str) -> float:
    """Return the F1 score of the longest common subsequence of the answer's and the reference's words."""
    from rapidfuzz.distance import LCSseq

    ids: dict[str, int] = {}
    wanted, given = ([ids.setdefault(w, len(ids)) for w in words(t)] for t in (example["reference"], completion))
    return 2 * LCSseq.similarity(wanted, given) / (len(wanted) + len(given) or 1)


def chrf(example: Example, completion: str) -> float:
    return float(_chrf().sentence_score(completion, [example["reference"]]).score / 100)


def language(example: Example, completion: str) -> bool:
    return bool(language_of(completion) == example["language"])


def folded(text: str) -> str:
    """Normalize letter case, Unicode form, apostrophes and minus signs."""
    return unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").replace("\u2212", "-")


def normal_form(text: str) -> str:
    """Return the text in the form that the `normalized` scorer compares."""
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", folded(text))
    # The pieces at odd positions are kept, since they are the marks that tell -5 from 5, 3.14 from 314 and C# from C.
    pieces = [
        piece if at % 2 else "".join(c for c in piece if c != "`" and not unicodedata.category(c).startswith("P"))
        for at, piece in enumerate(_MEANINGFUL_MARK.split(text))
    ]
    found = "".join(pieces).split() or text.split()
    joined = " ".join(found[1:] if len(found) > 1 and found[0] in ("a", "an", "the") else found)
    return re.sub(f" (?=[{_UNSPACED}])|(?<=[{_UNSPACED}]) ", "", joined)


def words(text: str) -> list[str]:
    """Split text into words. ASCII text gives the same tokens as the rouge-score package.

    That package drops all other letters. Here they are kept, and in scripts without spaces each character is a word.
    """
    kept = "".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in folded(text))
    return re.sub(f"[{_UNSPACED}]", r" \g<0> ", kept).split()


def language_of(text: str) -> str | None:
    """Return the code of the text's language, or None if the text has no letters."""
    if not any(char.isalpha() for char in text):
        return None
    code = str(_language_identifier().classify(text)[0])
    return "zh" if code in ("wuu", "yue") else code  # Short Mandarin text is often mistaken for Wu or Cantonese.


def known_languages() -> set[str]:
    return set(_language_identifier().nb_classes)


def _occurs(wanted: str, text: str) -> bool:
    """Return whether `wanted` is in the text and is not part of a longer word or number: 3 is not in -3, 3.5 or 3/4."""
    wanted, text = _plain_numbers(wanted), _plain_numbers(text)
    within = {at for number in _WHOLE_NUMBER.finditer(text) for at in range(number.start() + 1, number.end())}
    # Word boundaries are checked for ASCII only, because some scripts put no space between words.
    starts_a_word, ends_a_word = re.match(r"[a-z0-9]|-\d", wanted), re.match(r"[a-z0-9]", wanted[-1:])
    pattern = r"(?<![a-z0-9])" * bool(starts_a_word) + f"(?={re.escape(wanted)}{'(?![a-z0-9])' * bool(ends_a_word)})"
    return any(within.isdisjoint((at.start(), at.start() + len(wanted))) for at in re.finditer(pattern, text))


def _plain_numbers(text: str) -> str:
    """Rewrite 80,000 as 80000 and 3.0 as 3."""
    text = _THOUSANDS.sub(lambda found: found[0].replace(",", ""), text)
    return re.sub(r"(?<![\d.])(\d+)\.0+(?![.,]?\d)", r"\1", text)


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is Python's, not JSON's")


@functools.cache
def _chrf() -> Any:
    from sacrebleu.metrics.chrf import CHRF

    return CHRF()


@functools.cache
def _language_identifier() -> Any:
    import importlib

    langid = importlib.import_module("py3langid.langid")  # A plain import fails mypy, since it has no types.
    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE)
