"""Patches of transformers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

from transformers import AttentionInterface

Function = Callable[..., Any]

_ATTENTION_NAME = "qlora"
_ROTATION_NAME = "apply_rotary_pos_emb"


@contextmanager
def replacing_attention(model: Any, attend: Function) -> Iterator[None]:
    """Make the model's layers call `attend` as their attention function, so that the fast path can use its own cache.

    transformers builds no attention mask for an implementation whose name it does not know.
    """
    AttentionInterface.register(_ATTENTION_NAME, attend)
    config = model.config
    before = [(part, part._attn_implementation) for part in (config, config.get_text_config())]
    config._attn_implementation = _ATTENTION_NAME  # This also sets it on the nested configs.
    try:
        yield
    finally:
        for part, implementation in before:
            part._attn_implementation = implementation
        AttentionInterface.register(_ATTENTION_NAME, None)  # Otherwise the registry would keep the model alive.


def replacing_rotation(model: Any, wrap: Callable[[Function], Function]) -> AbstractContextManager[object]:
    """Replace the function that applies the model's rotary positions, if it has one, with `wrap(function)`.

    It is a global of the architecture's source file, and transformers has no public way to swap it for a faster one.
    """
    source = sys.modules[type(model.get_decoder()).__module__]
    original = getattr(source, _ROTATION_NAME, None)
    return patch.object(source, _ROTATION_NAME, wrap(original)) if original else nullcontext()
