"""The apostrophe that keeps a spreadsheet from running a cell of our CSV files. Reading one takes it off again."""

from __future__ import annotations

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.storage.values import Column

AGREE_COLUMN = "variants_agree"  # by which a labelling sheet is known again, also once a spreadsheet has saved it
# A header with every name in quotes, the answer's columns among them. That of `csv_exact` has no needless quotes.
_OUR_HEADER = re.compile(rf'"([^"]*)_status","\1_error","\1_raw","\1_model"|\b{AGREE_COLUMN}\b')
# OWASP's list, with the full-width signs, and after the spaces that an import may trim.
# Text that looks guarded already is guarded too, so that taking one apostrophe off is always right.
_RUNS = r"^'*(?:[\t\r\n]|[\s\pZ\pC]*[=+\-@＝＋－＠])"  # noqa: RUF001
_NEGATIVE_NUMBER = r"^'*-\d+(?:\.\d+)?$"


def is_guarded(lines: Iterable[str]) -> bool:
    """By the header among a file's first lines. A name in it may hold a line break."""
    quotes = 0
    for line in lines:
        if _OUR_HEADER.search(line):
            return True
        if (quotes := quotes + line.count('"')) % 2 == 0:
            break
    return False


def guarded(column: Column) -> Column:
    if column.type != pa.string():
        return column
    return pc.if_else(_runs(column), pc.binary_join_element_wise("'", column, ""), column)


def unguarded(column: Column) -> Column:
    if column.type != pa.string() or not pc.any(marked := pc.starts_with(column, "'")).as_py():
        return column
    return pc.if_else(pc.and_(marked, _runs(column)), pc.utf8_slice_codeunits(column, 1), column)


def _runs(column: Column) -> Column:
    return pc.and_not(pc.match_substring_regex(column, _RUNS), pc.match_substring_regex(column, _NEGATIVE_NUMBER))
