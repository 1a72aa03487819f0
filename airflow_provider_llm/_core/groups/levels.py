"""Makes a level's requests of each group's rows, or of the notes that the level below has written."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.groups.borders import parts
from airflow_provider_llm._core.groups.rows import COUNT, Item, Items, as_json, with_nulls_shown
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.parsing.judge import rows_in
from airflow_provider_llm._core.planning.prepared import FAULT, MESSAGE, SUBJECTS, SYSTEM
from airflow_provider_llm._core.planning.prompts import Row, Template, UnknownColumn
from airflow_provider_llm._core.storage.tables import BLOCK_BYTES, BLOCK_ROWS, KEY, ArrowFile, table_of

NOTE = "_llm_note"  # the output column of a level
MOST_LEVELS = 20
_NOTES_SYSTEM = (
    "You are shown only one part of a large group, so do not answer the question yet. Write short notes on this part "
    "that keep all that the answer will need, with exact counts and totals. They will be combined with the other "
    "parts' notes."
)
_ROWS, _NOTES = "The rows, as a JSON array:", "Notes on separate parts of the rows, which together cover each once:"


class Node(NamedTuple):
    """A part to take notes on, or a group that only waits: with its last request, with a fault, or with neither."""

    group: int
    row: int = 0
    rows: int = 0
    rank: int = 0
    size: int = 0  # of the items in it
    subjects: Sequence[bytes] = ()
    part: str | None = None
    last: str | None = None
    system: str | None = None
    fault: str | None = None
    # What the levels below have taken for the group, on its first node.
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0
    reused: bool = True


_TEXT, _NUMBER = pa.large_string(), pa.int64()
_TYPES = (*[_NUMBER] * 5, pa.list_(KEY), *[_TEXT] * 4, _NUMBER, _NUMBER, pa.float64(), pa.bool_())
# Beside the user's own columns, with which these must not clash.
NODES = pa.schema((f"_llm_node_{name}", type_) for name, type_ in zip(Node._fields, _TYPES, strict=True))
_COLUMN = dict(zip(Node._fields, NODES.names, strict=True))
TAKEN = ("input_tokens", "output_tokens", "cost_usd", "reused")


class Asked(NamedTuple):
    question: str = ""
    system: str | None = None
    fault: str | None = None


class Question:
    """The group's prompt and the job's system text, for each group."""

    def __init__(self, job: TableSpec, runtime: Runtime) -> None:
        assert job.table.group is not None
        self.max_chars, context = job.table.group.max_chars, runtime.template_context()
        self._parts = [
            _OfGroup(name, given, *context) if isinstance(given, str) and given else given
            for name, given in (("group's prompt", job.table.group.prompt), ("system", job.system))
        ]

    def of_each(self, groups: pa.Table) -> Iterator[Asked]:
        # Not the number of rows, which would change every request of a group whenever one row came.
        for start in range(0, len(groups), BLOCK_ROWS):
            for group in rows_in(groups[start : start + BLOCK_ROWS]):
                del group[COUNT]
                yield self._of(group)

    def _of(self, group: Row) -> Asked:
        try:
            question, system = (part and part(group) for part in self._parts)
        except UnknownColumn as error:
            raise InputError(f"{error} The group's prompt and the system text see only the columns of `by`.") from None
        except InputError:
            raise
        except Exception as error:
            # The message may quote the group, so only a missing name in a template is passed on.
            detail = f": {error}" if isinstance(error, jinja2.UndefinedError) else ""
            return Asked(fault=f"The group's prompt or the system text raised {type(error).__name__}{detail}.")
        if not (isinstance(question, str) and question.strip() and isinstance(system, str | None)):
            raise InputError("The group's prompt and the system text must be text, for every group.")
        return Asked(question, system or None)


class _OfGroup(Template):
    def __call__(self, row: Row) -> str:
        self.context["group"] = group = with_nulls_shown(row)
        return super().__call__(group)


class Level:
    """Every group has a node in each level, so that a stage's own rows are all that the next one needs."""

    def __init__(self, number: int, groups: pa.Table, nodes: Iterable[Node], scratch: Path) -> None:
        self.number, self.groups, self.parts = number, groups, 0
        self.large_groups, last = 0, -1
        self.opening_chars = self.system_chars = 0  # of all the parts' requests, beside their items
        self._file, held, size = ArrowFile.create(scratch), list[Node](), 0
        for node in nodes:
            held.append(node)
            if node.part is not None:
                self.parts, self.large_groups, last = (
                    self.parts + 1,
                    self.large_groups + (node.group != last),
                    node.group,
                )
                self.opening_chars += len(node.part) - node.size
                self.system_chars += len(node.system or "")
            size += len(node.part or node.last or "") + len(node.system or "") + KEY.byte_width * len(node.subjects)
            if len(held) == BLOCK_ROWS or size >= BLOCK_BYTES:
                self._file.append(_table_of(held))
                held, size = [], 0
        self._file.append(_table_of(held))

    def to_take_notes(self) -> pa.RecordBatchReader:
        def columns(nodes: pa.Table) -> dict[str, Any]:
            kept = {name: nodes[name] for name in NODES.names if name != _COLUMN["part"]}
            return kept | self._requests(nodes, "part") | {FAULT: pa.nulls(len(nodes), _TEXT)}

        return self._stream(columns)

    def to_answer(self, *, sends: bool = True) -> pa.RecordBatchReader:
        """A row for each group. One that still has parts has nothing to send."""

        def columns(nodes: pa.Table) -> dict[str, Any]:
            faults = nodes[_COLUMN["fault"]]
            return self._requests(nodes, "last") | (
                {FAULT: faults} if sends else dict.fromkeys((MESSAGE, FAULT), pa.nulls(len(nodes), _TEXT))
            )

        return self._stream(columns, firsts_only=True)

    def taken(self) -> pa.Table:
        """For each group, once none has parts."""
        return pa.concat_tables(
            nodes.select([_COLUMN[name] for name in TAKEN]) for nodes in self._file.tables()
        ).rename_columns(TAKEN)

    def _requests(self, nodes: pa.Table, message: str) -> dict[str, Any]:
        return {
            name: nodes[_COLUMN[field]]
            for name, field in ((MESSAGE, message), (SYSTEM, "system"), (SUBJECTS, "subjects"))
        }

    def _stream(
        self, columns: Callable[[pa.Table], Mapping[str, Any]], *, firsts_only: bool = False
    ) -> pa.RecordBatchReader:
        def table(nodes: pa.Table) -> pa.Table:
            own = self.groups.take(nodes[_COLUMN["group"]])
            return pa.table({**dict(zip(own.column_names, own.columns, strict=True)), **columns(nodes)})

        tables = _firsts(self._file.tables()) if firsts_only else self._file.tables()
        batches = (batch for nodes in tables for batch in table(nodes).to_batches())
        return pa.RecordBatchReader.from_batches(table(NODES.empty_table()).schema, batches)


def _table_of(nodes: Sequence[Node]) -> pa.Table:
    columns = zip(*nodes, strict=True) if nodes else [()] * len(NODES)
    return table_of(columns, NODES)


def _firsts(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Each group's first node."""
    last = -1
    for table in filter(len, tables):
        groups = table[_COLUMN["group"]].combine_chunks()
        yield table.filter(pc.not_equal(groups, pa.concat_arrays([pa.array([last], _NUMBER), groups[:-1]])))
        last = groups[-1].as_py()


def first_level(groups: pa.Table, rows: Iterable[Items], question: Question, scratch: Path) -> Level:
    each = enumerate(zip(rows, question.of_each(groups), strict=True))
    nodes = (node for group, (items, asked) in each for node in _nodes(group, items, asked, question.max_chars, 1))
    return Level(1, groups, nodes, scratch)


def level_above(number: int, below: ArrowFile, question: Question, scratch: Path) -> Level:
    """`below` is the output of the stage of the level before `number`."""
    own = [name for name in next(below.tables()).column_names if not name.startswith("_llm_")]
    groups = pa.concat_tables(table.select(own) for table in _firsts(below.tables()))
    names = [
        *(name for name in NODES.names if name != _COLUMN["part"]),
        NOTE,
        *(f"{NOTE}_{name}" for name in ("status", *TAKEN)),
    ]
    lines = (line for table in below.tables() for line in table.select(names).to_pylist())
    each = zip(groupby(lines, lambda line: line[_COLUMN["group"]]), question.of_each(groups), strict=True)
    nodes = (
        node for (_, notes), asked in each for node in _nodes_above(list(notes), asked, question.max_chars, number)
    )
    return Level(number, groups, nodes, scratch)


def _nodes_above(lines: list[dict[str, Any]], asked: Asked, most: int, level: int) -> Iterator[Node]:
    below = [Node(**{name: line.get(column) for name, column in _COLUMN.items()}) for line in lines]  # type: ignore[arg-type]
    first, notes = below[0], [line[NOTE] and as_json(line[NOTE]) for line in lines]
    if not first.size:
        yield first
        return
    costs = [first.cost_usd, *(line[f"{NOTE}_cost_usd"] for line in lines)]
    taken: dict[str, Any] = {
        name: getattr(first, name) + sum(line[f"{NOTE}_{name}"] or 0 for line in lines) for name in TAKEN[:2]
    }
    taken |= {"cost_usd": total(costs), "reused": first.reused and all(line[f"{NOTE}_reused"] for line in lines)}
    if fault := _why_stopped(below, notes, [line[f"{NOTE}_status"] for line in lines], level - 1):
        yield Node(first.group, subjects=_whose(below), fault=fault, **taken)
        return
    items = (Item(note, node.row, node.rows, node.subjects) for note, node in zip(notes, below, strict=True))
    sizes, ranks = [len(note) + 2 for note in notes], [node.rank for node in below]
    nodes = _nodes(first.group, Items(sizes, ranks, items), asked, most, level)
    yield next(nodes)._replace(**taken)
    yield from nodes


def _why_stopped(
    parts_: Sequence[Node], notes: Sequence[str | None], statuses: Sequence[str], level: int
) -> str | None:
    if failed := [place for place, status in enumerate(statuses) if status != "ok"]:
        part = parts_[failed[0]]
        return (
            f"{len(failed):,} of the group's {counted(len(parts_), 'part')} in level {level} failed. The first is part "
            f"{failed[0] + 1:,}, which ended as {statuses[failed[0]]}, and holds {counted(part.rows, 'row')} with "
            f"the source's row {part.row:,} among them."
        )
    if sum(len(note or "") + 2 for note in notes) >= sum(part.size for part in parts_) or level >= MOST_LEVELS:
        return (
            f"The notes of level {level} are no shorter than what they were written on, or have shrunk too slowly. "
            "Ask for less, lower max_tokens, or raise the group's max_chars."
        )
    return None


def _nodes(group: int, rows: Items, asked: Asked, most: int, level: int) -> Iterator[Node]:
    question, system, fault = asked
    if fault:
        yield Node(group, subjects=_whose(rows.items), fault=fault)
        return
    opening = f"{question}\n\n{_ROWS if level == 1 else _NOTES}\n["
    if (room := most - len(opening)) <= 0:
        raise InputError(f"The group's prompt leaves no room for rows in max_chars={most:,}. Raise that.")

    def message(items: Sequence[Item]) -> str:
        return opening + ",\n".join(filter(None, (item.text for item in items))) + "]"

    if rows.has_failed or max(rows.sizes) > room:
        yield _failed(group, rows, room, level)
    elif sum(rows.sizes) <= room:
        items = list(rows.items)
        yield Node(group, subjects=_whose(items), last=message(items) if any(rows.sizes) else None, system=system)
    else:
        told = "\n\n".join(filter(None, (system, _NOTES_SYSTEM)))
        places = [place for place, size in enumerate(rows.sizes) if size]
        sizes, ranks = ([numbers[place] for place in places] for numbers in (rows.sizes, rows.ranks))
        start = 0
        for part in parts(sizes, ranks, room):
            end = places[part.stop] if part.stop < len(places) else len(rows.sizes)
            items, start = list(islice(rows.items, end - start)), end
            covered, size = sum(item.rows for item in items), sum(sizes[part.start : part.stop])
            yield Node(
                group, items[0].row, covered, ranks[part.start], size, _whose(items), message(items), system=told
            )


def _failed(group: int, rows: Items, room: int, level: int) -> Node:
    count, first, subjects = 0, None, set[bytes]()
    for size, item in zip(rows.sizes, rows.items, strict=True):
        subjects.update(item.subjects)
        if item.fault or size > room:
            count, first = count + 1, first if first and first.row < item.row else item
    assert first is not None
    if level > 1:
        fault = (
            f"A note of level {level - 1} is too long for a request. Lower max_tokens, or raise the group's max_chars."
        )
    else:
        too_long = (
            f"It is longer than the {room:,} characters that max_chars leaves. Cut it with split in source_options."
        )
        fault = f"{count:,} of the group's {counted(len(rows.sizes), 'row')} failed. "
        fault += f"The first is the source's row {first.row:,}: {first.fault or too_long}"
    return Node(group, subjects=sorted(subjects), fault=fault)


def _whose(items: Iterable[Item | Node]) -> list[bytes]:
    return list(dict.fromkeys(chain.from_iterable(item.subjects for item in items)))
