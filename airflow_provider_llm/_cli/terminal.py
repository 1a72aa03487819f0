"""What a command prints: untrusted text made safe, columns, and log lines on stderr."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

    from airflow_provider_llm._core.contract.backend import Access


_LINE_BREAKS = re.compile(r"[\t\n\r\u2028\u2029]+")
# Control codes, marks that reorder text, and lone surrogates, which cannot be encoded.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: object) -> str:
    """One line that cannot move the cursor or recolour the terminal."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], _LINE_BREAKS.sub(" ", str(value)))


def aligned(rows: Sequence[Sequence[object]]) -> str:
    """A line for each row, in columns. Nothing is wrapped or cut, so ids can be copied."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def plain_console(*, stderr: bool = False) -> Console:
    """Prints text as it is: `[red]` and `:smile:` in a row mean nothing."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


class _LogLines(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = ("warning: ", "yellow") if record.levelno >= logging.WARNING else ("", "dim")
        self._console.print(prefix + printable(record.getMessage()), style=style, soft_wrap=True)


@contextmanager
def log_lines(console: Console) -> Iterator[None]:
    logger, handler = logging.getLogger("airflow_provider_llm"), _LogLines(console)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def command_access(conn_id: str | None, console: Console | None = None) -> Iterator[Access]:
    """The environment's credentials, or a connection's.

    Meanwhile all output goes to stderr: Airflow logs to stdout, which is kept for the result.
    """
    from airflow_provider_llm._calls.access import call_access

    with redirect_stdout(sys.stderr):
        access = call_access(conn_id)
        with log_lines(console or plain_console(stderr=True)):
            yield access
