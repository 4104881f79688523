"""The base class of the recipe's tables, and the keys that several tables share: a file of rows, or a server."""

import codecs
import json
import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

_APPLY_CHAT_TEMPLATE_ARGUMENT = re.compile(
    r"messages|conversation|tools|chat_template|add_generation_prompt|continue_final_message"
    r"|tokenize|tokenizer_kwargs|padding|truncation|max_length|return_\w+|self"
)
_AZURE_QUERY = r"(api-version=[\w.-]+)?"
OWN_FIELDS = ("model", "messages", "prompt", "stream", "max_tokens")
"""The request fields that pytest-qlora sets itself, and that a recipe may therefore not set."""


class Table(BaseModel):
    # Validation is strict, so that `steps = "8"` or `steps = true` is reported and not converted.
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, protected_namespaces=())


def template_variables(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Validate chat_template_kwargs: they must be JSON data, and not arguments of `apply_chat_template` itself."""
    if taken := next(filter(_APPLY_CHAT_TEMPLATE_ARGUMENT.fullmatch, kwargs), None):
        raise ValueError(f'"{taken}" is an argument of apply_chat_template, not a variable of the template')
    try:
        json.dumps(kwargs, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("may hold only JSON data; write a date as text") from None
    return kwargs


TemplateKwargs = Annotated[dict[str, Any], AfterValidator(template_variables)]


class Columns(Table):
    """Where each part of a row comes from: a column's name, or text with `{column}` placeholders."""

    prompt: str | Annotated[list[str], Field(min_length=1)] | None = None
    """Given a list of columns, the prompt is their non-empty values, each on its own line."""
    completion: str | None = None
    system: str | None = None
    messages: str | None = None
    tools: str | None = None
    text: str | None = None
    history: str | None = None
    """Earlier exchanges, as pairs of a question and an answer."""

    @model_validator(mode="after")
    def _names_one_format(self) -> Self:
        named = [key for key in ("prompt", "messages", "text") if getattr(self, key) is not None]
        if len(named) != 1:
            raise ValueError('needs exactly one of "prompt", "messages" and "text"')
        for part in ("completion", "history"):
            if getattr(self, part) is not None and self.prompt is None:
                raise ValueError(f'"{part}" goes with "prompt"')
        if self.text is not None and (self.system or self.tools):
            raise ValueError('plain "text" has no "system" or "tools"')
        return self


class RowSource(Table):
    """How to read the rows that a table names. `[data]` and every cohort share these keys."""

    columns: Columns | None = None
    system: str | None = None
    """The system prompt of every row that has none."""
    encoding: str | None = None
    """The encoding of a file that is neither UTF-8 nor UTF-16."""
    chat_template_kwargs: TemplateKwargs | None = None
    """These override the ones in `[base]`. A row's column of the same name overrides these."""

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f'unknown encoding "{name}"; Excel in Western Europe writes "cp1252"') from None
        return name and codecs.lookup(name).name


class DataTable(RowSource):
    train: str
    validation: str | None = None


def _api_root(url: str) -> str:
    """Validate a server's URL, and reduce it to the root of its API, such as "http://localhost:8000/v1"."""
    parts = urlsplit(url)
    if parts.username or parts.password or parts.fragment or not re.fullmatch(_AZURE_QUERY, parts.query):
        raise ValueError("goes into receipts, so it may hold no password, or query but api-version; use api_key_env")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError('should be like "http://localhost:8000/v1"')
    root = url.partition("?")[0].rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return (root if parts.path.strip("/") else f"{root}/v1") + f"?{parts.query}" * bool(parts.query)


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("is the name of an environment variable in capitals, never the key itself")
    return name


Url = Annotated[str, AfterValidator(_api_root)]
KeyVariable = Annotated[str, AfterValidator(_variable_name)]


class Connection(Table):
    """How requests are sent to a server."""

    api_key_env: KeyVariable | None = None
    concurrency: PositiveInt = 4
    timeout_seconds: PositiveFloat = 120
    retries: NonNegativeInt = 3
