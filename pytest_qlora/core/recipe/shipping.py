"""The recipe's tables for shipping the adapter: `[merge]` and `[serving]`."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from pytest_qlora.core.recipe.sources import OWN_FIELDS, Connection, Table, Url

MergeInto = Literal["dequantized", "original", "quantized"]
Server = Literal["peft", "transformers", "vllm", "llama.cpp"]

_VLLM_KEYS = ("max_lora_rank", "enable_embedding_modules")


class MergeTable(Table):
    """How the adapter is merged into its base."""

    into: MergeInto = "dequantized"
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    path: str | None = None
    """A folder with an already merged model. It is judged, and no new merge is made."""
    rows: PositiveInt = 16
    """How many cohort rows the logits are compared on."""

    @model_validator(mode="after")
    def _is_made_or_given(self) -> Self:
        if self.path and (idle := sorted(self.model_fields_set & {"into", "dtype"})):
            raise ValueError(f"{' and '.join(idle)} can have no effect on the finished folder that path names")
        return self


class ServingTable(Connection):
    """Where the adapter is served."""

    server: Server = "peft"
    merged: bool = False
    """The server loads the merged model, so the server's rules for adapters do not apply."""
    max_lora_rank: PositiveInt = 16
    enable_embedding_modules: bool = False
    """This and `max_lora_rank` are vLLM's own settings, with its defaults."""

    url: Url | None = None
    model: str | None = None
    request: dict[str, Any] = Field(default_factory=dict)
    """Extra fields for the body of each request."""
    rows: PositiveInt = 200
    """The most rows to send from each cohort."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        given = self.model_fields_set
        problems = ["model is missing: the name under which the server offers the tune"] * bool(
            self.url and not self.model
        )
        if self.server != "vllm":
            problems += [f'{key} needs server = "vllm"' for key in _VLLM_KEYS if key in given]
        problems += [f"request.{key} is set by the contract" for key in OWN_FIELDS if key in self.request]
        if problems:
            raise ValueError("; ".join(problems))
        return self
