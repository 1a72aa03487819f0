"""The tables and functions that a query's text names, for the databases that do not say what a query reads."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_QUOTED = r'"(?:[^"]|"")*"|`(?:[^`]|``)*`'
_STRING, _ESCAPED_STRING = r"'(?:[^']|'')*'", r"'(?:[^'\\]|\\.|'')*'"
# What is passed over, and a part of a name.
_LEXICONS = {
    "mysql": (rf"{_ESCAPED_STRING}|(?:--(?=\s)|#)[^\n]*|/\*M?!\d*", rf'"(?:[^"\\]|\\.|"")*"|{_QUOTED}|[\w$]+'),
    "snowflake": (rf"{_ESCAPED_STRING}|\$\$.*?\$\$|(?:--|//)[^\n]*", rf"{_QUOTED}|[\w$]+"),
    "sqlite": (r"--[^\n]*", rf"{_QUOTED}|{_STRING}|\[[^\]]*\]|[\w$]+"),
}
_ENDS_OF_FROM = {"SELECT", "WHERE", "GROUP", "ORDER", "LIMIT", "INTO", ";"}
_STARTS = ("", "(", "AS", ";")


@dataclass(frozen=True)
class Name:
    parts: tuple[str, ...]
    is_table: bool  # it stands where a table would
    is_call: bool


@dataclass
class _Level:
    """What is known inside one pair of parentheses."""

    ctes: set[str] = field(default_factory=set)
    in_from: bool = False
    selects: bool = False  # otherwise FROM is as in EXTRACT(day FROM at)
    in_with: bool = False
    recursive: bool = False
    defining: str = ""  # a CTE hides a table only after its own body


def names_in(sql: str, dialect: str) -> Iterator[Name]:
    """Leaves out columns, aliases and CTEs."""
    skipped, part = _LEXICONS[dialect]
    pattern = rf"{skipped}|/\*.*?\*/|((?:{part})(?:\s*\.\.?\s*(?:{part}))*|\S)"
    tokens = ["", *filter(None, re.findall(pattern, sql, re.S)), ""]
    levels, table_next = [_Level()], False
    for before, token, after in zip(map(str.upper, tokens), tokens[1:], tokens[2:], strict=False):
        level, word, is_table, table_next = levels[-1], token.upper(), table_next, False
        if word == "(":
            levels.append(_Level(set(level.ctes), in_from=is_table))
            table_next = is_table
        elif word == ")" and len(levels) > 1:
            levels.pop()
            if levels[-1].in_with and after.upper() != "AS":
                levels[-1].ctes.add(levels[-1].defining)
        elif before in (":", "@"):  # a field or a variable may be spelled like a keyword
            continue
        elif (word in _ENDS_OF_FROM and before != "FOR") or (word in ("WITH", "VALUES") and before in _STARTS):
            level.in_from, level.in_with = False, word == "WITH"
            level.selects |= word == "SELECT"
        elif word == "RECURSIVE" and level.in_with:
            level.recursive = True
        elif (word == "FROM" and level.selects and before != "DISTINCT") or (word == "TABLE" and not is_table):
            level.in_from = table_next = True
        elif word in (",", "JOIN", "STRAIGHT_JOIN"):
            table_next = level.in_from and before != "FOR"
        elif word in ("LATERAL", "TABLE", "{", "OJ") and is_table:
            table_next = True
        elif re.match(part, token) and not token.isdigit():
            parts = tuple(_stored(one, dialect) for one in re.findall(part, token.replace("..", ".PUBLIC.")))
            if level.in_with and before in ("WITH", "RECURSIVE", ","):
                level.defining = parts[0].upper()
                level.ctes |= {level.defining} if level.recursive or dialect == "sqlite" else set()
            elif len(parts) > 1 or (parts[0].upper() not in level.ctes and word != "DUAL"):
                is_call = after == "(" or before == "CALL"
                if (is_table := is_table or (before == "IN" and dialect == "sqlite")) or is_call:
                    yield Name(parts, is_table, is_call)
        elif is_table and not token.isdigit():  # such as a name that is given as a parameter
            yield Name((token,), is_table=True, is_call=False)


def _stored(part: str, dialect: str) -> str:
    if part[0] in "\"`'[":
        return part[1:-1].replace(part[-1] * 2, part[-1])
    return part.upper() if dialect == "snowflake" else part
