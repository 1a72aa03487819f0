"""The arguments of a table job, each with its default and its meaning. `settings` holds their checks."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any, Literal

from airflow_provider_llm._core.contract.declarations import Declared, Setting, Templated
from airflow_provider_llm._core.contract.sql import SQLTable

Path = str | os.PathLike[str]
Prompt = str | Callable[[Any], Any]
Mode = Literal["auto", "batch", "live", "flex"]
OutputFormat = Literal["parquet", "jsonl", "csv", "csv_exact", "xlsx"]


class JobArguments(Declared):
    source: Annotated[
        Templated[Any],
        "The table: a path or URI of CSV, JSONL, Parquet or Excel files or of a Delta table, a pandas or polars "
        "frame, an Arrow table or stream, a list or iterator of dicts or strings, a Query, an SQLTable, or the "
        "receipt of another table job.",
    ] = None
    # Not templated, since they are rendered for each row and not once for the task.
    prompt: Annotated[
        Prompt | None,
        'What to ask about each row: a Jinja template such as "Summarise: {{ row.text }}", or a function of the row.',
    ] = None
    system: Annotated[Prompt | None, "The system text, as a template or a function of the row."] = None
    output_type: Annotated[
        Any,
        "The type of an answer: str, a Literal of labels, a Pydantic model, or any other type that Pydantic can "
        'validate. Validators find the row in info.context["row"].',
    ] = str
    model: Annotated[
        Templated[str],
        'The service and its model, as "service:model". "local:" is a tiny model that runs in this process.',
    ] = "local:"
    conn_id: Annotated[
        Templated[str | None],
        "The Airflow connection to the service. Without one, credentials come from the environment.",
    ] = None
    options: Annotated[
        Templated[Mapping[str, Any] | None],
        "The service's own settings. They are stored in the work folder, so keep secrets in the connection.",
    ] = None
    task: Annotated[
        str | None,
        'What the model does: "chat", which is the default, "embedding", "completion" or a Hugging Face task.',
    ] = None
    max_tokens: Annotated[Setting[int], "The most tokens in one answer, reasoning included."] = 1024
    request_params: Annotated[
        Mapping[str, Any] | None,
        "Other generation settings, such as temperature. Unknown keys reach the service unchanged.",
    ] = None
    source_options: Annotated[
        Mapping[str, Any] | None,
        "How to read the source: format, encoding, delimiter, header_line, footer_rows, sheet, split and more.",
    ] = None
    inputs: Annotated[
        str | Mapping[str, str] | None,
        "For a model that takes named inputs and no prompt: the column for each input, or one column's name.",
    ] = None
    file_columns: Annotated[Sequence[str], "The columns that hold files to attach, as paths or bytes."] = ()
    subject_column: Annotated[
        str | None,
        "The column that says whose row this is, such as a customer's id, so that `forget` can erase their data.",
    ] = None
    limit: Annotated[Setting[int | None], "Use only this many rows, from the start of the source."] = None
    incremental: Annotated[
        Setting[bool | str],
        "Work only on the rows that differ from what the destination, an SQLTable, holds. True compares their "
        'values. The name of a column that changes whenever its row does, such as "updated_at", compares only that '
        "column.",
    ] = False
    output_column: Annotated[str, "The name of the answer's column, and the prefix of the other added columns."] = (
        "answer"
    )
    work_dir: Annotated[
        Templated[Path | None],
        "The folder for records and stored answers. The default is the [llm] work_dir option, or llm in AIRFLOW_HOME.",
    ] = None
    mode: Annotated[
        Setting[Mode],
        'How requests are sent: "batch" in batch jobs, "live" as on-demand calls, "flex" as on-demand calls at the '
        'discounted tier, or "auto" in batch jobs if the service has them and there are enough rows for one.',
    ] = "auto"
    rows_per_request: Annotated[
        Setting[int],
        "Ask about up to this many rows in one request, so that the system text and the schema are paid for once. "
        "Rows in a request can sway each other, so evaluate it first.",
    ] = 1
    max_failed_fraction: Annotated[
        Setting[float],
        "If a larger share of the rows fails, the job fails after writing its output. Skipped rows do not count.",
    ] = 0.01
    max_rounds: Annotated[Setting[int], "The most times that a failed row is sent, counting the first."] = 3
    fallback: Annotated[
        Templated[Sequence[Mapping[str, Any]] | None],
        "Where the rows go that still have no good answer. Each entry overrides arguments, such as "
        '[{"model": "anthropic:claude-sonnet-5"}], and takes the rows that the one before it failed.',
    ] = None
    max_active_jobs: Annotated[Setting[int | None], "The most batch jobs that run at one time."] = None
    concurrency: Annotated[
        Setting[int | None], "The most on-demand calls at one time. The default depends on the service."
    ] = None
    requests_per_minute: Annotated[
        Setting[float | None], "The most on-demand calls that each worker starts in a minute."
    ] = None
    tokens_per_minute: Annotated[
        Setting[float | None], "The most tokens that each worker's on-demand calls may use in a minute."
    ] = None
    deadline: Annotated[
        Setting[timedelta | float | None],
        "How long the job may take, as a timedelta or in seconds. The default is seven days.",
    ] = None
    batch_until: Annotated[
        Setting[datetime | timedelta | None],
        "When batch jobs give way to on-demand calls: a time with a zone, or a timedelta from the run's first try. "
        "Running jobs are then cancelled, and their finished answers are kept.",
    ] = None
    poll_interval: Annotated[Setting[float], "How many seconds to wait between checks of a batch job's status."] = 60.0
    cancel_on_kill: Annotated[
        Setting[bool], "Cancel the batch jobs when the deadline passes or the task is marked failed."
    ] = True
    reuse: Annotated[
        Setting[bool | Literal["any"]],
        'Use the answers that other runs stored. With "any", also those of earlier models, parameters and schemas.',
    ] = True
    reuse_scope: Annotated[
        Templated[str | None],
        "Jobs that give the same name, and the same work_dir, share their answers. By default each task has its own.",
    ] = None
    reuse_for: Annotated[
        Setting[timedelta | float | None], "Reuse only answers that are at most this old, as a timedelta or in seconds."
    ] = None
    retry_failed: Annotated[
        Setting[bool], "Send a row again if its stored outcome is a failure: refused, cut off, invalid or rejected."
    ] = False
    max_cost_usd: Annotated[
        Setting[float | None],
        "The most dollars that this task may spend in one DAG run, over all of its retries and clears.",
    ] = None
    budget: Annotated[
        Templated[Mapping[str, Any] | None],
        'A cap that all runs with this name and work_dir share, as {"name": "support", "usd": 500, "per": "month"}. '
        '`per` is "day" or "month" in UTC, or absent for one cap in all.',
    ] = None
    max_requests: Annotated[
        Setting[int | None],
        "Refuse a run that would send more distinct requests than this. Reused answers and retry rounds do not count.",
    ] = None
    prices: Annotated[
        Mapping[str, float] | None,
        "Your own prices in dollars per million tokens: input and output, and optionally batch_input, batch_output, "
        "cache_read and cache_write.",
    ] = None
    canary_rows: Annotated[
        Setting[int], "Send this many rows on demand first, and stop if more than max_failed_fraction of them fail."
    ] = 0
    min_agreement: Annotated[
        Setting[float | None],
        "Let a small classifier answer the easy rows. With 95% confidence, at least this share of the new rows "
        "holds the answer that the model would have given. The output_type may hold only labels, enums and "
        "booleans.",
    ] = None
    embedding_column: Annotated[
        str | None,
        "With min_agreement, a column of embeddings for the classifier, in place of those that it would compute.",
    ] = None


class OutputArguments(Declared):
    destination: Annotated[
        Templated[Path | SQLTable | None],
        "The folder that the table is written to, a .csv or .xlsx file, or an SQLTable.",
    ] = None
    output_format: Annotated[
        Setting[OutputFormat],
        'The format of the destination\'s files: "parquet", "jsonl", "xlsx", "csv" or "csv_exact". "csv" puts an '
        'apostrophe before text that a spreadsheet would run as a formula, and "csv_exact" changes no text.',
    ] = "parquet"


class WholeJobArguments(OutputArguments, JobArguments):
    group: Annotated[
        Mapping[str, Any] | None,
        'One answer for each group, as {"by": "product", "prompt": "What do the reviews of {{ group.product }} say?"}. '
        "The job's own prompt then renders a row. `order_by` orders a group's rows, and `max_chars` bounds a request.",
    ] = None
    estimate_only: Annotated[
        Setting[bool], "Say what would be sent and what it could cost, and send and store nothing."
    ] = False


class CallArguments(WholeJobArguments):
    """Outside Airflow there is no task to name the work, and someone is waiting for it."""

    if TYPE_CHECKING:
        source: Any = field(kw_only=False, default=None)

    work_dir: Annotated[
        Path | None, "The folder for records and stored answers. The default is ~/.airflow-llm/work."
    ] = None
    poll_interval: Annotated[Setting[float], "How many seconds to wait between checks of a batch job's status."] = 10.0
    reuse_scope: Annotated[
        str | None, "Jobs that give the same name, and the same work folder, share their answers."
    ] = "command-line"
    max_cost_usd: Annotated[
        Setting[float | None],
        "The most dollars that this call may spend. What earlier attempts at it spent counts too, until one finishes.",
    ] = None


class EvaluationArguments(WholeJobArguments):
    expected: Annotated[
        Templated[str | Mapping[str, str] | None],
        "The column with the right answer, or for a Pydantic model a mapping from its fields to columns.",
    ] = None
    variants: Annotated[
        Templated[Mapping[str, Mapping[str, Any]] | None],
        'For each variant\'s name, the arguments that it overrides, such as {"small": {"model": "openai:gpt-5-mini"}}.',
    ] = None
    sample: Annotated[Setting[int], "How many rows are drawn at random for every variant to answer."] = 500
    seed: Annotated[Setting[int], "The seed of the random sample. Change it to draw other rows."] = 0
    min_accuracy: Annotated[
        Setting[float | None],
        "Fail, after writing the report, unless some variant is shown to be more accurate than this share.",
    ] = None
    destination: Annotated[
        Templated[Path | None],
        "The folder for the report and the summary. Without `expected`, it also gets a sheet of rows for you to label.",
    ] = None
    output_format: Annotated[
        Setting[Literal["xlsx", "csv", "csv_exact"]], 'The format of the sheet to label: "xlsx", "csv" or "csv_exact".'
    ] = "xlsx"


class EvaluationCallArguments(EvaluationArguments, CallArguments):
    """With the defaults of a call."""

    if TYPE_CHECKING:
        source: Any = field(kw_only=False, default=None)
