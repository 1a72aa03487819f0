"""The rows that a finished run keeps: a few answers for the UI, and up to 1,000 failed rows."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec
import pyarrow as pa

from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.parsing.reasons import Reasons
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.sequence import NumberedFiles
from airflow_provider_llm._core.storage.values import plain_rows

Sample = dict[str, Any]

_ANSWERS, _FAILED_ROWS = 10, 1_000
_LEAST_PER_REASON = 3
_COLUMNS, _CHARS, _FIELDS, _NUMBERS = 8, 400, 30, 4
_MARKS = ("key", "subject")  # hashes, by which `forget` finds a sample
_NAME = re.compile(r"(\w+)(?:\.\d+)?\.json")


class Samples:
    def __init__(self) -> None:
        self._answers: list[Sample] = []
        self._failures: dict[tuple[str, str], list[Sample]] = defaultdict(list)
        self._failed_rows = 0
        self.prompt_columns: Sequence[str] = ()

    def wanted(self, group: tuple[str, str] | None) -> bool:
        """`group` is a reason for failing, or None for a good answer."""
        if group is None:
            return len(self._answers) < _ANSWERS
        return self._failed_rows < _FAILED_ROWS or len(self._failures[group]) < _LEAST_PER_REASON

    def add(
        self,
        group: tuple[str, str] | None,
        number: int,
        row: pa.Table,
        answer: object,
        error: str | None,
        request: pa.Table | None,
        predicted: bool = False,
    ) -> None:
        """`answer` is the row's cell in the output or, for a failure, whatever the model said."""
        self.prompt_columns = self.prompt_columns or _longest_text(row)
        names = dict.fromkeys([*self.prompt_columns, *row.column_names])
        sample = {"row": number, "values": shown_values(row.select(list(names))), "error": _short(error)}
        sample |= _shown_answer(answer) | hex_marks(request) | ({"predicted": True} if predicted else {})
        (self._answers if group is None else self._failures[group]).append(sample)
        if group is not None:
            self._failed_rows += 1
            if self._failed_rows > _FAILED_ROWS:  # a rare reason takes its place from the commonest
                max(self._failures.values(), key=len).pop()

    def store(self, run_folder: Location, pass_id: str, reasons: Reasons, *, withheld: bool = False) -> None:
        """`withheld` says that the destination was not written."""
        failures = [
            {"status": group[0], "reason": wording, "rows": rows, "samples": self._failures[group]}
            for group, wording, rows in reasons.commonest(len(self._failures))
        ]
        write_samples(run_folder, pass_id, self._answers, failures, lead=list(self.prompt_columns), withheld=withheld)


def _longest_text(row: pa.Table) -> list[str]:
    """A guess at the column that a prompt reads, where it is a function."""
    [values] = plain_rows(row.select([f.name for f in row.schema if "string" in str(f.type)])) or [{}]
    return sorted(values, key=lambda name: -len(str(values[name] or "")))[:1]


def _shown_answer(answer: object) -> Sample:
    if isinstance(answer, dict):
        fields = {str(name): _short(value) for name, value in islice(answer.items(), _FIELDS)}
        return {"answer": _short(answer), "fields": fields}
    if isinstance(answer, list) and answer and all(isinstance(number, float) for number in answer):
        first = ", ".join(f"{number:.4g}" for number in answer[:_NUMBERS]) + ", …" * (len(answer) > _NUMBERS)
        return {"answer": f"{counted(len(answer), 'number')}: {first}"}
    return {"answer": _short(answer)}


def shown_values(row: pa.Table) -> dict[str, str | None]:
    [values] = plain_rows(row.select(range(min(_COLUMNS, row.num_columns)))) or [{}]
    return {name: _short(value) for name, value in values.items()}


def hex_marks(request: pa.Table | None) -> dict[str, str | None]:
    marks = request.to_pylist()[0] if request else {}
    return {name: marks[name] and marks[name].hex() for name in _MARKS if name in marks}


def write_samples(
    run_folder: Location, name: str, samples: list[Sample], failures: Sequence[Any] = (), **facts: object
) -> None:
    content = {"format_version": 1, "samples": samples, "failures": failures, **facts}
    files = editions(run_folder, name)
    files.file(0).write(msgspec.json.encode(content))
    if files.last():  # a late try of the same pass must not bring back what an erasure took out
        files.file(0).delete()


def read_edition(run_folder: Location, name: str) -> dict[str, Any]:
    files = editions(run_folder, name)
    if (data := files.file(0).read()) is None and (latest := files.latest()):
        _, data = latest
    return decode_samples(data) or {}


def read_samples(run_folder: Location, pass_id: str) -> dict[str, Any]:
    """What the UI shows. `lead` names the columns that stand before the answer."""

    def shown(samples: list[Sample]) -> list[Sample]:
        return [{name: value for name, value in sample.items() if name not in _MARKS} for sample in samples]

    stored = read_edition(run_folder, pass_id)
    return {
        "samples": shown(stored.get("samples", [])),
        "failures": [failure | {"samples": shown(failure["samples"])} for failure in stored.get("failures", [])],
        "lead": stored.get("lead"),
        "withheld": stored.get("withheld", False),
    }


def decode_samples(data: bytes | None) -> dict[str, Any] | None:
    """None if the file is damaged."""
    try:
        return msgspec.json.decode(data or b"{}", type=dict)
    except msgspec.DecodeError:
        return None


def all_samples(stored: dict[str, Any]) -> list[Sample]:
    return [sample for group in (stored, *stored.get("failures", [])) for sample in group.get("samples", [])]


def erase(run_folder: Location, name: str, erased: Callable[[Sample], bool]) -> None:
    """Writes the next edition, if that is still free, so that two erasures never undo each other."""
    files = editions(run_folder, name)
    while latest := files.latest():
        newest, stored = latest[0], decode_samples(latest[1])
        if stored is None or not any(map(erased, all_samples(stored))):
            first_kept = newest + 1 if stored is None else newest  # a damaged one cannot be searched or shown
            files.delete(number for number in files.numbers() if number < first_kept)
            return
        files.create(newest + 1, msgspec.json.encode(without(stored, erased)))


def without(stored: dict[str, Any], erased: Callable[[Sample], bool]) -> dict[str, Any]:
    def kept(group: dict[str, Any]) -> dict[str, Any]:
        samples = group.get("samples", [])
        # A reason is worded after the error of its first row.
        reworded = {"reason": "Erased with its row."} if "reason" in group and any(map(erased, samples[:1])) else {}
        return group | reworded | {"samples": [sample for sample in samples if not erased(sample)]}

    return kept(stored) | {"failures": [kept(failure) for failure in stored.get("failures", [])]}


def editions(run_folder: Location, name: str) -> NumberedFiles:
    return NumberedFiles(run_folder / "samples", prefix=f"{name}.", digits=1, zeroth=f"{name}.json")


def read_all_editions(files: Iterable[Location]) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """For each file of a `samples` folder, its pass and its content."""
    return ((name[1], decode_samples(file.read())) for file in files if (name := _NAME.fullmatch(file.name)))


def _short(value: object) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return text if len(text) <= _CHARS else text[:_CHARS] + "…"
