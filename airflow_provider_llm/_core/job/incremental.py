"""Plans a job whose destination is an SQLTable, with what the table already holds in view."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa

from airflow_provider_llm._core.cache.lookup import Visibility
from airflow_provider_llm._core.contract.backend import Access
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.requests import digest
from airflow_provider_llm._core.contract.settings import Settings
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.job.inputs import (
    Opened,
    file_reader,
    locations_of,
    open_run,
    plan_job,
    prompter_of,
    prompters_of,
    queries_of,
    query_of,
    rows_of,
    settings_of,
)
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.output.sink import Sink
from airflow_provider_llm._core.output.sql import state as states
from airflow_provider_llm._core.output.sql.changes import writer_name
from airflow_provider_llm._core.output.sql.comparison import Comparison, Keys, Scan
from airflow_provider_llm._core.output.sql.digests import cells, digests, key_cells, versions
from airflow_provider_llm._core.output.sql.layout import Role, column_named, key_names, role_of
from airflow_provider_llm._core.output.sql.merge import statements
from airflow_provider_llm._core.output.sql.review import reviewed
from airflow_provider_llm._core.output.sql.session import Session
from airflow_provider_llm._core.output.sql.sink import TableSink
from airflow_provider_llm._core.output.sql.statements import Statements
from airflow_provider_llm._core.parsing.types import answer_type_for
from airflow_provider_llm._core.planning.plan import Plan, PlanFiles, Reading
from airflow_provider_llm._core.planning.prompt_digest import prompt_digest, validators_digest
from airflow_provider_llm._core.planning.requests import identity_of
from airflow_provider_llm._core.run.turns import find_answers
from airflow_provider_llm._core.sources import Batch, Source, joined, match_column, open_source
from airflow_provider_llm._core.sources.chunks import CHUNK
from airflow_provider_llm._core.sources.columns import folded, listed
from airflow_provider_llm._core.sources.files.discovery import list_source, versions_of
from airflow_provider_llm._core.sources.sql.lineage import Reads, reads_table
from airflow_provider_llm._core.sources.sql.query import MOST_VALUES, read_query, some_columns, some_rows
from airflow_provider_llm._core.storage.names import TaskRun
from airflow_provider_llm._core.storage.spool import Spool

log = logging.getLogger(__name__)

MAPPED_DELETES = "delete_missing cannot be used in a mapped task: each instance would delete the rows of the others."
_DATE_LITERAL = re.compile(r"'\d{4}-?\d\d-?\d\d[^']*'")


def plan_of(job: TableSpec, settings: Settings, runtime: Runtime, sink: Sink | None, scratch: Path) -> PlanFiles:
    """`sink` is the only place that the rows are written to, if there is one."""
    if isinstance(sink, TableSink) and job.input_file is None:
        return _plan_for_table(job, settings, runtime, sink, scratch)
    if job.table.incremental:
        raise InputError(
            "incremental needs one SQLTable as the destination, since only that remembers which rows were answered. "
            "With separate tasks, its name may not depend on the results task or on an XCom."
        )
    return plan_job(job, settings, runtime, scratch)


def begin_reading(
    source: Any, sink: TableSink, access: Access, task: TaskRun | None, logical_date: datetime | None
) -> Reading:
    """Who reads the source, when, and whether it leads back to the table."""
    table, queries = sink.connector.table, list(queries_of(source, access))
    found = {reads_table(*query, sink.connector.database, table.name) for query in queries}
    has_files = any(True for _ in locations_of(source, access))
    reads = "no" if found <= {Reads.NO} else "only" if found == {Reads.ONLY} and not has_files else "also"
    if table.delete_missing:
        _require_deletable(found, task)
    facts: dict[str, Any] = {"reads": reads, "carries": reads != "only", "delete_missing": table.delete_missing}
    if task:
        facts |= {"writer": writer_name(digest(task.label), is_task=True), "run": digest([task.run_id])[:6]}
    elif reads != "no":  # a call has no name, so only its query tells a repair from the job that it repairs
        facts["writer"] = writer_name(digest([_shape(sql) for _, sql, _ in queries]), is_task=False)
    if logical_date:
        facts["logical_date"] = round(logical_date.timestamp() * 1e6)
    return sink.begin_reading(**facts)


def read_late(
    sink: Sink | None, plan: Plan, source: Any, access: Access, task: TaskRun | None, date: datetime | None
) -> None:
    """For a table that was not in view when the plan was made."""
    if isinstance(sink, TableSink) and not (plan.reading and plan.reading.table == sink.spelling):
        sink.reading = begin_reading(source, sink, access, task, date)


def _plan_for_table(job: TableSpec, settings: Settings, runtime: Runtime, sink: TableSink, scratch: Path) -> PlanFiles:
    night = _Night(job, settings, runtime, sink, scratch)
    rows, comparison, reading = night.compare()
    if reading.delete_missing and comparison.table_rows and not comparison.source_rows:
        raise InputError(
            f"The source has no rows, and delete_missing would empty {sink.connector.table.name}. Nothing was deleted. "
            "If that is meant, delete the rows yourself."
        )
    files = plan_job(
        replace(job, source=Opened(rows, night.place, not comparison.unchanged)), settings, runtime, scratch
    )
    if reading.incremental:
        log.info(f"{counted(files.plan.rows, 'row')} to work on, and {comparison.unchanged:,} unchanged.")
    if files.plan.rows and not job.table.estimate_only:
        keys = pa.schema(map(rows.schema.field, key_names(reading.keys, rows.schema, job.table.output_column)))
        sink.widen(keys, job.table.output_column, lambda key: (files.source_rows(n, [key])[key] for n in files.chunks))

    def uncached(files: PlanFiles) -> Iterator[pa.Table]:
        run = open_run(job, runtime, files.plan)
        run.space.ledger.suppose(run.describe(files.plan, settings, runtime.by))
        # A packed answer counts as stored here, or the table's copy of it would pass for a single one.
        visibility = replace(Visibility.of(run.space.state), takes_packed=True)
        return find_answers(run.space, run.current, files, scratch, visibility)[0].pending.blocks(["key"])

    holds = reading.incremental and settings.policy.reuse and not settings.policy.reuse_for
    # That the table has an answer to a request does not show that it passes for the row as it is now.
    holds = holds and not answer_type_for(job.output_type).reads_rows
    answer = job.table.output_column
    first = reviewed(files, reading, comparison, sink.connector, answer, uncached if holds else None, scratch)
    return replace(first, fallback=files.fallback)


class _Night:
    """Reads the table, and then as little of the source as will do."""

    def __init__(self, job: TableSpec, settings: Settings, runtime: Runtime, sink: TableSink, scratch: Path) -> None:
        self._job, self._settings, self._runtime, self._sink, self._scratch = job, settings, runtime, sink, scratch
        self._options, self._answer = job.table.source_options, job.table.output_column
        self._query = query_of(job.source, runtime.access)
        is_files = not any(queries_of(job.source, runtime.access)) and not hasattr(job.source, "tables")
        self.place = next(locations_of(job.source, runtime.access), None) if is_files else None
        self._prompter = prompter_of(job, self.place, runtime)
        self._file_versions: dict[str, str | None] | None = None

        keys, column = sink.connector.table._keys, job.table.incremental
        is_split = self._options.split is not None and CHUNK in map(folded, keys)
        self._of_document = [at for at, key in enumerate(keys) if not (is_split and folded(key) == CHUNK)]
        begun = begin_reading(job.source, sink, runtime.access, runtime.task_run(None), runtime.logical_date)
        sink.reading = self._reading = begun.model_copy(
            update={
                "incremental": bool(column),
                "split": is_split,
                "retries_failures": settings.policy.retry_failed,
                "version_column": column if isinstance(column, str) else None,
                "query": digest([_shape(sql) for _, sql, _ in queries_of(job.source, runtime.access)])[:6],
            }
        )
        self._stored_keys = [column_named(key, sink.columns()) for key in keys]

    def compare(self) -> tuple[Source, Comparison, Reading]:
        """The rows to work on."""
        job, narrowed = self._job, None
        if self._reading.incremental and job.table.limit is None and self._of_document:
            narrowed = self._narrowed_query() or self._narrowed_documents()
        if not narrowed:
            # The table first, so that a key which is deleted while the source is read is known to have been there.
            scan, source = self._scan(), self._opened()
            self._settle(source.schema.names)
        source, comparison = narrowed or (source, self._comparison(scan))
        columns = self._own_columns(source.schema.names)
        keys = (
            key_names(self._reading.keys, pa.schema(map(source.schema.field, columns)), self._answer) if columns else []
        )
        rows = comparison.select(source, keys, self._marker(columns), columns, job.table.limit)
        return rows, comparison, self._reading

    def _scan(self) -> Scan | None:
        reading = self._reading
        is_needed = reading.incremental or reading.split or reading.delete_missing or reading.reads != "no"
        if not (is_needed and all(self._stored_keys)):
            return None
        rows = self._sink.connector.run(lambda session: session.fetch(self._statements(session).scan(), self._scratch))
        return Scan(rows.schema, _tables(rows))

    def _statements(self, session: Session) -> Statements:
        keys = pa.schema((key, pa.null()) for key in self._reading.keys)
        return statements(self._sink.connector, session, keys, self._answer)

    def _settle(self, names: Sequence[str]) -> None:
        """Sum up the settings, given the source's columns."""
        job, policy = self._job, self._settings.policy
        backend, prompt = (
            self._runtime.backends.get(self._settings.target, self._settings.generation),
            prompt_digest(self._prompter),
        )
        columns = [name for name in self._own_columns(names) if folded(name) != CHUNK or not self._options.split]
        shapes_output = [
            identity_of(backend),
            prompt,
            validators_digest(job.output_type),
            self._settings.generation.max_tokens,
            policy.min_agreement,
            self._options.model_dump(exclude_defaults=True),
            # In the user's own rows, only the columns that the prompt names matter.
            sorted(columns) if self._reading.reads != "only" and not self._options.has_row_per_file else [],
        ]
        shapes_output += ["packed"] * (policy.rows_per_request > 1)
        # A step that is added or changed may answer the rows that had failed.
        for step, prompter in zip(job.fallback, prompters_of(job, self.place, self._runtime)[1:], strict=True):
            settings, own = settings_of(step), prompt_digest(prompter)
            backend, prompt = self._runtime.backends.get(settings.target, settings.generation), prompt and own
            shapes_output += [
                identity_of(backend),
                own,
                validators_digest(step.output_type),
                settings.generation.max_tokens,
            ]
        if self._reading.incremental and prompt is None:
            log.info("The prompt depends on more than its row and its own code, so it is rendered for every row.")
        skips = self._reading.incremental and prompt is not None
        self._reading = self._reading.model_copy(
            update={"settings": digest(shapes_output)[: states.DIGEST], "skips": skips}
        )

    def _comparison(self, scan: Scan | None) -> Comparison:
        policy, dialect = self._settings.policy, self._sink.connector.dialect
        keys = Keys(lambda at, column: key_cells(column, self._stored_keys[at], dialect), self._of_document)
        since = self._reading.at - policy.reuse_for // timedelta(microseconds=1) if policy.reuse_for else 0
        return Comparison(self._reading, keys, scan, since, self._scratch)

    def _opened(self, rows: object = None, only: set[str] | None = None) -> Source:
        options, limit = self._options, self._job.table.limit
        rows = rows_of(self._job.source, self._runtime.access, options, self._scratch, limit) if rows is None else rows
        needed = self._prompter.columns
        return open_source(rows, needed=needed, scratch=self._scratch, options=options, limit=limit, only=only)

    def _narrowed_query(self) -> tuple[Source, Comparison] | None:
        if not (self._query and self._reading.version_column and all(self._stored_keys)):
            return None
        database, sql, parameters = self._query

        def read(sql: str) -> pa.RecordBatchReader:
            return read_query(database, sql, parameters, self._scratch, None)

        schema = None
        with suppress(InputError):  # the query itself then says what is wrong with it, if anything is
            schema = (
                read(some_columns(database, sql, None, "1 = 0")).schema if database.dialect in MOST_VALUES else None
            )
        if schema is None:
            return None
        keys = key_names([self._reading.keys[at] for at in self._of_document], schema, self._answer)
        version = schema.field(self._version_column(schema.names))
        listing = some_columns(database, sql, [*keys, version.name])
        self._settle(schema.names)
        scan, rows = self._compared_in_database(listing, version.type, read) or (self._scan(), read(listing))
        comparison = self._comparison(scan)
        listed_keys = ((table.columns[:-1], table.columns[-1]) for table in _tables(rows))
        wanted = comparison.narrow(listed_keys, rows.schema.types[:-1])
        statement = None
        if wanted.rows <= MOST_VALUES[database.dialect]:
            # One column will do, since the comparison drops the rows that come along.
            values = [list(dict.fromkeys(column.to_pylist())) for column in wanted.take(0).columns]
            for key, its_values in sorted(zip(keys, values, strict=True), key=lambda pair: -len(pair[1])):
                statement = statement or some_rows(database, sql, key, its_values, bool(parameters))
        return self._opened(read(statement or sql)), comparison

    def _compared_in_database(
        self, listing: str, version_type: pa.DataType, read: Callable[[str], pa.RecordBatchReader]
    ) -> tuple[Scan, pa.RecordBatchReader] | None:
        """Where both are in one database, the pairs that are plainly unchanged need not leave it."""
        connector, reading = self._sink.connector, self._reading
        is_beside = self._query and self._query[0].conn_id == connector.database.conn_id
        is_plain = reading.skips and not reading.split and not self._settings.policy.reuse_for
        if not (is_beside and is_plain and connector.dialect.compares_itself):
            return None
        sql, in_table = connector.run(
            lambda s: (self._statements(s), s.count(f"SELECT COUNT(*) FROM {connector.quoted_name}"))
        )
        try:
            pairs = read(sql.differences(listing, pa.types.is_timestamp(version_type), reading))
        except InputError:  # it cannot compare the two keys, as with text and numbers
            return None
        width = len(reading.keys) + 1
        sides = [
            (Spool(pa.schema(list(pairs.schema)[a:b]), self._scratch), b) for a, b in ((0, width), (width + 1, -1))
        ]
        for table in _tables(pairs):
            for rows, flag in sides:
                rows.append(table.filter(table.column(flag).is_valid()))
        (source, _), (stored, _) = sides
        batches = (batch for table in source.pieces(0) for batch in table.to_batches())
        scan = Scan(stored.schema, stored.pieces(0), max(in_table - stored.rows, 0))
        return scan, pa.RecordBatchReader.from_batches(source.schema, batches)

    def _narrowed_documents(self) -> tuple[Source, Comparison] | None:
        is_by_path = [folded(self._reading.keys[at]) for at in self._of_document] == ["path"]
        if not self._options.has_row_per_file or not self.place or self._reading.version_column or not is_by_path:
            return None
        files = [entry.location for entry in list_source(self.place, documents=True)[0]]
        self._file_versions = dict(zip((file.uri for file in files), versions_of(files), strict=True))
        self._settle([])
        comparison = self._comparison(self._scan())
        try:
            paths = pa.chunked_array([list(self._file_versions)], pa.string())
        except UnicodeEncodeError:  # reading the folder names the file
            return self._opened(), comparison
        wanted = comparison.narrow([([paths], pa.array(self._file_versions.values(), pa.string()))], [pa.string()])
        chosen = set(wanted.take(0)["k0"].to_pylist())
        return self._opened(only={str(file) for file in files if file.uri in chosen}), comparison

    def _own_columns(self, names: Sequence[str]) -> list[str]:
        """Without the answer's columns, which `SELECT *` brings back from the table."""
        named = {match_column(name, names) for name in self._prompter.columns}
        clashes = [name for name in names if role_of(name, self._answer) is not Role.SOURCE]
        if refused := [name for name in clashes if self._reading.reads == "no" or name in named]:
            raise InputError(
                f"The source has a column named {refused[0]!r}, like one that this task adds. "
                "Rename it in the source, or set output_column to another name."
            )
        return [name for name in names if name not in clashes]

    def _version_column(self, names: Sequence[str]) -> str:
        name = self._reading.version_column or ""
        if found := match_column(name, self._own_columns(names)):
            return found
        raise InputError(f"incremental names the column {name!r}, which the source lacks. It has: {listed(names)}.")

    def _marker(self, columns: Sequence[str]) -> Callable[[pa.Table], list[pa.Array]]:
        """Gives the digests of each row's values and of those that its prompt or checks use, and its version."""
        version = self._version_column(columns) if self._reading.version_column and columns else None
        asked = sorted(
            set(self._prompter.bind(columns).values()) - {version if self._prompter.uses_whole_row else None}
        )
        if answer_type_for(self._job.output_type).reads_rows:
            asked = sorted({*asked, *(name for name in columns if name != version)})
        attached = [match_column(name, columns) for name in self._job.table.file_columns]
        reader = file_reader(self._job, self.place, self._runtime)

        def marks(table: pa.Table) -> list[pa.Array]:
            own = {name: cells(table[name]) for name in columns}
            files = [cells(pa.array(map(reader.version, table[name].to_pylist()), pa.string())) for name in attached]
            made = [digests([*map(own.get, names), *files], len(table), names) for names in (sorted(columns), asked)]
            column = table[version] if version else pa.nulls(len(table))
            if self._file_versions is not None:
                column = pa.array(map(self._file_versions.get, table["path"].to_pylist()), pa.string())
            return [*(pa.array(values, pa.binary()) for values in made), versions(column, self._reading.query)]

        return marks


def _require_deletable(found: set[Reads], task: TaskRun | None) -> None:
    if task and task.map_index >= 0:
        raise InputError(MAPPED_DELETES)
    if found - {Reads.NO}:
        reads = "reads" if found & {Reads.ONLY, Reads.ALSO} else "cannot be shown not to read"
        raise InputError(
            f"delete_missing cannot be used here, since the source {reads} the table that is written. "
            "A row that its filter leaves out would be deleted. Write to another table, or leave delete_missing out."
        )


def _shape(sql: str) -> str:
    """Without the dates that a template puts in."""
    return " ".join(_DATE_LITERAL.sub("''", sql).split())


def _tables(rows: pa.RecordBatchReader) -> Iterator[pa.Table]:
    return (batch.table for batch in joined(Batch(pa.Table.from_batches([batch]), {}) for batch in rows))
