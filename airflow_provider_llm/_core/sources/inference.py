"""The Arrow type that holds every value of a column unchanged, and text where there is none."""

from __future__ import annotations

import json
import logging
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from importlib import import_module
from itertools import chain
from typing import Any
from uuid import UUID

import msgspec
import pyarrow as pa

from airflow_provider_llm._core.sources import limits

log = logging.getLogger(__name__)

_PLAIN = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), bytes: pa.binary()}
_INFERRED = (datetime, date, time, timedelta, Decimal)
_EXACT_IN_FLOAT = 2**53
_FINER_THAN_PYTHON = {"ns", "ps", "fs", "as"}
_SCALARS = {*_PLAIN, type(None)}


class ShapeError(Exception):
    """The values cannot form a table. The reader adds where."""


@dataclass
class _Other:
    """A value of a class that Arrow does not know, without that class."""

    builtins: Any


def _kind(cls: type) -> type:
    if cls in _PLAIN:
        return cls
    if issubclass(cls, Mapping):
        return dict
    if issubclass(cls, list | tuple):
        return list
    return next((kind for kind in (*_PLAIN, *_INFERRED, UUID) if issubclass(cls, kind)), object)


class InferredType:
    """What has been seen in one column, or in one place inside it. Works on many values at a time."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        self.kinds: set[type] = set()
        self.lowest = self.highest = 0
        self.inferred: pa.DataType = None
        self.example: Any = None
        self.foreign: tuple[type, ...] = ()
        self.has_nan = False
        self.layouts: set[Any] = set()  # the orders of keys, or the zones, until there are two
        self.items: InferredType | None = None
        self.fields: dict[str, InferredType] = {}
        self.type: pa.DataType = None
        self.as_text = False
        self.holds_text = False
        self.nan_is_null = False
        self.needs_cleaning = False

    def observe(self, values: Sequence[Any]) -> None:
        classes = set(map(type, values))
        foreign = foreign_classes()
        if any(issubclass(cls, foreign) for cls in classes):
            self.foreign = foreign
            values = [native(value, foreign) for value in values]
            classes = set(map(type, values))
        kind_of = {cls: _kind(cls) for cls in classes - {type(None)}}
        kinds = set(kind_of.values())
        if float in kinds:
            # NaN alone does not make a column numeric: pandas writes it for any missing value.
            nans = {math.isnan(value) for value in values if isinstance(value, float)}
            self.has_nan |= True in nans
            if False not in nans:
                kinds.remove(float)
        self.kinds |= kinds
        if self.depth > limits.NESTING and kinds & {dict, list}:
            raise ShapeError(limits.TOO_DEEP)
        for kind in kinds - {str, bool, float, bytes, UUID, object}:
            alike = values if len(classes) == 1 else [v for v in values if kind_of.get(type(v)) is kind]
            if kind is int:
                self.lowest, self.highest = min(self.lowest, min(alike)), max(self.highest, max(alike))
            elif kind is list:
                self.items = self.items or InferredType(self.depth + 1)
                self.items.observe(list(chain.from_iterable(alike)))
            elif kind is dict:
                self._observe_fields(alike)
            elif len(self.kinds) == 1:
                self._infer(alike)

    def _observe_fields(self, objects: Sequence[Mapping[Any, Any]]) -> None:
        if object in self.kinds:
            return
        if len(self.layouts) < 2:
            self.layouts.update(map(tuple, objects))
        keys = dict.fromkeys(chain.from_iterable(objects))
        count = len(self.fields) + sum(key not in self.fields for key in keys)
        too_many = count > (limits.STRUCT_FIELDS if self.depth else limits.COLUMNS)
        if too_many or not all(isinstance(key, str) and is_encodable(key) for key in keys):
            if not self.depth:
                raise ShapeError(limits.TOO_MANY_COLUMNS if too_many else "a column name is not valid text")
            self.kinds.add(object)
            self.fields.clear()
            return
        for key in keys:
            if key not in self.fields:
                self.fields[key] = InferredType(self.depth + 1)
            self.fields[key].observe([each[key] for each in objects if key in each])

    def _infer(self, values: Sequence[Any]) -> None:
        """An example stands for the earlier values, so that the type does not depend on where blocks end."""
        if self.example is not None:
            values = [self.example, *values]
        self.example = values[0]
        zones = {str(getattr(value, "tzinfo", None)) for value in values}
        self.layouts |= zones
        zoned = {zone != "None" for zone in zones}
        try:
            self.inferred = pa.array(values).type
        except (pa.ArrowException, TypeError, ValueError, OverflowError):
            self.kinds.add(object)
            return
        if pa.types.is_decimal(self.inferred):
            self.example = Decimal((0, (9,) * self.inferred.precision, -self.inferred.scale))
        # Arrow would take a time with no zone for UTC, and drops the zone of a time of day.
        if len(zoned) > 1 or (True in zoned and isinstance(values[0], time)):
            self.kinds.add(object)

    def settle(self, name: str | None = "") -> pa.DataType:
        """Fix the type, once every value has been observed. With None for a name, nothing is logged."""
        self._settle_cleaning()
        return self._settle_type(name)

    def _inner(self) -> list[InferredType]:
        return [*self.fields.values(), *([self.items] if self.items else [])]

    def _settle_cleaning(self) -> None:
        if object in self.kinds:
            self.fields.clear()  # they were observed only in part
        if self.has_nan and self.kinds and self.kinds <= {int, float}:
            self.kinds.add(float)
        else:
            self.nan_is_null = self.has_nan
        for shape in self._inner():
            shape._settle_cleaning()
        self.needs_cleaning = bool(self.foreign) or self.nan_is_null or any(s.needs_cleaning for s in self._inner())

    def _settle_type(self, name: str | None) -> pa.DataType:
        self.type = self._exact_type(name)
        if self.type is None:
            if name is not None:
                log.warning("The values of %r fit no one type. All but strings are kept as JSON text.", name)
            self.type, self.as_text = pa.string(), True
        self.holds_text = self.as_text or any(shape.holds_text for shape in self._inner())
        return self.type

    def _exact_type(self, name: str | None) -> pa.DataType | None:
        if not self.kinds:
            return pa.null()
        if self.kinds == {int, float}:
            return pa.float64() if max(-self.lowest, self.highest) <= _EXACT_IN_FLOAT else None
        if len(self.kinds) > 1 or self.lowest < -(2**63) or self.highest >= 2**63:
            return None
        if self.items:
            return pa.list_(self.items._settle_type(name))
        # Parquet has no struct without fields, so objects that are always empty end up as text.
        if self.fields:
            return pa.struct(
                (key, shape._settle_type(key if name == "" else name)) for key, shape in self.fields.items()
            )
        return _PLAIN.get(next(iter(self.kinds)), self.inferred)

    def is_mixed(self) -> bool:
        """Whether some place holds values of different types, or of a type that Arrow does not know."""
        here = object in self.kinds or (len(self.kinds) > 1 and self.kinds != {int, float})
        return here or any(shape.is_mixed() for shape in self._inner())

    def is_uneven(self) -> bool:
        """Whether the settled type may spell a value otherwise than it would if that were the only one."""
        here = self.as_text or len(self.kinds) > 1 or len(self.layouts) > 1 or Decimal in self.kinds
        return here or any(shape.is_uneven() for shape in self._inner())

    def clean(self, value: Any) -> Any:
        """The value in Python's own types, with None for all that means missing."""
        if not self.needs_cleaning:
            return value
        value = native(value, self.foreign)
        if self.items and isinstance(value, list | tuple):
            return [self.items.clean(item) for item in value]
        if self.fields and isinstance(value, Mapping):
            return {key: self.fields[key].clean(item) for key, item in value.items()}
        return None if self.nan_is_null and is_nan(value) else value

    def fit(self, value: Any) -> Any:
        """A clean value as the settled type takes it."""
        if value is None or not self.holds_text:
            return value
        if self.as_text:
            return _as_text(value)
        if self.items:
            return [self.items.fit(item) for item in value]
        return {key: self.fields[key].fit(item) for key, item in value.items()}


def _as_text(value: Any) -> str:
    try:
        if not isinstance(value, dict | list | str | int | float):
            value = _builtin(value)
        if isinstance(value, str):
            return value
        return json.dumps(value, ensure_ascii=False, default=_builtin)
    except (TypeError, ValueError, RecursionError):
        raise ShapeError(f"a value of type {type(value).__name__} cannot be stored in a table") from None


def _builtin(value: Any) -> Any:
    if isinstance(value, _Other):
        return value.builtins
    own = native(value, foreign_classes())
    return own if type(own) is not type(value) else msgspec.to_builtins(value)


def plain_copy(value: Any) -> Any:
    """A deep copy that makes the same cell, and needs none of the classes that a task may have defined."""
    cls = type(value)
    if cls in _SCALARS:
        return value
    kind = cls if cls is dict or cls is list else _kind(cls)
    if kind is dict:
        return {
            str.__str__(key) if isinstance(key, str) else key: item if type(item) in _SCALARS else plain_copy(item)
            for key, item in value.items()
        }
    if kind is list:
        return [item if type(item) in _SCALARS else plain_copy(item) for item in value]
    if kind in _PLAIN:
        return str.__str__(value) if kind is str else kind(value)
    if kind is not object:
        return value
    own = native(value, foreign_classes())
    if type(own) is not cls:
        return plain_copy(own)
    try:
        return _Other(msgspec.to_builtins(value))
    except TypeError:
        raise ShapeError(f"a value of type {cls.__name__}, which cannot be stored in a table") from None


def foreign_classes() -> tuple[type, ...]:
    """The classes that `native` changes. A library that nobody has loaded has no values."""
    numpy, pandas = _loaded("numpy"), _loaded("pandas")
    return (
        *((numpy.generic, numpy.ndarray) if numpy else ()),
        *((type(pandas.NaT), type(pandas.NA)) if pandas else ()),
    )


def native(value: Any, foreign: tuple[type, ...]) -> Any:
    """Changes the value itself only: a list that comes back may still hold foreign values."""
    if not issubclass(type(value), foreign):
        return value
    if not hasattr(value, "dtype"):
        return None  # NaT or NA
    # numpy would give times in nanoseconds as integers.
    if value.dtype.kind in "mM" and sys.modules["numpy"].datetime_data(value.dtype)[0] in _FINER_THAN_PYTHON:
        value = value.astype(f"{value.dtype.kind}8[us]")
    return value.tolist()


def is_nan(value: object) -> bool:
    return isinstance(value, float) and value != value


def _loaded(name: str) -> Any:
    """The module if it is in use. Importing it waits for another thread that is still doing so."""
    return import_module(name) if name in sys.modules else None


def is_encodable(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
