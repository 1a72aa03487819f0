"""What a column holds, in terms that Arrow and every database share."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import pyarrow as pa


class Kind(StrEnum):
    """Each value completes "the column holds ..."."""

    NULL = "only nulls"
    BOOL = "booleans"
    INT = "whole numbers"
    FLOAT = "floating-point numbers"
    DECIMAL = "decimals"
    TEXT = "text"
    BYTES = "bytes"
    DATE = "dates"
    TIME = "times of day"
    TIMESTAMP = "timestamps"
    INSTANT = "zoned timestamps"
    UUID = "UUIDs"
    JSON = "nested values"
    ARRAY = "lists"
    VECTOR = "vectors"
    OTHER = "values of a special type"


@dataclass(frozen=True)
class Column:
    """A column in a database, with the limits that its type sets."""

    name: str
    declared: str
    kind: Kind
    item: Kind | None = None  # of an array
    bounds: tuple[Any, Any] | None = None
    scale: int | None = None
    length: int | None = None  # in characters, or a vector's dimensions
    max_bytes: int | None = None
    pattern: str | None = None  # that every text must match
    required: bool = False
    has_default: bool = False
    generated: bool = False
    moves: bool = False  # takes the time of each update, unless it is assigned


_ITEMS = (Kind.NULL, Kind.BOOL, Kind.INT, Kind.FLOAT, Kind.TEXT)
_ARROW_KINDS = {
    Kind.NULL: pa.types.is_null,
    Kind.BOOL: pa.types.is_boolean,
    Kind.DECIMAL: lambda type_: pa.types.is_decimal(type_) or type_ == pa.uint64(),
    Kind.INT: pa.types.is_integer,
    Kind.FLOAT: pa.types.is_floating,
    Kind.TEXT: lambda type_: type_ in (pa.string(), pa.large_string(), pa.string_view()),
    Kind.BYTES: lambda type_: re.match(r"(large_|fixed_size_)?binary", str(type_)),
    Kind.DATE: pa.types.is_date,
    Kind.TIME: pa.types.is_time,
    Kind.INSTANT: lambda type_: pa.types.is_timestamp(type_) and type_.tz,
    Kind.TIMESTAMP: pa.types.is_timestamp,
    Kind.ARRAY: lambda type_: _is_list(type_) and kind_of(type_.value_type) in _ITEMS,
    Kind.JSON: pa.types.is_nested,
}
_EXTENSIONS = {"arrow.uuid": Kind.UUID, "arrow.json": Kind.JSON}
_DECLARED_KINDS = {
    Kind.BOOL: "bool(ean)?",
    Kind.INT: "(u?(tiny|small|medium|big|huge)?int(eger|[248])?)",
    Kind.FLOAT: "real|float[48]?|double( precision)?",
    Kind.DECIMAL: "decimal|numeric|number",
    Kind.TEXT: "(tiny|medium|long|ci)?text|n?(var)?char|character( varying)?|string|clob|enum",
    Kind.BYTES: "bytea|(tiny|medium|long)?blob|(var)?binary",
    Kind.DATE: "date",
    Kind.TIME: "time( without time zone)?",
    Kind.INSTANT: "timestamp( with time zone|_?l?tz)",
    Kind.TIMESTAMP: "datetime|timestamp( without time zone|_ntz|_ns|_ms|_s)?",
    Kind.UUID: "uuid",
    Kind.JSON: "jsonb?|variant|object|array",
    Kind.VECTOR: r"(.*\.)?(vector|halfvec)",
}
_BITS = {"tiny": 8, "small": 16, "int2": 16, "medium": 24, "big": 64, "int8": 64, "huge": 64}
_MYSQL_BYTES = {"tiny": 2**8 - 1, "": 2**16 - 1, "medium": 2**24 - 1, "long": 2**32 - 1}
_MYSQL_CHARACTERS = {"utf8mb3": r"\x{FFFF}", "utf8": r"\x{FFFF}", "latin1": r"\x7F\xA0-\xFF", "ascii": r"\x7F"}
_FLOAT32_MAX = 3.4028234663852886e38


def kind_of(type_: pa.DataType) -> Kind:
    if isinstance(type_, pa.BaseExtensionType):
        return _EXTENSIONS.get(type_.extension_name, Kind.OTHER)
    if pa.types.is_dictionary(type_):
        return kind_of(type_.value_type)
    return next((kind for kind, test in _ARROW_KINDS.items() if test(type_)), Kind.OTHER)


def declared_column(name: str, declared: str) -> Column:
    """Reads a type as standard SQL spells it."""
    if array := re.fullmatch(r"(.*)\[(\d*)\]", declared):
        item = declared_column(name, array[1]).kind
        kind = Kind.VECTOR if array[2] and item is Kind.FLOAT else Kind.ARRAY if item in _ITEMS else Kind.OTHER
        return Column(name, declared, kind, item, length=int(array[2]) if array[2] else None)
    base = re.sub(r"\(.*\)| unsigned| zerofill| collate .*", "", declared.lower(), flags=re.DOTALL).strip()
    kind = next((kind for kind, names in _DECLARED_KINDS.items() if re.fullmatch(names, base)), Kind.OTHER)
    column = Column(name, declared, kind)
    sizes = re.search(r"\((\d+)(?:, ?(\d+))?\)", declared)
    if base == "enum":
        labels = (label.replace("''", "'") for label in re.findall(r"'((?:[^']|'')*)'", declared))
        return replace(column, pattern="^(" + "|".join(rf"\Q{label}\E" for label in labels) + ")$")
    if kind is Kind.INT:
        span = 2 ** next((bits for word, bits in _BITS.items() if word in base), 32)
        unsigned = base.startswith("u") or "unsigned" in declared.lower()
        return replace(column, bounds=(0, span - 1) if unsigned else (-span // 2, span // 2 - 1))
    if kind is Kind.DECIMAL and sizes:
        most = 10 ** (int(sizes[1]) - int(sizes[2] or 0))
        return replace(column, scale=int(sizes[2] or 0), bounds=(-most, most))
    if base in ("real", "float4", "float"):
        return replace(column, bounds=(-_FLOAT32_MAX, _FLOAT32_MAX))
    if kind in (Kind.TEXT, Kind.VECTOR, Kind.BYTES) and sizes:
        return replace(column, max_bytes=int(sizes[1])) if kind is Kind.BYTES else replace(column, length=int(sizes[1]))
    return column


def mysql_column(name: str, declared: str) -> Column:
    column = declared_column(name, declared)
    if size := re.match(r"(tiny|medium|long|)(text|blob)", declared, re.IGNORECASE):
        column = replace(column, max_bytes=_MYSQL_BYTES[size[1].lower()])
    if (charset := re.search(r" COLLATE ([^_]+)", declared)) and charset[1] in _MYSQL_CHARACTERS:
        column = replace(column, pattern=column.pattern or rf"^[\x00-{_MYSQL_CHARACTERS[charset[1]]}]*$")
    if declared.startswith("timestamp"):
        column = replace(column, bounds=tuple(pa.array([1, 2**31 - 1], pa.timestamp("s"))))
    return replace(column, kind=Kind.OTHER) if column.kind is Kind.VECTOR else column


def sqlite_column(name: str, declared: str) -> Column:
    """SQLite enforces no size, and has no booleans. A column with no type takes anything."""
    kind = declared_column(name, declared).kind if declared else Kind.NULL
    return Column(name, declared, Kind.INT if kind is Kind.BOOL else kind)


def snowflake_column(name: str, declared: str) -> Column:
    """Its FLOAT has 64 bits, and its whole numbers are decimals."""
    return declared_column(name, {"FLOAT": "DOUBLE", "BIGINT": "NUMBER(38,0)"}.get(declared, declared))


def _is_list(type_: pa.DataType) -> bool:
    return pa.types.is_list(type_) or pa.types.is_large_list(type_) or pa.types.is_fixed_size_list(type_)
