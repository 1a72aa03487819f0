"""Finds the placeholders of other template languages, which Jinja would send to the model as they stand."""

import re
from collections.abc import Callable

import jinja2

from airflow_provider_llm._core.contract.errors import InputError

_OF_ROW = r"""row(?:\.(?P<attribute>[^\W\d]\w*)|\[\s*["']?(?P<item>[^]"'{}]+)["']?\s*\])"""
_NAMED = re.compile(rf"""(?:\{{\s*|\$|%\(){_OF_ROW}(?:[^{{}}\n]*\}}|\)\w)?""")
_BARE = re.compile(
    r"""
    \\[a-z]+(?:\{[^{}]*\})+  # LaTeX, which is passed over
    | \$?\{\s*(\w[\w -]*)(?:\.\w+|\[\w+\])*(?:![rsa])?(?::[<>^.,0][^\s{}]*|\|[^{}]*)?\}
    | %\((\w[\w -]*)\)[-#+.\d]*[a-z]
    | (?<!")\$([^\W\d]\w*)  # but not JSON Schema's "$id"
    """,
    re.VERBOSE,
)


def refuse_placeholders(name: str, template: str, is_column: Callable[[str], bool] = lambda word: False) -> None:
    """`{row.text}` is always a mistake, and `{text}` is one where `is_column` says so."""
    previous = ""
    for _, kind, text in jinja2.Environment().lex(template):
        if kind == "data" and previous != "raw_begin":
            if found := _NAMED.search(text):
                raise _mistake(name, found[0], found["attribute"] or found["item"])
            for found in _BARE.finditer(text):
                if found.lastindex and is_column(column := found[found.lastindex].strip()):
                    raise _mistake(name, found[0], column)
        previous = kind


def _mistake(name: str, placeholder: str, column: str) -> InputError:
    meant = "row | tojson" if column == "row" else f"row.{column}" if column.isidentifier() else f"row[{column!r}]"
    return InputError(
        f"The {name} template has {placeholder}, which would be sent as it stands for every row. Write "
        f"{{{{ {meant} }}}}, with double braces and not in an f-string. If the model is meant to see it, "
        "put it between {% raw %} and {% endraw %}."
    )
