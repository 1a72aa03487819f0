"""Reads the whole source and builds every request, so that bad input fails before money is spent."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.backend import Backend, BatchBackend
from airflow_provider_llm._core.contract.errors import InputError, RowError
from airflow_provider_llm._core.contract.requests import (
    Content,
    File,
    Message,
    Request,
    digest,
    encode_content,
    find_setting,
    repeat_key,
    request_key,
    settings_digest,
    text_keys,
)
from airflow_provider_llm._core.contract.spec import naming_step
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.planning.attachments import any_file, attachment
from airflow_provider_llm._core.planning.bounds import Meter
from airflow_provider_llm._core.planning.pieces import columns_of
from airflow_provider_llm._core.planning.plan import REQUESTS, Plan, PlanFiles, chunk_name, fingerprint, request_id
from airflow_provider_llm._core.planning.prepared import MESSAGE, SUBJECTS, UNSTORED
from airflow_provider_llm._core.planning.printing import Skip, is_null
from airflow_provider_llm._core.planning.prompts import Bulk, Prompter, Row
from airflow_provider_llm._core.planning.subjects import subject_column_in, with_subjects
from airflow_provider_llm._core.sources import Batch, Source, joined, match_column
from airflow_provider_llm._core.sources.own_values import without_own
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.spool import Spool, partitions_for
from airflow_provider_llm._core.storage.tables import (
    BLOCK_ROWS,
    KEY,
    StoredTable,
    is_first,
    numbers,
    stretches,
    table_of,
    write_table,
)
from airflow_provider_llm._core.storage.values import leaves

log = logging.getLogger(__name__)

_MAX_REQUEST_BYTES = 100_000_000
_CHUNK_TEXT_BYTES = 32 << 20
_json = msgspec.json.encode
_ANY_ID = request_id("", 0)
_LINES = REQUESTS.remove(0)  # not yet numbered
_Line = tuple[Any, ...]

_SHAPES = 'text, a list of {"role": ..., "content": ...} messages, a request body as a dict, or None'


def make_plan(
    source: Source,
    steps: Sequence[tuple[Prompter, Backend]],
    scratch: Path,
    rows_per_chunk: int,
    limit: int | None = None,
    subject_column: str | None = None,
    is_whole: bool = True,
) -> PlanFiles:
    """Write a plan for each step to scratch space, all from one reading and with the same chunks.

    Nothing is stored or sent. `is_whole` is false for a table's changed rows.
    """
    subjects, builders = subject_column_in(source.schema, subject_column), []
    for number, (prompter, backend) in enumerate(steps):
        with naming_step(number):
            prompter.check(source.schema.names)
        builders.append(_RequestBuilder(number, prompter, backend, scratch / f"plan-{number}"))
    chunk_rows: list[int] = []

    def write(rows: pa.Table, lines: Sequence[pa.Table]) -> None:
        stored = rows.drop_columns([name for name in UNSTORED if name in rows.column_names])
        file = write_table(builders[0].folder / chunk_name("rows", len(chunk_rows)), stored)
        for builder, own in zip(builders, lines, strict=True):
            if builder.number:
                (builder.folder / file.name).hardlink_to(file)
            requests = with_subjects(builder.table(own), rows, subjects)
            write_table(builder.folder / chunk_name("requests", len(chunk_rows)), requests)
        chunk_rows.append(len(rows))

    for batch in joined(source.batches(limit, own=True)):
        _require_storable(batch.table)
        for rows, lines in _chunks(batch, builders, rows_per_chunk):
            write(rows, lines)
    if not chunk_rows:
        write(pa.Table.from_batches([], source.schema), [_LINES.empty_table()] * len(builders))
    first, *later = (one.close(chunk_rows, source.schema.names, subjects, is_whole) for one in builders)
    return replace(first, fallback=tuple(later))


def _chunks(
    batch: Batch, builders: Sequence[_RequestBuilder], most_rows: int
) -> Iterator[tuple[pa.Table, list[pa.Table]]]:
    """The batch and each step's lines, cut further where prompts are far longer than their rows."""
    blocks, start = [builder.blocks(batch) for builder in builders], 0
    held = [_LINES.empty_table()] * len(builders)
    while start < len(batch.table):
        held = [lines if len(lines) else next(more) for lines, more in zip(held, blocks, strict=True)]
        length = min(most_rows, *map(len, held))
        yield without_own(batch.table).slice(start, length), [lines[:length] for lines in held]
        held, start = [lines[length:] for lines in held], start + length


def identity_of(backend: Backend) -> dict[str, Any]:
    """The settings that are part of every request's key."""
    return {
        "service": backend.target.service,
        **backend.identity(),
        "task": backend.generation.task,
        "request_params": backend.generation.request_params,
        "output_type": backend.generation.output_schema,
    }


def _require_storable(rows: pa.Table) -> None:
    """Parquet counts days in 32 bits and has no unit of seconds, so Arrow can hold times that it cannot."""
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        for leaf in leaves(column):
            if pa.types.is_date64(leaf.type):
                most = (2**31 - 1) * 86_400_000
            elif pa.types.is_timestamp(leaf.type) and leaf.type.unit == "s":
                most = 2**63 // 1_000
            else:
                continue
            if any(abs(end or 0) > most for end in pc.min_max(leaf.view(pa.int64())).as_py().values()):
                raise InputError(
                    f"The column {name!r} holds a time millions of years away, which a table cannot store. "
                    "Check its unit, or convert it to integers."
                )


class _RequestBuilder:
    def __init__(self, number: int, prompter: Prompter, backend: Backend, folder: Path) -> None:
        self.number, self.folder = number, folder
        self.settings = settings_digest(identity_of(backend))
        self.sampled = bool(find_setting(backend.generation.request_params, ("temperature",)))
        self.meter = Meter(backend)
        self.skipped = 0
        self.errors: Counter[str] = Counter()
        self._prompter = prompter
        self._backend = backend
        self._rows = self._longest_input = 0
        job_bytes = backend.limits.max_bytes if isinstance(backend, BatchBackend) else _MAX_REQUEST_BYTES
        self._max_size = min(_MAX_REQUEST_BYTES, job_bytes)
        folder.mkdir()

    def blocks(self, batch: Batch) -> Iterator[pa.Table]:
        """The batch's lines, in tables of bounded size."""
        with naming_step(self.number):
            bulk = None if batch.faults else self._prompter.in_bulk(batch.table)
            if bulk and (splice := self._backend.splice(bulk.system)):
                yield from self._in_bulk(batch.table, bulk, splice.frame_bytes + 1)
                return
            lines, held = [], 0
            for place, row in enumerate(self._prompter.rows(batch.table)):
                lines.append(line := self._line(row, batch.faults.get(place)))
                if (held := held + line[1]) > _CHUNK_TEXT_BYTES or place + 1 == len(batch.table):
                    yield table_of(zip(*lines, strict=True), _LINES)
                    lines, held = [], 0

    def table(self, lines: pa.Table) -> pa.Table:
        """Of the next rows."""
        table = lines.add_column(0, REQUESTS.field(0), numbers(self._rows, len(lines)))
        self._rows += len(lines)
        self._longest_input = max(self._longest_input, pc.max(table["max_input_tokens"]).as_py() or 0)
        return table

    def close(self, chunk_rows: Sequence[int], names: Sequence[str], subjects: str | None, is_whole: bool) -> PlanFiles:
        with naming_step(self.number):
            self._report(is_whole and MESSAGE not in names)
        if self.sampled:
            _separate_repeats(self.folder, len(chunk_rows), self.folder.parent)
        location, settings = Location.local(self.folder), identity_of(self._backend) | self._prompter.description
        plan = Plan(
            id=new_id(),
            fingerprint=fingerprint(location.files()),
            settings_digest=self.settings,
            chunk_rows=tuple(chunk_rows),
            unsent=self.skipped + self.errors.total(),
            has_raw_bodies=self.meter.has_raw_bodies,
            has_subjects=subjects is not None,
            has_many_subjects=subjects == SUBJECTS,
            prompt_columns=tuple(
                filter(None, (match_column(name, names) for name in self._prompter.columns if name not in UNSTORED))
            ),
            max_output_tokens=self.meter.own_output_tokens,
            bounds=self.meter.bounds(self._longest_input),
            setting_digests={name: digest(value) for name, value in settings.items()},
        )
        return PlanFiles(plan, location)

    def _in_bulk(self, rows: pa.Table, bulk: Bulk, frame: int) -> Iterator[pa.Table]:
        """By column. A row that has no text here, or too long a one, is then asked for singly."""
        system, texts, pieces = bulk
        sizes = [frame + len(_json(text)) for text in texts]
        singly = [at for at, text in enumerate(texts) if text is None or sizes[at] > self._max_size]
        bound, key_of, count = self._prompter.bind(rows.column_names), text_keys(self.settings, system), len(texts)
        first = next((text for text, size in zip(texts, sizes, strict=True) if text and size <= self._max_size), None)
        around, contents = (
            self.meter.around_text(system, first) if first else 0,
            [(text or "").encode() for text in texts],
        )
        tokens = [around + self.meter.weight * len(content) for content in contents]
        # A plan holds the rows too, so a text that can be made of them again is not stored.
        stored = None if set(columns_of(pieces)).intersection(UNSTORED) else _json(pieces)
        columns: list[list[Any]] = [list(map(key_of, contents)), sizes, tokens, [system] * count]
        columns += [[None] * count if stored else contents, *([value] * count for value in (True, None, None, stored))]
        for at in singly:
            line = self._line(Row({name: rows[column][at].as_py() for name, column in bound.items()}), None)
            for column, value in zip(columns, line, strict=True):
                column[at] = value
        for cut in stretches(pa.array(sizes, pa.int64()), _CHUNK_TEXT_BYTES):
            yield table_of((column[cut] for column in columns), _LINES)

    def _line(self, row: Row, fault: str | None) -> _Line:
        try:
            if fault:
                raise RowError(fault, "bad_text")
            system, content = normalise(*self._prompter(row))
            if system and not system.isascii():
                encode_content(system)
            encoded = encode_content(content)
            request = Request(_ANY_ID, system, content)
            sent = self._backend.encode(request)
            size = len(sent) + 1
            if size > self._max_size:
                raise RowError(f"The request is larger than {self._max_size:,} bytes.", "too_large")
        except Skip as skip:
            self.skipped += 1
            return None, 0, 0, None, None, None, "skipped", f"Not sent: {skip}.", None
        except RowError as error:
            self.errors[str(error) if len(self.errors) < 100 else error.code] += 1
            return None, 0, 0, None, None, None, "error", str(error), None
        if isinstance(content, dict):
            self.sampled = self.sampled or bool(find_setting(content, ("temperature",)))
        is_text = isinstance(content, str)
        key = request_key(self.settings, system, encoded, is_text=is_text)
        return key, size, self.meter.input_tokens(request, sent), system, encoded, is_text, None, None, None

    def _report(self, is_whole: bool) -> None:
        if not self.errors:
            return
        reason, failed = self.errors.most_common(1)[0][0], self.errors.total()
        # One bad row is a bad row. When all of several fail, the fault is in the prompt or the settings.
        if is_whole and failed + self.skipped == self._rows and failed > 1:
            rows = f"{'any of ' * (self._rows > 1)}the {counted(self._rows, 'row')}"
            raise InputError(f"No request could be built from {rows}. {reason}")
        log.warning("No request could be built from %s. The commonest reason: %s", counted(failed, "row"), reason)


def _separate_repeats(folder: Path, chunks: int, scratch: Path) -> None:
    """With a temperature, each repeat of a request is a sample of its own."""
    files = [StoredTable(Location.local(folder / chunk_name("requests", n)), "") for n in range(chunks)]

    def keys() -> Iterator[pa.Table]:
        for chunk, file in enumerate(files):
            table = file.read(["key"])
            table = table.append_column("chunk", pa.repeat(chunk, len(table)))
            yield table.append_column("place", numbers(0, len(table))).filter(table["key"].is_valid())

    schema = pa.schema([("key", KEY), ("chunk", pa.int64()), ("place", pa.int64())])
    renamed = Spool(schema, scratch)
    for _, partition in Spool(schema, scratch).add_by_key(keys(), partitions_for(chunks * BLOCK_ROWS)):
        repeats = partition.filter(pc.invert(is_first(partition["key"].combine_chunks())))
        occurrences: dict[bytes, Iterator[int]] = defaultdict(lambda: count(1))
        new_keys = [repeat_key(key, next(occurrences[key])) for key in repeats["key"].to_pylist()]
        renamed.add(repeats.set_column(0, "key", pa.array(new_keys, KEY)), repeats["chunk"])
    for chunk, repeats in renamed:
        table = files[chunk].read()
        new_keys = repeats["key"].take(pc.index_in(numbers(0, len(table)), repeats["place"].combine_chunks()))
        write_table(files[chunk].location.local_path, table.set_column(1, "key", pc.coalesce(new_keys, table["key"])))


def normalise(system: Any, prompt: Any) -> tuple[str | None, Content]:
    if system is not None and not isinstance(system, str):
        raise InputError(f"The system function must return text or None, not {type(system).__name__}.")
    if isinstance(prompt, bytes):
        prompt = {"inputs": prompt}
    if isinstance(prompt, dict):
        prompt = _body(prompt)
    elif isinstance(prompt, list | tuple):
        system, prompt = _conversation(system, prompt)
    elif is_null(prompt):
        raise Skip("the prompt is null")
    elif not isinstance(prompt, str):
        raise InputError(f"The prompt function must return {_SHAPES}, not {type(prompt).__name__}.")
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise Skip("the prompt is empty")
    return system or None, prompt


def _body(body: dict[str, Any]) -> dict[str, Any]:
    """As it will be read back from the plan, so that what is checked is what is sent. Bytes become a `File`."""
    files = {name: any_file(value) for name, value in body.items() if isinstance(value, bytes)}
    return msgspec.json.decode(encode_content(body | files))


def _conversation(system: str | None, messages: list[Any] | tuple[Any, ...]) -> tuple[str, Content]:
    if messages and not any(isinstance(message, Mapping) and "role" in message for message in messages):
        messages = [{"role": "user", "content": messages}]  # the parts of one message
    instructions = [system] if system else []
    turns: list[Message] = []
    for message in messages:
        if not isinstance(message, Mapping) or set(message) != {"role", "content"}:
            raise InputError(f"The prompt function must return {_SHAPES}.")
        role, content = message["role"], message["content"]
        parts = [_part(part) for part in (content if isinstance(content, list | tuple) else [content])]
        parts = [part for part in parts if not isinstance(part, str) or part.strip()]
        if role == "system" and all(isinstance(part, str) for part in parts):
            instructions.extend(map(str, parts))
        elif role not in ("user", "assistant"):
            raise InputError("A message's role must be user, assistant or, for text only, system.")
        elif not parts:
            raise Skip("a message is empty")
        else:
            turns.append({"role": role, "parts": parts})
    match turns:
        case [{"role": "user", "parts": [str(text)]}]:
            return "\n\n".join(instructions), text  # the same request as plain text, so the same key
    return "\n\n".join(instructions), turns


def _part(part: Any) -> str | File:
    if isinstance(part, Mapping) and part.get("type") == "text":
        part = part.get("text")
    if is_null(part):
        raise Skip("a message's content is null")
    if isinstance(part, bytes):
        return attachment(part)
    if not isinstance(part, str):
        raise InputError(f"A message's content must be text or the bytes of a file, not {type(part).__name__}.")
    return part
