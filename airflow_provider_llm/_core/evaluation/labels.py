"""The labels in a source: where they are, which rows have them, and what is checked before anything is sent."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.evaluation.fields import WHOLE, Field, fields_of, find_field, short
from airflow_provider_llm._core.storage.values import plain_values

Expected = str | Mapping[str, str]

_BLANK = r"^[\s\pZ\p{Cf}]*$"
_MOST_LISTED = 20


def label_columns(expected: Expected) -> dict[str, str]:
    """By field. One column's name stands for the whole answer."""
    columns = {WHOLE: expected} if isinstance(expected, str) else expected
    if not (isinstance(columns, Mapping) and columns and all(isinstance(n, str) for p in columns.items() for n in p)):
        raise InputError("expected must be the name of a column, or map fields of output_type to names of columns.")
    return dict(columns)


def is_labelled(rows: pa.Table | pa.RecordBatch, expected: Expected) -> pa.ChunkedArray | pa.Array:
    """Whether each row has a label for at least one field. Raises InputError for an unknown column."""
    columns = label_columns(expected).values()
    for column in columns:
        if column not in rows.schema.names:
            raise InputError(f"expected names the column {column!r}, {_among(column, rows.schema.names, 'the source')}")
    return reduce(pc.or_, (_is_filled(rows[column]) for column in columns))


def labels_in(column: pa.ChunkedArray) -> list[Any]:
    """None where a cell is blank."""
    filled = _is_filled(column).to_pylist()
    if pa.types.is_float32(column.type):  # whose 0.1 would widen to 0.10000000149
        column = column.cast(pa.string()).cast(pa.float64())
    return [value if present else None for value, present in zip(plain_values(column), filled, strict=True)]


def check_fields(expected: Expected | None, output_types: Mapping[str, Any], min_accuracy: float | None) -> None:
    """What can be refused without reading the source. `output_types` is by variant."""
    if min_accuracy is not None:
        if expected is None:
            raise InputError("min_accuracy needs expected: with no labels, only agreement can be measured.")
        if isinstance(min_accuracy, bool) or not isinstance(min_accuracy, int | float) or not 0 <= min_accuracy < 1:
            raise InputError(f"min_accuracy must be at least 0 and below 1, such as 0.9, not {min_accuracy!r}.")
    shapes = {name: fields_of(output_type) for name, output_type in output_types.items()}
    if expected is None:
        if not shared_fields(list(shapes.values())):
            raise InputError("The variants' output types share no field, so their answers cannot be compared.")
        return
    names = list(label_columns(expected))
    for variant, fields in shapes.items():
        for name in names:
            # A plain answer may stand in for the one field that another variant names.
            if find_field(fields, name, len(names)) and (name == WHOLE or any(name in s for s in shapes.values())):
                continue
            owner = "output_type" if len(shapes) == 1 else f"the output_type of variant {variant!r}"
            if WHOLE in fields and len(fields) == 1:
                raise InputError(f"expected names the field {name!r}, but {owner} has no fields. Give a column's name.")
            if isinstance(expected, str):
                raise InputError(
                    f"expected is one column, but {owner} has the fields {', '.join(fields)}. "
                    f"Say which it labels, as in expected={{{next(iter(fields))!r}: {expected!r}}}."
                )
            raise InputError(f"expected names the field {name!r}, {_among(name, list(fields), owner)}")


def check_sample(
    sample: pa.Table, expected: Expected | None, output_types: Mapping[str, Any], min_accuracy: float | None = None
) -> list[str]:
    """Call before anything is sent. Raises InputError, or returns warnings, which the summary will repeat."""
    check_fields(expected, output_types, min_accuracy)
    if expected is None:
        return []
    columns, warnings = label_columns(expected), []
    if not pc.any(is_labelled(sample, expected)).as_py():
        raise InputError(
            f"The sample has no labels: {', '.join(map(repr, columns.values()))} is blank in every row. "
            "Fill in labels, or leave out expected to measure agreement."
        )
    for name, column in columns.items():
        labels = labels_in(sample[column])
        given = [label for label in labels if label is not None]
        if not given:
            warnings.append(f"The column {column!r} has no labels in the sample, so its field is not judged.")
        by_list: dict[str, list[str]] = {}
        fields = {v: f for v, kind in output_types.items() if (f := find_field(fields_of(kind), name, len(columns)))}
        if given and not any(field.can_give(label) for field in fields.values() for label in given):
            some = ", ".join(map(repr, list(impossible_labels(next(iter(fields.values())), given))[:5]))
            raise InputError(
                f"output_type can never give any label of the column {column!r}, such as {some}. "
                "Check that expected names the right column."
            )
        for variant, field in fields.items():
            if never := impossible_labels(field, labels):
                listed = ", ".join(f"{label!r} ({rows:,})" for label, rows in never.items())
                by_list.setdefault(listed + (", …" if len(never) == _MOST_LISTED else ""), []).append(variant)
        for listed, variants in by_list.items():
            whose = "" if len(variants) == len(output_types) else f" of {', '.join(variants)}"
            warnings.append(
                f"The output_type{whose} can never give these labels of the column {column!r}, "
                f"so their rows count as wrong: {listed}."
            )
    return warnings


def impossible_labels(field: Field, labels: Sequence[Any]) -> dict[str, int]:
    """The commonest, with their numbers of rows."""
    never = Counter(short(label, 40) for label in labels if label is not None and not field.can_give(label))
    return dict(never.most_common(_MOST_LISTED))


def shared_fields(shapes: Sequence[Mapping[str, Field]]) -> list[str]:
    """The fields of the first that all the others have too."""
    first = shapes[0]
    return [name for name in first if all(find_field(other, name, len(first)) for other in shapes)]


def _is_filled(column: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray | pa.Array:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _is_filled(column.cast(kind.value_type))
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return pc.invert(pc.fill_null(pc.match_substring_regex(column.cast(pa.large_string()), _BLANK), True))
    return pc.invert(pc.is_null(column, nan_is_null=True))


def _among(name: str, known: Sequence[str], owner: str) -> str:
    close = get_close_matches(name, known, 1)
    hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(known[:30])}."
    return f"which {owner} does not have. {hint}"
