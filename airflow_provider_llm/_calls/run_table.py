"""A table job as a function."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
from rich.console import Console

from airflow_provider_llm._calls.access import call_access
from airflow_provider_llm._calls.runtime import CallRuntime
from airflow_provider_llm._core.contract.arguments import CallArguments
from airflow_provider_llm._core.contract.declarations import declared, documented, signature_with, with_defaults
from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.contract.spec import TableSpec, is_a
from airflow_provider_llm._core.groups import program
from airflow_provider_llm._core.sources import match_column
from airflow_provider_llm._core.sources.chunks import CHUNK
from airflow_provider_llm._core.storage.scratch import Scratch
from airflow_provider_llm._core.storage.tables import ArrowFile
from airflow_provider_llm._core.storage.values import leaves, text_values

P = ParamSpec("P")
T = TypeVar("T")


def takes(declarations: Callable[P, object]) -> Callable[[Callable[..., T]], Callable[P, T]]:
    """Gives a function the declared arguments, for editors and at run time."""
    arguments = declared(declarations)

    def decorate(function: Callable[..., T]) -> Callable[P, T]:
        @wraps(function)
        def checking_names(*args: P.args, **kwargs: P.kwargs) -> T:
            for name in kwargs.keys() - arguments.keys():
                hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, arguments, 1))
                raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}.{hint}")
            return function(*args, **kwargs)

        checking_names.__signature__ = signature_with(function, arguments, keep_kwargs=False)  # type: ignore[attr-defined]
        checking_names.__doc__ = documented(function.__doc__, arguments, in_airflow=False)
        return checking_names

    return decorate


@takes(CallArguments)
def run_table(source: Any, **arguments: Any) -> TableResult:
    """Ask a model about every row of a table, and return the table with the answers.

    This is the job of `LLMTableOperator`, with no scheduler or database. `destination` is optional. Ctrl-C keeps
    the answers so far, and the same call goes on from there. Raises `LLMError` where the task would fail; if a
    table was made, the error's `result` holds it.
    """
    job = TableSpec.of(with_defaults(CallArguments, {"source": source, **arguments}))
    runtime = CallRuntime(job, call_access(job.settings.target.conn_id), Console(stderr=True))
    results = [TableResult()]
    receipt, error = program.execute(
        job, runtime, lambda table: results[-1]._add(table), lambda: results.append(TableResult())
    )
    result = results[-1]
    result.receipt = receipt
    result._index_like(source, job)
    if error:
        error.result = result
        raise error
    return result


class TableResult:
    """The source's rows with their answers. They wait in a temporary folder for as long as this object lives.

    `receipt` is the dict that a task would return. Any library that takes Arrow streams can read this object.
    """

    def __init__(self) -> None:
        self.receipt: dict[str, Any] = {}
        scratch = Scratch()
        self._folder = scratch.path
        self._chunks = ArrowFile.create(self._folder, compression="lz4")
        self._schema: pa.Schema | None = None
        self._index: Any = None
        self._keys: Any = None
        self._is_split = False
        weakref.finalize(self, scratch.remove)

    def to_arrow(self) -> pa.Table:
        """The whole table, in memory."""
        return self._reader().read_all()

    def to_pandas(self) -> Any:
        """A pandas frame. If the source was one, each row or chunk has its own row's index, and groups a new one."""
        import pandas

        table = self.to_arrow()
        unheld = [name for name in table.column_names if not _pandas_holds(table[name])]
        frame = table.drop_columns(unheld).to_pandas()
        for name in unheld:
            frame.insert(table.column_names.index(name), name, pandas.arrays.ArrowExtensionArray(table[name]))
        if self._index is not None:
            # Unnamed, since a named index is among the columns too.
            frame.index = self._index.take(self._source_rows(frame)).set_names([None] * self._index.nlevels)
        return frame

    def to_polars(self) -> Any:
        """A polars frame. A column that polars has no type for is text."""
        import polars

        def series(column: pa.ChunkedArray) -> Any:
            # polars panics at such a decimal, in place of raising.
            if not any(pa.types.is_decimal256(leaf.type) for leaf in leaves(column)):
                with suppress(polars.exceptions.PolarsError, polars.exceptions.PanicException):
                    return polars.from_arrow(column)
            return polars.Series(text_values(column), dtype=polars.String)

        table = self.to_arrow()
        return polars.DataFrame({name: series(table[name]) for name in table.column_names})

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._reader().__arrow_c_stream__(requested_schema)

    def __repr__(self) -> str:
        figures = {name: self.receipt.get(name) for name in ("rows", "sent", "reused", "cost_usd")}
        shown = self.receipt.get("estimate") or figures | {k: n for k, n in self.receipt.get("counts", {}).items() if n}
        return f"TableResult({', '.join(f'{name}={value}' for name, value in shown.items())})"

    def _index_like(self, source: Any, job: TableSpec) -> None:
        if job.table.group or not (is_a(source, "pandas", "DataFrame") or is_a(source, "pandas", "Series")):
            return
        self._index, self._is_split = source.index, bool(job.table.source_options.split)
        if self.receipt.get("unchanged") and source.ndim == 2:  # those rows are not in the table
            named = {str(name): source.index.get_level_values(name) for name in source.index.names if name is not None}
            named |= {str(name): values for name, values in source.items()}
            found = (match_column(key, list(named)) for key in job.destination._keys)
            self._keys = {name: named[name].array.copy() for name in found if name}

    def _source_rows(self, frame: Any) -> Any:
        """For each row of the table, its place in the source."""
        import pandas

        if self._keys:
            given = pandas.MultiIndex.from_arrays(list(self._keys.values()))
            return given.get_indexer(pandas.MultiIndex.from_frame(frame[list(self._keys)]))
        return (frame[CHUNK] == 1).cumsum() - 1 if self._is_split else range(len(frame))

    def _add(self, table: pa.Table) -> None:
        self._schema = table.schema
        self._chunks.append(table)

    def _reader(self) -> pa.RecordBatchReader:
        if self._schema is None:
            raise LLMError("An estimate has no table. Its figures are in receipt.")
        return pa.RecordBatchReader.from_batches(self._schema, self._chunks.batches())


def _pandas_holds(column: pa.ChunkedArray) -> bool:
    """Whether pandas' usual types keep the column's values."""
    parts = list(leaves(column))
    # Integers beside a null become floats.
    has_nulls = any(leaf.null_count for leaf in parts)
    as_floats = [leaf for leaf in parts if has_nulls and pa.types.is_integer(leaf.type)]
    if any(abs(end or 0) > 2**53 for leaf in as_floats for end in pc.min_max(leaf).as_py().values()):
        return False
    try:
        if column.type.num_fields or any(pa.types.is_temporal(leaf.type) for leaf in parts):
            column.to_pandas()
    except (OverflowError, ValueError, LookupError, pa.ArrowException):
        return False
    return True
