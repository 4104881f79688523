"""An adapter's tokenizer beside its base's, and where generation would stop."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from pytest_qlora.core.evidence.adapter_files import Tokens
from pytest_qlora.data.base_files import has_tokenizer
from pytest_qlora.data.model_folder import declared_stop_tokens

_CHAT = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "answer"}]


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
    )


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
