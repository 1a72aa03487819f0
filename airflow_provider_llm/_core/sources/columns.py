"""Column names: finding the one that a prompt means, and naming them in errors."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from airflow_provider_llm._core.contract.errors import InputError

_GAPS = re.compile(r"[\s_-]")
_LISTED_NAMES = 12
_LISTED_LENGTH = 32


class MissingColumn(InputError):
    """The source lacks columns that are needed. `rest` is what the message says after who needs them."""

    def __init__(self, origin: str, names: Sequence[str], rest: str, user: str = "the prompt") -> None:
        super().__init__(f"{origin} has no column {', '.join(map(repr, names))}, which {user} uses. {rest}")
        self.origin, self.names, self.rest = origin, names, rest

    def __reduce__(self) -> tuple[type[InputError], tuple[object, ...]]:
        return InputError, self.args


@contextmanager
def used_by(user: str, names: Collection[str]) -> Iterator[None]:
    """If any of these columns is missing, the error names `user` in place of the prompt."""
    try:
        yield
    except MissingColumn as error:
        if own := [name for name in error.names if name in names]:
            raise MissingColumn(error.origin, own, error.rest, user) from None
        raise


def folded(name: str) -> str:
    return _GAPS.sub("_", unicodedata.normalize("NFC", name).strip().casefold())


def match_column(name: str, columns: Sequence[str]) -> str | None:
    """The column of that name, else the only one that differs just in case, spaces or hyphens."""
    if name in columns:
        return name
    wanted = folded(name)
    alike = [column for column in columns if folded(column) == wanted]
    if len(alike) > 1:
        raise InputError(f"{name!r} could mean any of the columns {listed(alike)}. Use the exact name.")
    return alike[0] if alike else None


def listed(names: Sequence[str]) -> str:
    """A short list. Long names are left out, because in a file with no header they are row text."""
    shown = [repr(name) if len(name) <= _LISTED_LENGTH else "(a long name)" for name in names[:_LISTED_NAMES]]
    more = f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
    return (", ".join(shown) or "none") + more


def require_columns(needed: Collection[str], columns: Sequence[str], origin: object, hint: str = "") -> None:
    if missing := sorted(name for name in needed if match_column(name, columns) is None):
        raise MissingColumn(str(origin), missing, f"Its columns are: {listed(columns)}.{hint}")
