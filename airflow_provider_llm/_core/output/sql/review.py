"""Sets a plan against the table before anything is bought: which of its rows need no answer, and what to remember."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.requests import digest
from airflow_provider_llm._core.output.sql import state as states
from airflow_provider_llm._core.output.sql.changes import StoredRow, own_entry
from airflow_provider_llm._core.output.sql.comparison import Comparison
from airflow_provider_llm._core.output.sql.layout import Role, key_names
from airflow_provider_llm._core.output.sql.merge import BLOCK, Matches, StagingTable, source_values, statements
from airflow_provider_llm._core.output.sql.session import Connector, Session
from airflow_provider_llm._core.planning.plan import PlanFiles, Reading, chunk_name, fingerprint
from airflow_provider_llm._core.storage.spool import Spool, has_key_in, partitions_for
from airflow_provider_llm._core.storage.tables import BLOCK_ROWS, KEY, write_table

# A line for each row of a plan.
MARKS = pa.schema(
    [
        *((name, pa.string()) for name in ("values", "asked", "version", "request")),
        *((name, pa.int64()) for name in ("chunks", "document")),
        *((name, pa.bool_()) for name in ("unreadable", "had", "carries", "unasked", "failed_before")),
        # When the table's row was last written. If that changes, a retry makes a new plan, with its own time.
        ("stamp", pa.int64()),
    ]
)
_REVIEWED = "Not sent: a person has reviewed this row's answer."
_SUPERSEDED = "Not sent: a later run has written this row."
_HELD = "Not sent: the table has the answer to this request."
_HOLDS = pa.schema([("key", KEY), ("number", pa.int64())])
Uncached = Callable[[PlanFiles], Iterable[pa.Table]]


def reviewed(
    files: PlanFiles,
    reading: Reading,
    comparison: Comparison,
    connector: Connector,
    answer: str,
    uncached: Uncached | None,
    scratch: Path,
) -> PlanFiles:
    """The plan with its marks. `uncached` gives the keys of the requests that have no stored answer."""
    folder, plan = files.folder.local_path, files.plan
    matches = connector.run(lambda session: _look_up(session, connector, files, answer, scratch)) if plan.rows else None
    reasons, holds = (
        Spool(pa.schema([("number", pa.int64()), ("reason", pa.string())]), scratch),
        Spool(_HOLDS, scratch),
    )
    worked, carries = _recut(comparison.worked.pieces(0), plan.chunk_rows, comparison.worked.schema), False
    for chunk, rows in enumerate(worked):
        keys = files.requests(chunk, ["key"])["key"].to_pylist()
        requests = [key.hex()[: states.DIGEST] if key else states.NOTHING for key in keys]
        found = matches.take(chunk) if matches else {}
        columns = {
            "had": rows["had"].to_pylist(),
            "failed_before": [False] * len(rows),
            "stamp": [0] * len(rows),
        }
        columns["carries"] = [not had for had in columns["had"]]
        unsent, held = [], []
        for place, in_table in found.items():
            reason, facts = _judged(in_table, requests[place], reading)
            for name, value in facts.items():
                columns[name][place] = value
            if reason == _HELD:
                held.append({"key": keys[place], "number": chunk * BLOCK + place})
            elif reason:
                unsent.append({"number": chunk * BLOCK + place, "reason": reason})
        reasons.add(pa.Table.from_pylist(unsent, reasons.schema), pa.repeat(chunk, len(unsent)))
        holds.append(pa.Table.from_pylist(held, _HOLDS))
        carries |= any(columns["carries"])
        columns |= {name: rows[name] for name in ("values", "asked", "version", "chunks", "unreadable")}
        columns |= {"request": requests, "document": document_numbers(rows["document"], reading)}
        marks = pa.table(columns | {"unasked": pa.repeat(False, len(rows))}).select(MARKS.names).cast(MARKS)
        write_table(folder / chunk_name("marks", chunk), marks)
    if uncached and holds.rows:
        # A stored answer serves better, since the output then shows it.
        partitions = partitions_for(plan.rows)
        lacking = Spool(pa.schema([("key", KEY)]), scratch).add_by_key(uncached(files), partitions)
        for held_rows, keys in Spool(_HOLDS, scratch).add_by_key(holds.pieces(0), partitions).join(lacking):
            numbers = held_rows["number"].filter(has_key_in(held_rows, keys))
            reasons.add(
                pa.table([numbers, pa.repeat(_HELD, len(numbers))], reasons.schema.names), pc.divide(numbers, BLOCK)
            )
    withdrawn = sum(_withdraw(files, chunk, rows) for chunk, rows in reasons)
    sizes = [min(BLOCK_ROWS, comparison.others.rows - at) for at in range(0, comparison.others.rows, BLOCK_ROWS)]
    for number, others in enumerate(_recut(comparison.others.pieces(0), sizes, comparison.others.schema)):
        others = others.set_column(0, "document", document_numbers(others["document"], reading))
        write_table(folder / chunk_name("others", number), others)
    figures = {name: getattr(comparison, name) for name in ("unchanged", "earlier_rows", "restamps")}
    reading = reading.model_copy(update=figures | {"carries": carries, "other_chunks": len(sizes)})
    marks_digest = fingerprint(file for file in files.folder.files() if file.name.startswith(("marks", "others")))
    whole = digest([plan.fingerprint, marks_digest, reading.model_dump(exclude={"at", "run"})])
    changes = {"reading": reading, "unsent": plan.unsent + withdrawn, "fingerprint": whole}
    return PlanFiles(plan.model_copy(update=changes), files.folder)


def document_numbers(documents: pa.ChunkedArray, reading: Reading) -> pa.Array:
    if not reading.split:
        return pa.repeat(0, len(documents))
    return pa.array([int.from_bytes(sha256(name or b"").digest()[:7]) for name in documents.to_pylist()], pa.int64())


def _look_up(session: Session, connector: Connector, files: PlanFiles, answer: str, scratch: Path) -> Matches:
    whole = files.source_rows(0).schema
    names = key_names(connector.table._keys, whole, answer)
    sql = statements(connector, session, pa.schema(map(whole.field, names)), answer)
    stage = StagingTable(session, sql, keys := sql.layout.having(Role.KEY))
    for chunk in files.chunks:
        stage.load(chunk, source_values(files.source_rows(chunk, names), keys, session.dialect))
    stage.check_keys()
    return Matches(stage.found(scratch), scratch)


def _judged(in_table: list[StoredRow], request: str, reading: Reading) -> tuple[str | None, dict[str, bool | int]]:
    """Why the row needs no answer, if it needs none, and its marks."""
    reasons, facts = set(), {"had": True, "carries": False, "failed_before": False, "stamp": 0}
    for found in in_table:
        state = states.parsed(found.state, found.unstated, reading)
        last = own_entry(state, reading) or next((e for e in state.entries if e.request == request), None)
        is_same = last is not None and last.request == request
        facts["carries"] |= state.owner in states.carrying_owners(reading)
        facts["stamp"] = state.read_at
        if last and is_same and last.standing in (states.AGAIN, states.FAILED):
            facts["failed_before"] = last.run != reading.run
        stands = last is not None and (
            last.standing == states.ANSWERED
            or (last.standing == states.PREDICTED and last.settings == reading.settings)
            or (last.standing == states.FAILED and last.settings == reading.settings and not reading.retries_failures)
        )
        is_held = (
            is_same and stands and request != states.NOTHING and found.status and last == own_entry(state, reading)
        )
        # Between two reads at about the same time, the write decides.
        is_later = state.is_later_than(reading) and state.logical_date not in (None, reading.logical_date)
        is_later = is_later and reading.logical_date is not None
        reasons.add(_REVIEWED if found.is_reviewed else _SUPERSEDED if is_later else _HELD if is_held else None)
    return None if None in reasons else min(filter(None, reasons)), facts


def _withdraw(files: PlanFiles, chunk: int, rows: pa.Table) -> int:
    """Take these rows' requests out of the plan. Returns how many there were."""
    requests, marks, folder = files.requests(chunk), files.read("marks", chunk), files.folder.local_path
    by_place = dict(
        zip(pc.subtract(rows["number"], chunk * BLOCK).to_pylist(), rows["reason"].to_pylist(), strict=True)
    )
    reasons = pa.array(map(by_place.get, range(len(requests))), pa.string())
    is_out, before = reasons.is_valid(), requests["key"].null_count
    blank = dict.fromkeys(("key", "system", "content", "is_text", "pieces"))
    for name, value in (blank | {"size": 0, "max_input_tokens": 0, "unsent": "skipped", "reason": reasons}).items():
        value = value if value is reasons else pa.scalar(value, requests[name].type)
        requests = requests.set_column(
            requests.column_names.index(name), name, pc.if_else(is_out, value, requests[name])
        )
    write_table(folder / chunk_name("requests", chunk), requests)
    write_table(folder / chunk_name("marks", chunk), marks.set_column(MARKS.names.index("unasked"), "unasked", is_out))
    return requests["key"].null_count - before


def _recut(tables: Iterator[pa.Table], sizes: Iterable[int], schema: pa.Schema) -> Iterator[pa.Table]:
    held = pa.Table.from_batches([], schema)
    for size in sizes:
        while len(held) < size:
            held = pa.concat_tables([held, next(tables)])
        yield held[:size]
        held = held[size:]
