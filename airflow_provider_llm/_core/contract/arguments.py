"""The arguments of a table job, each with its default and its meaning. `settings` holds their checks."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from airflow_provider_llm._core.contract.declarations import Declared, Setting, Templated
from airflow_provider_llm._core.contract.sql import SQLTable

Path = str | os.PathLike[str]
Prompt = str | Callable[[Any], Any]


class JobArguments(Declared):
    source: Templated[Any] = None
    """The table: a path or URI of CSV, JSONL, Parquet or Excel files or of a Delta table, a pandas or polars frame,
    an Arrow table or stream, a list or iterator of dicts or strings, a Query, an SQLTable, or the receipt of another
    table job."""
    # Not templated, since they are rendered for each row and not once for the task.
    prompt: Prompt | None = None
    """What to ask about each row: a Jinja template such as "Summarise: {{ row.text }}", or a function of the row."""
    system: Prompt | None = None
    """The system text, as a template or a function of the row."""
    output_type: Any = str
    """The type of an answer: str, a Literal of labels, or a Pydantic model."""
    model: Templated[str] = "local:"
    """The service and its model, as "service:model". "local:" is a tiny model that runs in this process."""
    conn_id: Templated[str | None] = None
    """The Airflow connection to the service. Without one, credentials come from the environment."""
    options: Templated[Mapping[str, Any] | None] = None
    """The service's own settings. They are stored in the work folder, so keep secrets in the connection."""
    task: str | None = None
    """What the model does: "chat", which is the default, "embedding", "completion" or a Hugging Face task."""
    max_tokens: Setting[int] = 1024
    """The most tokens in one answer, reasoning included."""
    request_params: Mapping[str, Any] | None = None
    """Other generation settings, such as temperature. Unknown keys reach the service unchanged."""
    source_options: Mapping[str, Any] | None = None
    """How to read the source: format, encoding, delimiter, header_line, footer_rows, sheet, split and more."""
    inputs: str | Mapping[str, str] | None = None
    """For a model that takes named inputs and no prompt: the column for each input, or one column's name."""
    file_columns: Sequence[str] = ()
    """The columns that hold files to attach, as paths or bytes."""
    subject_column: str | None = None
    """The column that says whose row this is, such as a customer's id, so that `forget` can erase their data."""
    limit: Setting[int | None] = None
    """Use only this many rows, from the start of the source."""
    incremental: Setting[bool | str] = False
    """Work only on the rows that differ from what the destination, an SQLTable, holds. True compares their values.
    The name of a column that changes whenever its row does, such as "updated_at", compares only that column."""
    output_column: str = "answer"
    """The name of the answer's column, and the prefix of the other added columns."""
    work_dir: Templated[Path | None] = None
    """The folder for records and stored answers. The default is the [llm] work_dir option, or llm in AIRFLOW_HOME."""
    mode: Setting[str] = "auto"
    """How requests are sent: "batch" in batch jobs, "live" as on-demand calls, or "auto" in batch jobs if the service
    has them and there are enough rows for one."""
    max_failed_fraction: Setting[float] = 0.01
    """If a larger share of the rows fails, the job fails after writing its output. Skipped rows do not count."""
    max_rounds: Setting[int] = 3
    """The most times that a failed row is sent, counting the first."""
    max_active_jobs: Setting[int | None] = None
    """The most batch jobs that run at one time."""
    concurrency: Setting[int | None] = None
    """The most on-demand calls at one time. The default depends on the service."""
    requests_per_minute: Setting[float | None] = None
    """The most on-demand calls that each worker starts in a minute."""
    tokens_per_minute: Setting[float | None] = None
    """The most tokens that each worker's on-demand calls may use in a minute."""
    deadline: Setting[timedelta | float | None] = None
    """How long the job may take, as a timedelta or in seconds. The default is seven days."""
    poll_interval: Setting[float] = 60.0
    """How many seconds to wait between checks of a batch job's status."""
    cancel_on_kill: Setting[bool] = True
    """Cancel the batch jobs when the deadline passes or the task is marked failed."""
    reuse: Setting[bool | Literal["any"]] = True
    """Use the answers that other runs stored. With "any", also those of earlier models, parameters and schemas."""
    reuse_scope: Templated[str | None] = None
    """Jobs that give the same name, and the same work_dir, share their answers. By default each task has its own."""
    reuse_for: Setting[timedelta | float | None] = None
    """Reuse only answers that are at most this old, as a timedelta or in seconds."""
    retry_failed: Setting[bool] = False
    """Send a row again if its stored outcome is a failure: refused, cut off, invalid or rejected."""
    max_cost_usd: Setting[float | None] = None
    """The most dollars that this task may spend in one DAG run, over all of its retries and clears."""
    max_requests: Setting[int | None] = None
    """Refuse a run that would send more distinct requests than this. Reused answers and retry rounds do not count."""
    prices: Mapping[str, float] | None = None
    """Your own prices in dollars per million tokens: input and output, and optionally batch_input, batch_output,
    cache_read and cache_write."""
    canary_rows: Setting[int] = 0
    """Send this many rows on demand first, and stop if more than max_failed_fraction of them fail."""
    min_agreement: Setting[float | None] = None
    """Let a small classifier answer the easy rows. With 95% confidence, at least this share of the new rows holds
    the answer that the model would have given. The output_type may hold only labels, enums and booleans."""
    embedding_column: str | None = None
    """With min_agreement, a column of embeddings for the classifier, in place of those that it would compute."""


class OutputArguments(Declared):
    destination: Templated[Path | SQLTable | None] = None
    """The folder that the table is written to, a .csv or .xlsx file, or an SQLTable."""
    output_format: Setting[str] = "parquet"
    """The format of the destination's files: "parquet", "jsonl", "xlsx", "csv" or "csv_exact". "csv" puts an
    apostrophe before text that a spreadsheet would run as a formula, and "csv_exact" changes no text."""


class WholeJobArguments(OutputArguments, JobArguments):
    estimate_only: Setting[bool] = False
    """Say what would be sent and what it could cost, and send and store nothing."""


class CallArguments(WholeJobArguments):
    """Outside Airflow there is no task to name the work, and someone is waiting for it."""

    if TYPE_CHECKING:
        source: Any = field(kw_only=False, default=None)

    work_dir: Path | None = None
    """The folder for records and stored answers. The default is ~/.airflow-llm/work."""
    poll_interval: Setting[float] = 10.0
    """How many seconds to wait between checks of a batch job's status."""
    reuse_scope: str | None = "command-line"
    """Jobs that give the same name, and the same work folder, share their answers."""
    max_cost_usd: Setting[float | None] = None
    """The most dollars that this call may spend. What earlier attempts at it spent counts too, until one finishes."""


class EvaluationArguments(WholeJobArguments):
    expected: Templated[str | Mapping[str, str] | None] = None
    """The column with the right answer, or for a Pydantic model a mapping from its fields to columns."""
    variants: Templated[Mapping[str, Mapping[str, Any]] | None] = None
    """For each variant's name, the arguments that it overrides, such as {"small": {"model": "openai:gpt-5-mini"}}."""
    sample: Setting[int] = 500
    """How many rows are drawn at random for every variant to answer."""
    seed: Setting[int] = 0
    """The seed of the random sample. Change it to draw other rows."""
    min_accuracy: Setting[float | None] = None
    """Fail, after writing the report, unless some variant is shown to be more accurate than this share."""
    destination: Templated[Path | None] = None
    """The folder for the report and the summary. Without `expected`, it also gets a sheet of rows for you to label."""
    output_format: Setting[str] = "xlsx"
    """The format of the sheet to label: "xlsx", "csv" or "csv_exact"."""


class EvaluationCallArguments(EvaluationArguments, CallArguments):
    """With the defaults of a call."""

    if TYPE_CHECKING:
        source: Any = field(kw_only=False, default=None)
