"""What is sent for a part. This is the one place where a call may differ from its rows' own requests."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, pairwise

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.requests import Message, Request
from airflow_provider_llm._core.planning.packs import call_starts, packed
from airflow_provider_llm._core.planning.plan import PlanFiles, request_id

_FEEDBACK = "That answer was rejected. {}\nReply with only the whole corrected answer, in the same form."


def calls_of(files: PlanFiles, index: pa.Table, id_prefix: str = "") -> Iterator[Request]:
    """Each id is the prefix and the call's place."""
    if "rows" in index.column_names:
        requests, lengths = _in_order(files, index["row"]), (end - start for start, end in pairwise(call_starts(index)))
        return (packed(request_id(id_prefix, at), list(islice(requests, length))) for at, length in enumerate(lengths))
    requests = files.select(index["row"], id_prefix)
    if "answer" not in index.column_names:
        return requests
    return map(repaired, requests, *((cell.as_py() for cell in index[name]) for name in ("answer", "reason")))


def _in_order(files: PlanFiles, rows: pa.ChunkedArray) -> Iterator[Request]:
    """Rows are out of order only where their system texts differ."""
    ascending, early = rows.take(pc.sort_indices(rows)), dict[int, Request]()
    read = zip(ascending.to_pylist(), files.select(ascending), strict=True)
    for row in rows.to_pylist():
        while row not in early:
            early.update([next(read)])
        yield early.pop(row)


def repaired(request: Request, answer: str | None, reason: str | None) -> Request:
    """With the answer that failed, and why. Raises InputError for a request that can be no conversation."""
    if answer is None:
        return request
    turns = list(request.turns)
    begun = turns.pop()["parts"] if turns[-1]["role"] == "assistant" else []  # services want roles to alternate
    added: list[Message] = [
        {"role": "assistant", "parts": [*begun, answer]},
        {"role": "user", "parts": [_FEEDBACK.format(reason)]},
    ]
    return request._replace(content=turns + added)
