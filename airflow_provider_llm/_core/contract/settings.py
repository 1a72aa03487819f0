"""A task's arguments, checked. They are stored in the ledger, so none may hold a secret."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Annotated, Any, Literal, Self, TypeVar
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainValidator,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from airflow_provider_llm._core.contract.arguments import JobArguments, Mode
from airflow_provider_llm._core.contract.declarations import OR_DEFAULT
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.requests import find_setting

# The names under which vendors take a cap on the length of an answer.
MAX_TOKENS_NAMES = (
    "max_tokens",
    "max_completion_tokens",
    "max_new_tokens",
    "max_output_tokens",
    "max_gen_len",
    "maxTokens",
    "maxOutputTokens",
    "maxTokenCount",
)
ROWS_PER_PART = 10_000  # of on-demand work
_CHOICE_COUNT_NAMES = ("n", "candidate_count", "candidateCount")

_NAMED_ZONE = re.compile(r"(.+\d) ?\[?(UTC|GMT|[A-Za-z]+/[\w/-]+)\]?")
_MOST_SECONDS = 10_000_000  # a larger number is a date or a Unix time


def _no_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number, and not a boolean")
    return value


Model = TypeVar("Model", bound=BaseModel)
Count = Annotated[int, Field(ge=1)]
Dollars = Annotated[float, Field(ge=0), BeforeValidator(_no_flag)]
_DEFAULT: Any = JobArguments

Format = Literal["csv", "jsonl", "parquet", "xlsx", "files", "documents"]


def _seconds_as_number(value: object) -> object:
    is_number = isinstance(value, str) and value.removeprefix("-").replace(".", "", 1).isdecimal()
    return float(str(value)) if is_number else value


def _still_ahead(left: timedelta) -> timedelta:
    if left <= timedelta(0):
        raise ValueError(f"it has passed already, since it is {left.total_seconds():g} seconds. Nothing was sent")
    return left


def _time_or_duration(value: object) -> datetime | timedelta:
    # "0600" and "06:00" are times of day, though they could be read as durations.
    if not (isinstance(value, str) and re.match(r"0\d", value)):
        value = _seconds_as_number(value)
    with suppress(ValueError, OverflowError, OSError, ZoneInfoNotFoundError):
        if isinstance(value, str):
            value = TypeAdapter(timedelta).validate_python(value) if value.startswith("P") else _time(value)
        elif isinstance(value, int | float) and not isinstance(value, bool) and value <= _MOST_SECONDS:
            value = timedelta(seconds=value)
    if isinstance(value, timedelta) and value >= timedelta(0):
        return value
    if isinstance(value, datetime) and (offset := value.utcoffset()) is not None:
        # As it is read back from the ledger. A named zone's time that occurs twice would not equal that.
        return datetime.combine(value.date(), value.time(), timezone(offset))
    raise ValueError(
        'must be a time with a zone, as in "2027-01-31T06:00+01:00" or "2027-01-31 06:00 Europe/Paris", or how long '
        "after the run's first try, as a timedelta or in seconds, and not negative"
    )


def _time(text: str) -> datetime:
    if not (named := _NAMED_ZONE.fullmatch(text)) or (local := datetime.fromisoformat(named[1])).tzinfo:
        return datetime.fromisoformat(text.upper())
    return local.replace(tzinfo=ZoneInfo(named[2]))


def _in_lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _reuse(value: object) -> bool | str:
    if isinstance(value, str) and value.lower() == "any":
        return "any"
    try:
        return value if isinstance(value, bool) else TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError('must be a boolean or "any"') from None


Duration = Annotated[timedelta, Field(gt=timedelta(0)), BeforeValidator(_seconds_as_number)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def checked(model: type[Model], values: object, name: str = "") -> Model:
    """Validate arguments. The error names each bad one but not its value, which may be a secret."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            place = ".".join(str(step) for step in (name, *problem["loc"]) if step != "")
            reason = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                known = f" (known: {', '.join(model.model_fields)})" if len(problem["loc"]) == 1 else ""
                reason = f"unknown setting{known}"
            problems.append(f"{place}: {reason}" if place else reason)
        raise InputError("; ".join(problems)) from None


class Target(Strict):
    """Where requests go."""

    service: str
    model: str = ""
    conn_id: str | None = None
    options: dict[str, JsonValue] = {}

    @classmethod
    def parse(cls, model: object, conn_id: str | None, options: object) -> Self:
        service, colon, name = str(model).strip().partition(":")
        if not colon:
            raise InputError(f"model must read service:model, as in bedrock:amazon.nova-lite-v1:0: {model!r}")
        values = {"service": service.lower(), "model": name, "conn_id": conn_id, "options": options or {}}
        return checked(cls, values)


class Generation(Strict):
    """What is asked of the model, apart from the prompt."""

    task: str = "chat"
    max_tokens: Count = _DEFAULT.max_tokens
    request_params: dict[str, JsonValue] = {}
    output_schema: dict[str, Any] | None = None
    prepared: bool = False  # the requests come from a file in the service's own format
    flex: bool = False  # on-demand calls ask for the discounted tier. No part of a key

    @property
    def takes_earlier_answers(self) -> bool:
        """Whether another model's answer can stand in. A prepared file may ask for embeddings, whatever the task."""
        return self.task == "chat" and not self.prepared

    @field_validator("request_params")
    @classmethod
    def _keep_cost_bounded(cls, params: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if find_setting(params, MAX_TOKENS_NAMES) is not None:
            raise ValueError("set the length of answers with the max_tokens argument instead")
        if (find_setting(params, _CHOICE_COUNT_NAMES) or 1) > 1:
            raise ValueError("a row holds one answer; for more, repeat the row and set a temperature")
        if params.get("stream"):
            raise ValueError("answers cannot be streamed into a table")
        return params


class Prices(Strict):
    """US dollars per million tokens."""

    input: Dollars
    output: Dollars = 0.0
    batch_input: Dollars | None = None
    batch_output: Dollars | None = None
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None

    @model_validator(mode="after")
    def _price_the_cache_beside_input(self) -> Self:
        if not self.input and (self.cache_read, self.cache_write) != (None, None):
            raise ValueError("cache_read and cache_write need an input price above 0")
        return self


Period = Literal["day", "month"]


class Budget(Strict):
    """A cap that all runs with this name and work_dir share."""

    model_config = ConfigDict(coerce_numbers_to_str=True)  # a native template makes a number of "{{ ds_nodash }}"

    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
    usd: Dollars
    per: Annotated[Period | None, BeforeValidator(_in_lower_case), OR_DEFAULT] = None


class Policy(Strict):
    """Pacing and money."""

    mode: Mode = _DEFAULT.mode
    max_failed_fraction: Annotated[float, Field(ge=0, le=1)] = _DEFAULT.max_failed_fraction
    max_rounds: Annotated[int, Field(ge=1, le=100)] = _DEFAULT.max_rounds
    rows_per_request: Annotated[int, Field(ge=1, le=500)] = _DEFAULT.rows_per_request
    max_active_jobs: Count | None = None
    concurrency: Annotated[int, Field(ge=1, le=1024)] | None = None
    requests_per_minute: Annotated[float, Field(gt=0)] | None = None
    tokens_per_minute: Annotated[float, Field(gt=0)] | None = None
    rows_per_part: Annotated[int, Field(ge=1, le=100_000)] = ROWS_PER_PART
    deadline: Annotated[timedelta, BeforeValidator(_seconds_as_number), AfterValidator(_still_ahead)] = timedelta(7)
    deadline_is_timeout: bool = False  # it is the task's execution_timeout, which each try has anew
    batch_until: Annotated[datetime | timedelta, BeforeValidator(_time_or_duration)] | None = None
    poll_interval: Annotated[float, Field(gt=0)] = _DEFAULT.poll_interval
    cancel_on_kill: bool = _DEFAULT.cancel_on_kill
    reuse: Annotated[bool | Literal["any"], PlainValidator(_reuse)] = _DEFAULT.reuse
    reuse_scope: Annotated[str, Field(min_length=1)] | None = None
    reuse_for: Duration | None = None
    retry_failed: bool = _DEFAULT.retry_failed
    max_cost_usd: Dollars | None = None
    budget: Budget | None = None
    max_requests: Annotated[int, Field(ge=0)] | None = None
    prices: Prices | None = None
    canary_rows: Annotated[int, Field(ge=0, le=10_000)] = _DEFAULT.canary_rows
    min_agreement: Annotated[float, Field(ge=0.5, le=1)] | None = None
    embedding_column: Annotated[str, Field(min_length=1)] | None = None

    @property
    def cap_name(self) -> str | None:
        """What messages call the limit on dollars, if there is one."""
        if self.max_cost_usd is not None:
            return "max_cost_usd"
        return f"The budget {self.budget.name!r}" if self.budget else None

    @property
    def makes_jobs(self) -> bool:
        return self.mode in ("auto", "batch")

    @property
    def predicts(self) -> bool:
        return self.min_agreement not in (None, 1)


class Settings(Strict):
    target: Target
    generation: Generation = Field(default_factory=Generation)
    policy: Policy = Field(default_factory=Policy)
    # With a fallback, each step is a run of its own.
    follows: str | None = None  # the pass whose failed rows this one takes
    steps_left: int = 0
    is_upper_level: bool = False  # of groups, which is small and so need not wait for a job

    def but(self, **policy: Any) -> Self:
        return self.model_copy(update={"policy": self.policy.model_copy(update=policy)})


class Split(Strict):
    column: str = Field(default="text", min_length=1)
    max_chars: int = Field(ge=1, le=2**31)
    overlap: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _advances(self) -> Self:
        if self.overlap >= self.max_chars:
            raise ValueError("overlap must be less than max_chars")
        return self


class SourceOptions(Strict):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    encoding: str = "utf-8"
    delimiter: str | None = None
    header_line: int | None = Field(default=None, ge=1)
    format: Format | None = None
    quoted: bool = True
    quote: Literal['"', "'"] = '"'
    escape: Literal["\\"] | None = None
    footer_rows: int | None = Field(default=None, ge=0, le=1000)
    sheet: str | None = Field(default=None, min_length=1)
    split: Split | None = None

    @property
    def has_row_per_file(self) -> bool:
        return self.format in ("files", "documents")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError("must name a text encoding, such as utf-8, utf-16 or cp1252") from None
        return encoding

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, delimiter: str | None) -> str | None:
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise ValueError("must be one character, and not a quote or a line break")
        return delimiter

    @model_validator(mode="after")
    def _distinct_characters(self) -> Self:
        if self.delimiter and self.delimiter in (self.quote, self.escape):
            raise ValueError("delimiter must differ from quote and escape")
        return self
