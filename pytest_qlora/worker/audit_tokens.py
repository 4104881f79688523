"""An adapter's tokenizer beside its base's, and where generation would stop."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from pytest_qlora.core.evidence.adapter_files import Tokens
from pytest_qlora.core.text import excerpt
from pytest_qlora.data.base_files import has_tokenizer
from pytest_qlora.data.model_folder import declared_stop_tokens

_CHAT = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "answer"}]
_TEXTS = (
    "Hello, World! It's 2026-01-31: that'll be $1,234.50 (or 7%).",
    " a leading space,  two spaces,\ta tab\n\nand a blank line\r\n",
    "def f(x):\n    return {'key': x ** 2}  # TODO",
    "Gr\u00fc\u00dfe, cafe\u0301, \ufb01ve, \u0414\u0430, \u4f60\u597d\uff01 \U0001f600",
)
_SAMPLED_TOKENS = 4000
"""Of the base's vocabulary, as further text on which to try the merges."""


def tokens(adapter: Path, base: Path | None, trust_remote_code: bool) -> Tokens | None:
    own, theirs = (
        AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if folder and has_tokenizer(folder)
        else None
        for folder in (adapter, base)
    )
    serving = theirs if own is None else own
    if serving is None:
        return None
    vocabulary, before = serving.get_vocab(), {} if theirs is None else theirs.get_vocab()
    stops = {*declared_stop_tokens(adapter), *declared_stop_tokens(base)} if base else set()
    unstopped = _unstopped(serving, stops)
    template = None
    if theirs is not None:
        dropped = theirs.chat_template and not serving.chat_template
        template = "same" if serving.chat_template == theirs.chat_template else "dropped" if dropped else "changed"
    return Tokens(
        own=own is not None,
        size=max(vocabulary.values()) + 1,
        base_size=max(before.values()) + 1 if before else None,
        moved=sorted(token for token, at in vocabulary.items() if before.get(token, at) != at),
        template=template,
        unstopped=unstopped,
        inherited=theirs is not None and _unstopped(theirs, stops) == unstopped,
        **(_differences(own, theirs) if own is not None and theirs is not None else {}),
    )


def _differences(own: Any, base: Any) -> dict[str, Any]:
    known, ours = base.get_vocab(), own.get_vocab()
    added = sorted(ours.keys() - known.keys(), key=ours.get)
    ordinary = sorted(set(known.values()) - base.added_tokens_decoder.keys())
    sample = ordinary[:: max(1, len(ordinary) // _SAMPLED_TOKENS)]
    # The class that a base's config selects may bring an unknown or a pad token that is in none of its files.
    spare = {base.unk_token, base.pad_token} - {base.eos_token} - ours.keys()
    special = [token for token in base.get_added_vocab() if token not in spare]
    texts = [*_TEXTS, *special, *(base.decode(sample[at : at + 8]) for at in range(0, len(sample), 8))]
    differences = (_difference(own, base, text) for text in texts if not any(token in text for token in added))
    steps, theirs = _parts(own), _parts(base)
    return {
        "added": [token for token in added if token != own.pad_token or token == own.eos_token],
        "reads_otherwise": next(filter(None, differences), None),
        "other_parts": [name for name in steps if steps[name] != theirs.get(name, steps[name])],
    }


def _difference(own: Any, base: Any, text: str) -> str | None:
    ours, theirs = (side(text, add_special_tokens=False, verbose=False)["input_ids"] for side in (own, base))
    if ours != theirs:
        return f"it splits {excerpt(text, 40)} into other tokens"
    written = [side.decode(ours, clean_up_tokenization_spaces=False) for side in (own, base)]
    return f"it writes {excerpt(written[1], 40)} as {excerpt(written[0], 40)}" if len(set(written)) > 1 else None


def _parts(tokenizer: Any) -> dict[str, Any]:
    """As this transformers has built them, so that files which are only saved differently compare equal."""
    core = getattr(tokenizer, "backend_tokenizer", None)
    steps = json.loads(core.to_str()) if core else {}
    parts = {name: steps[name] for name in ("normalizer", "pre_tokenizer", "decoder") if name in steps}
    parts |= {"merges": steps["model"].get("merges")} if core else {}
    around = tokenizer("")["input_ids"]
    return parts | {"tokens around a text": around, "bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token}


def _unstopped(tokenizer: Any, stops: set[int]) -> dict[str, int]:
    """What training teaches an answer to end with: the template's closing token, and otherwise the end token."""
    if not stops:
        return {}
    closing = _closing_tokens(tokenizer)
    ends = {tokenizer.eos_token_id} - {None}
    if closing and stops.isdisjoint(closing):
        ends.add(closing[0])
    return {str(tokenizer.convert_ids_to_tokens(token)): token for token in sorted(ends - stops)}


def _closing_tokens(tokenizer: Any) -> list[int]:
    if tokenizer.chat_template:
        with suppress(TemplateError, ValueError, TypeError):
            after = tokenizer.apply_chat_template(_CHAT, tokenize=False).rpartition("answer")[2]
            special = tokenizer.added_tokens_decoder.keys() - {tokenizer.unk_token_id} | {tokenizer.eos_token_id}
            return [token for token in tokenizer(after, add_special_tokens=False)["input_ids"] if token in special]
    return []
