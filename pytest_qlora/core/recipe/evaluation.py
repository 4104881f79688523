"""The recipe's tables for evaluating the adapter: `[cohorts.NAME]`, `[scoring]`, `[judge]` and `[review]`."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from pytest_qlora.core.recipe.sources import OWN_FIELDS, Connection, RowSource, Url

Word = Annotated[str, Field(min_length=1)]

_MAX_REPLY_TOKENS, _ANSWER_TOKENS = 4096, 64
_LM_EVAL_KEYS = {"include_path", "metric", "limit", "num_fewshot", "apply_chat_template", "gen_kwargs"}
_SHARED_KEYS = {"lm_eval", "data", "score_range", "batch_size", "starter", "habits", "chat_template_kwargs"}
"""The ordinary cohort keys that an lm-evaluation-harness cohort accepts too."""


class CohortTable(RowSource):
    data: str = ""
    """The file of rows. With `lm_eval` it is optional, and replaces the task's own data set."""
    validation: str | None = None
    scorer: str = "exact"
    score_range: list[float] = Field([0.0, 1.0], min_length=2, max_length=2)
    max_new_tokens: PositiveInt | None = None
    """The most tokens that a reply may have, reasoning included. The default is 4,096."""
    answer_tokens: PositiveInt | None = None
    """The tokens allowed for the answer after any reasoning. Default: `max_new_tokens`, or what the references need."""
    batch_size: PositiveInt | None = None
    slice_by: Word | None = None
    group_by: Word | None = None
    """The column that marks rows which are not independent. The default is `group`, if the rows have that column."""
    starter: bool = False
    """Score the cohort in rounds until its limit is decided, and only if the base passes 30% of its rows."""
    habits: bool = True
    """False makes the cohort part of the task: habits skip its rows, and `single_purpose` still requires it."""
    class_field: Word | None = None
    """For `json_match`, the field that has an answer's class. By default it is inferred from the references."""

    # These keys describe a public benchmark, and have the names that lm-evaluation-harness gives them.
    lm_eval: Word | None = None
    """The name of a task or group, or the path of a task's YAML file or folder."""
    include_path: Word | None = None
    """A folder of further tasks."""
    metric: Word | None = None
    """A metric such as "acc_norm" or "exact_match,flexible-extract". The default is the task's first."""
    limit: PositiveInt | None = None
    """The most documents to score from each task."""
    num_fewshot: NonNegativeInt | None = None
    apply_chat_template: bool = False
    gen_kwargs: dict[str, Any] | None = None

    # These keys are options of the scorers. A row's column of the same name overrides them.
    keywords: list[Any] | None = None
    pattern: str | None = None
    json_schema: dict[str, Any] | str | None = None
    language: str | None = None
    choices: list[str] | None = None
    refuse_when: dict[str, Any] | None = Field(None, min_length=1)
    """Column values that mark the rows to be refused. The other rows must then be answered."""

    @field_validator("score_range")
    @classmethod
    def _is_ascending(cls, bounds: list[float]) -> list[float]:
        if bounds[0] >= bounds[1]:
            raise ValueError("must be [lowest, highest]")
        return bounds

    @model_validator(mode="after")
    def _has_rows_or_a_benchmark(self) -> Self:
        given = self.model_fields_set
        if not self.lm_eval and "data" not in given:
            raise ValueError("data is missing; name a file of rows, or a benchmark with lm_eval")
        if idle := sorted(given - _LM_EVAL_KEYS - _SHARED_KEYS if self.lm_eval else given & _LM_EVAL_KEYS):
            raise ValueError(f"{' and '.join(idle)} can have no effect {'with' if self.lm_eval else 'without'} lm_eval")
        return self

    @property
    def ceiling(self) -> int:
        """The most tokens that a reply may have, reasoning included."""
        return self.max_new_tokens or max(_MAX_REPLY_TOKENS, self.answer_tokens or 0)

    @property
    def answer_room(self) -> int:
        """The fewest tokens allowed for an answer, unless the reasoning has used nearly all of `ceiling`."""
        return min(self.answer_tokens or self.max_new_tokens or _ANSWER_TOKENS, self.ceiling)


class ScoringTable(Connection):
    """A server that generates the base's and the candidate's answers to the cohorts, in place of this machine."""

    url: Url
    model: Word
    """The candidate's name on the server."""
    request: dict[str, Any] = Field(default_factory=dict)
    """Extra fields for each request to the candidate."""
    base_url: Url | None = None
    """The default is `url`."""
    base_model: Word
    base_request: dict[str, Any] | None = None
    """The default is `request`."""

    @model_validator(mode="after")
    def _names_two_models(self) -> Self:
        for table in ("request", "base_request"):
            if taken := next((key for key in OWN_FIELDS if key in (getattr(self, table) or {})), None):
                raise ValueError(f"{table}.{taken} is set by the contracts")
        if self.of_the_base == (self.url, self.model, self.request):
            raise ValueError("base and candidate are the same model; give the base another name, URL or request")
        return self

    @property
    def of_the_base(self) -> tuple[str, str, dict[str, Any]]:
        """The base's URL, model name and extra request fields."""
        request = self.request if self.base_request is None else self.base_request
        return self.base_url or self.url, self.base_model, request


class ComparisonTable(RowSource):
    """The prompts on which base and adapter are compared. They come from some cohorts, or from a separate file."""

    cohorts: list[str] | None = Field(None, min_length=1)
    data: str | None = None
    max_new_tokens: PositiveInt | None = None
    rows: PositiveInt = 100

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.cohorts and self.data:
            raise ValueError("takes cohorts or data, not both")
        if not self.data and (idle := sorted(self.model_fields_set & set(RowSource.model_fields))):
            raise ValueError(f"{' and '.join(idle)} can have no effect without data")
        return self


class JudgeTable(ComparisonTable, Connection):
    """The judge: a model that compares the base's answers with the adapter's."""

    model: Word
    """The judge's name on the server at `url`. Without `url`, a folder or Hub id to run on this machine."""
    revision: str | None = None
    url: Url | None = None
    criteria: Word = "Prefer the answer that is more correct, more helpful and closer to what was asked."
    max_tokens: PositiveInt = 256

    @model_validator(mode="after")
    def _is_served_or_local(self) -> Self:
        keys = {"revision"} if self.url else set(Connection.model_fields)
        if idle := sorted(self.model_fields_set & keys):
            raise ValueError(f"{' and '.join(idle)} can have no effect {'with' if self.url else 'without'} url")
        return self


class ReviewTable(ComparisonTable):
    """A review in which a person compares a sample of the base's answers with the adapter's."""

    rows: PositiveInt = 50
    criteria: list[str] = ["correct", "helpful"]
    folder: Word = "review"

    @field_validator("criteria")
    @classmethod
    def _are_column_names(cls, names: list[str]) -> list[str]:
        if odd := [name for name in names if not re.fullmatch(r"\w([\w -]*\w)?", name) or name.lower() == "answer"]:
            raise ValueError(f'"{odd[0]}" cannot head a column; use a word or two, other than "answer"')
        if len({name.casefold() for name in names}) < len(names):
            raise ValueError("a criterion is listed twice")
        return names
