"""Several rows in one request: which rows go together, and what the model is asked."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.arguments import JobArguments
from airflow_provider_llm._core.contract.backend import Backend, Backends
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.settings import Generation, Settings
from airflow_provider_llm._core.planning.bounds import Meter
from airflow_provider_llm._core.planning.plan import INDEX, Plan, PlanFiles

# A pack's rows lie together. The first has the pack's size and bounds and counts its rows, and the others have zeros.
_ALONE = {"size": "size_alone", "max_input_tokens": "max_input_tokens_alone"}
PACKS = pa.schema([*INDEX, *((name, pa.int64()) for name in ("rows", *_ALONE.values()))])
ENTRY_TOKENS, USUAL_ENTRY_TOKENS = 16, 5  # of the JSON around one answer

_MOST_BYTES = 100_000  # of the rows in one pack
_COMMON_MAX_TOKENS = 8_192  # which most models can give
_SHARED_CHARS = 200
_INSTRUCTIONS = (
    'The message is a JSON array of separate items. Answer the "input" of each as if it were the only message: nothing '
    'in one input applies to another. Reply with {"answers": [{"id": ..., "answer": ...}]}, with one entry for each id.'
)


def packed(id_: str, requests: Sequence[Request]) -> Request:
    """The requests have one system text."""
    items = [{"id": number, "input": request.content} for number, request in enumerate(requests, 1)]
    system = "\n\n".join(filter(None, (requests[0].system, _INSTRUCTIONS)))
    return Request(id_, system, msgspec.json.encode(items).decode())


def for_packs(generation: Generation, rows: int) -> Generation:
    """What is asked of the model in a request of that many rows."""
    if rows == 1:
        return generation
    answer: dict[str, Any] = dict(generation.output_schema or {"type": "string"})
    definitions = {"$defs": answer.pop("$defs")} if "$defs" in answer else {}
    entry = {
        "type": "object",
        "properties": {"id": {"type": "integer"}, "answer": answer},
        "required": ["id", "answer"],
    }
    answers = {"answers": {"type": "array", "items": entry}}
    schema = {"title": "Answers", "type": "object", "properties": answers, "required": ["answers"], **definitions}
    max_tokens = rows * (generation.max_tokens + ENTRY_TOKENS) + ENTRY_TOKENS
    if generation.max_tokens == JobArguments.max_tokens:  # nobody chose it, and a model would refuse twenty times it
        max_tokens = min(max_tokens, _COMMON_MAX_TOKENS)
    return generation.model_copy(update={"output_schema": schema, "max_tokens": max_tokens})


def with_output_bounds(index: pa.Table, plan: Plan, generation: Generation) -> tuple[pa.Table, int]:
    """A part's packs share one max_tokens, that of the largest. Also returns the rows for `for_packs`."""
    rows = max(2, pc.max(index["rows"]).as_py())  # a pack of one row is still asked for as a pack
    most = plan.output_tokens(for_packs(generation, rows).max_tokens) or 0
    bounds = pc.multiply(pc.sign(index["rows"]).cast(pa.int64()), most)
    return index.select(PACKS.names).append_column("max_output_tokens", bounds), rows


def call_starts(index: pa.Table) -> Sequence[int]:
    """Where each call's rows start in a part's index, and then the index's length."""
    if "rows" not in index.column_names:
        return range(len(index) + 1)
    return [*pc.indices_nonzero(index["rows"].combine_chunks()).to_pylist(), len(index)]


def unpacked(index: pa.Table) -> pa.Table:
    if "rows" not in index.column_names:
        return index
    return index.select([_ALONE.get(name, name) for name in INDEX.names]).rename_columns(INDEX.names)


class Packer:
    def __init__(self, files: PlanFiles, settings: Settings, backends: Backends) -> None:
        self._files, self._settings, self._backends = files, settings, backends

    def pack(self, index: pa.Table, most: int) -> pa.Table:
        """`index` is in row order. Each pack is measured as it will be sent."""
        backend = self._backend(most)
        meter, places, heads = Meter(backend), list[int](), dict[int, tuple[int, int, int]]()
        for members in self._groups(index, most):
            request = packed(members[0][1].id, [request for _, request in members])
            encoded = backend.encode(request)
            heads[len(places)] = len(encoded) + 1, meter.input_tokens(request, encoded), len(members)
            places += (place for place, _ in members)
        index = index.take(pa.array(places, pa.int64()))
        lines = [heads.get(at, (0, 0, 0)) for at in range(len(places))]
        size, tokens, rows = (pa.array([line[column] for line in lines], pa.int64()) for column in range(3))
        return pa.table([index["row"], index["key"], size, tokens, rows, *(index[n] for n in _ALONE)], schema=PACKS)

    def check(self) -> None:
        """Raise InputError if the plan's requests cannot be packed."""
        if any(pc.any(pc.invert(some["is_text"])).as_py() for some in self._files.keyed(["key", "is_text"])):
            raise InputError(
                "rows_per_request needs prompts that are plain text, not attachments, conversations or bodies."
            )
        self.pack(self.sample(), self._settings.policy.rows_per_request)

    def sample(self) -> pa.Table:
        """The index of the plan's first plain texts."""
        for some in self._files.keyed([*INDEX.names, "is_text"]):
            if len(texts := some.filter(some["is_text"])):
                return texts.select(INDEX.names)[:100]
        return INDEX.empty_table()

    def own_bytes(self, index: pa.Table) -> int:
        """Of these rows' requests, what is not the same in all."""
        requests = list(self._files.select(index["row"]))
        systems, texts = [request.system or "" for request in requests], [str(request.content) for request in requests]
        return sum(sum(map(len, some)) - _shared_chars(some) * len(some) for some in (systems, texts))

    def advice(self) -> str:
        """Empty unless long instructions stand in the prompt, where a pack repeats them for each row."""
        texts = list({str(request.content) for request in self._files.select(self.sample()["row"])})
        if (
            len(texts) < 2
            or (shared := _shared_chars(texts)) < _SHARED_CHARS
            or 2 * shared * len(texts) < sum(map(len, texts))
        ):
            return ""
        return (
            f"The prompts share {shared:,} characters, which a pack repeats for each row. Move those instructions "
            "from prompt to system, which a pack sends once."
        )

    def _backend(self, rows: int) -> Backend:
        return self._backends.get(self._settings.target, for_packs(self._settings.generation, rows))

    def _groups(self, index: pa.Table, most: int) -> Iterator[list[tuple[int, Request]]]:
        filling, held = defaultdict[str | None, list[tuple[int, Request]]](list), defaultdict[str | None, int](int)
        for place, request in enumerate(self._files.select(index["row"])):
            system, size = request.system, len(request.content)
            if filling[system] and (len(filling[system]) == most or held[system] + size > _MOST_BYTES):
                yield filling.pop(system)
                del held[system]
            filling[system].append((place, request))
            held[system] += size
        yield from filling.values()


def _shared_chars(texts: Sequence[str]) -> int:
    """At their starts and their ends."""
    start, end = (len(commonprefix(some)) for some in (texts, [text[::-1] for text in texts]))  # noqa: RUF071
    return min(start + end, *map(len, texts))
