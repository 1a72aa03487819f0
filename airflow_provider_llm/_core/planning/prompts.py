"""Turns a row into what the model is asked. Row text is data here and is never rendered."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import jinja2
import pyarrow as pa
import pyarrow.compute as pc
from jinja2 import nodes
from jinja2.sandbox import SandboxedEnvironment, SecurityError

from airflow_provider_llm._core.contract.arguments import Prompt
from airflow_provider_llm._core.contract.errors import InputError, RowError
from airflow_provider_llm._core.contract.spec import refuse_placeholders
from airflow_provider_llm._core.planning.pieces import Cell, Pieces, columns_of, filled
from airflow_provider_llm._core.planning.printing import (
    FILTERS,
    Null,
    Skip,
    as_null,
    is_null,
    printable,
    spelled,
    with_leaves,
)
from airflow_provider_llm._core.sources import match_column
from airflow_provider_llm._core.sources.columns import folded
from airflow_provider_llm._core.sources.own_values import Sparse, has_own, is_hidden, own_layouts, own_values

_DICT_METHODS = frozenset({"get", "items", "keys", "values"})

# Nodes that give the same value for every row, unless they name the row. A call or filter might not.
_STEADY = (nodes.TemplateData, nodes.Name, nodes.Const, nodes.Getattr, nodes.Getitem)

_LABELS_SENTENCE = "Answer with one of these labels: {}."


class UnknownColumn(InputError, KeyError, AttributeError):
    """Also a KeyError and an AttributeError, so that a function can test for a column in the usual ways."""

    __str__ = InputError.__str__


class Row(Sparse):
    """A row's values, as `row["text"]` or `row.text`. Either finds a column called `Text `."""

    def __missing__(self, name: str) -> Any:
        column = match_column(str(name), [*self, *self._absent])
        if column is None:
            columns = ", ".join(list(self)[:30])
            raise UnknownColumn(f"The prompt uses the column {name!r}, but the source has: {columns}.")
        return super().get(column)

    def __getattr__(self, name: str) -> Any:
        return self[name]

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(match_column(str(name), list(self)) or name, default)


class _Environment(SandboxedEnvironment):
    intercepted_binops = frozenset("%")

    def getattr(self, obj: Any, attribute: str) -> Any:
        # A column wins over a dict method, or `row.items` would print a method for a table of orders.
        if isinstance(obj, Row) and (attribute in obj or attribute not in _DICT_METHODS):
            return self.getitem(obj, attribute)
        if (obj.__class__ in (dict, Sparse) and attribute in obj) or (
            isinstance(obj, Sparse) and attribute in obj._absent
        ):
            return self.getitem(obj, attribute)
        return Null() if obj is None else super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if obj is None:
            return Null()
        value = obj[argument] if isinstance(obj, Row) else super().getitem(obj, argument)
        return Null(name=str(argument)) if isinstance(obj, dict) and is_null(value) else value

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        return left % (spelled(right) if isinstance(left, str) else right)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        fill = super().wrap_str_format(value)
        return fill and (lambda *args, **named: fill(*map(spelled, args), **{k: spelled(v) for k, v in named.items()}))


class Template:
    """A Jinja template that is rendered once for each row."""

    def __init__(
        self, name: str, text: str, context: Mapping[str, Any], filters: Mapping[str, Callable[..., Any]]
    ) -> None:
        environment = _Environment(undefined=jinja2.StrictUndefined, finalize=printable)
        environment.filters.update({**FILTERS, **filters})
        environment.tests["none"] = lambda value: value is None or isinstance(value, Null)
        try:
            tree = environment.parse(text)
            for joined in list(tree.find_all(nodes.Concat)):  # `~` makes text without asking the environment
                joined.nodes = [nodes.Filter(part, "string", [], [], None, None, lineno=1) for part in joined.nodes]
            self._template = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]
            tree = environment.parse(text)  # compiling changed the other
            # Jinja copies these for every row, which is slow while they are a chain of mappings.
            self._template.globals = dict(self._template.globals)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"The {name} template is broken on line {error.lineno}: {error.message}") from None
        names = [node.name for node in tree.find_all(nodes.Name)]
        uses = _column_uses(tree)
        self.name, self.text, self.environment = name, text, environment
        self.columns = list(dict.fromkeys(uses))
        self.uses_whole_row = names.count("row") > len(uses)
        self.context = {name: context[name] for name in names if name in context}
        self.pieces = _pieces_of(tree, environment, self.context)

    def __call__(self, row: Row) -> str:
        try:
            return self._template.render(self.context, row=row)
        except SecurityError:
            raise InputError(f"The {self.name} template uses an attribute that Jinja forbids.") from None
        except jinja2.UndefinedError as error:
            if str(error).endswith("is undefined"):
                raise InputError(
                    f"The {self.name} template is broken: {error}. Columns are written row.name; "
                    "a run with no logical date has no ds or data_interval."
                ) from None
            raise
        except (TypeError, AttributeError) as error:
            if "NoneType" in str(error) and self._trips_on_a_null(row):
                raise Skip("a value that the prompt needs is null") from None
            raise

    def _trips_on_a_null(self, row: Row) -> bool:
        """As `sum` and `sort` do, over a list that holds one."""
        try:
            self._template.render(self.context, row=with_leaves(row, as_null))
        except Exception as error:
            return isinstance(error, Skip) or Null.__name__ in str(error)
        return False

    def check(self, columns: Sequence[str]) -> None:
        """Beside `{{ row.name }}`, a `{name}` is taken to be meant."""
        unused = {"row"} if not self.columns else set()
        unused |= set(map(folded, columns)) - set(map(folded, self.columns))
        refuse_placeholders(self.name, self.text, lambda word: not self.uses_whole_row and folded(word) in unused)


def _column_uses(tree: nodes.Template) -> list[str]:
    called = {id(call.node) for call in tree.find_all(nodes.Call)}
    uses = (_row_column(node) for node in tree.find_all((nodes.Getattr, nodes.Getitem)) if id(node) not in called)
    return [name for name in uses if name is not None]


class Inputs:
    """In place of a prompt: a task's inputs, each taken from a column."""

    uses_whole_row = False

    def __init__(self, columns: str | Mapping[str, str]) -> None:
        self.names = {"inputs": columns} if isinstance(columns, str) else dict(columns)
        self.columns = list(self.names.values())

    def __call__(self, row: Row) -> Any:
        values = {name: row[column] for name, column in self.names.items()}
        if null := next((name for name, value in values.items() if is_null(value)), None):
            raise Skip(f"{self.names[null]} is null")
        only = values.get("inputs") if len(values) == 1 else None
        return only if isinstance(only, str) else values


class Bulk(NamedTuple):
    system: str | None
    texts: list[str | None]  # None for a row whose prompt has to be asked for singly
    pieces: Pieces  # of which the texts are made


class Prompter:
    """A task's `prompt` and `system`."""

    def __init__(
        self,
        prompt: Prompt,
        system: Prompt | None = None,
        context: Mapping[str, Any] | None = None,
        filters: Mapping[str, Callable[..., Any]] | None = None,
        file_columns: Sequence[str] = (),
        read_file: Callable[[object], bytes | None] | None = None,
    ) -> None:
        """A function finds the files' bytes in its row. A template's text is followed by them."""

        def compiled(name: str, given: object) -> Callable[[Row], Any]:
            if isinstance(given, str) and given.strip():
                return Template(name, given, context or {}, filters or {})
            if not callable(given):
                raise InputError(f"{name} must be a Jinja template or a function of the row.")
            return given

        self._prompt = compiled("prompt", prompt)
        self._system = compiled("system", system) if system else None
        self.parts = parts = [part for part in (self._prompt, self._system) if part]
        templates = [part for part in parts if isinstance(part, Template | Inputs)]
        self.columns = list(dict.fromkeys(name for template in templates for name in template.columns))
        self.file_columns, self._read_file = list(file_columns), read_file
        self.columns += [name for name in file_columns if name not in self.columns]
        self.uses_whole_row = len(templates) < len(parts) or any(t.uses_whole_row for t in templates)
        self.description = {"prompt": _describe(prompt), "system": _describe(system)}

    def check(self, columns: Sequence[str]) -> None:
        for part in self.parts:
            if isinstance(part, Template):
                part.check(columns)

    def bind(self, columns: Sequence[str]) -> dict[str, str]:
        """For each name that a row must offer, the source column behind it."""
        named = {name: match_column(name, columns) or name for name in self.columns}
        return {column: column for column in columns if not is_hidden(column)} if self.uses_whole_row else named

    def rows(self, table: pa.Table) -> Iterator[Row]:
        """Each as it would be if the source had no other."""
        bound = self.bind(table.column_names)
        cells = [own_values(table, column) for column in bound.values()]
        layouts = own_layouts(table) if self.uses_whole_row else [None] * len(table)
        for layout, *values in zip(layouts, *cells, strict=True):
            row = Row(zip(bound, values, strict=True))
            yield Row({name: row[name] for name in layout[0]}).lacking(layout[1]) if layout else row

    def in_bulk(self, table: pa.Table) -> Bulk | None:
        """Where the prompts can be had quickly."""
        prompt, system = getattr(self._prompt, "pieces", None), getattr(self._system, "pieces", None)
        if not isinstance(self._prompt, Template) or not prompt or self.file_columns or not self._prompt.columns:
            return None
        if self._system and (system is None or any(isinstance(piece, Cell) for piece in system)):
            return None
        bound = self.bind(table.column_names)
        pieces = [Cell(bound[piece.column]) if isinstance(piece, Cell) else piece for piece in prompt]
        texts = None if any(has_own(table, column) for column in bound.values()) else _rendered(pieces, table)
        return None if texts is None else Bulk("".join(system or ()) or None, texts, pieces)

    def __call__(self, row: Row) -> tuple[Any, Any]:
        """The system text and the prompt, as the template or function gave them."""
        files = self._files(row) if self.file_columns else None
        if files and not isinstance(self._prompt, Template):
            row, files = Row(row | files).lacking(row._absent), None
        given = row | dict.fromkeys(row._absent)  # a function may change its row
        try:
            system, prompt = self._ask(row)
        except (Skip, InputError, RowError):
            raise
        except Exception as error:
            if _null_caused(error, self._ask, given, [name for name, value in given.items() if is_null(value)]):
                raise Skip("a value that the prompt needs is null") from None
            # The message may quote the row, so only a missing name in a template is passed on.
            detail = f": {error}" if isinstance(error, jinja2.UndefinedError) else ""
            raise RowError(f"The prompt raised {type(error).__name__}{detail}", "prompt_failed") from None
        if self.columns and not self.uses_whole_row and not any(map(_has_content, row.values())):
            raise Skip("every value that the prompt uses is empty")
        return system, [prompt, *files.values()] if files else prompt

    def _ask(self, values: dict[str, Any]) -> tuple[Any, Any]:
        row = values if isinstance(values, Row) else Row(values)
        return self._system and self._system(row), self._prompt(row)

    def _files(self, row: Row) -> dict[str, bytes | None]:
        assert self._read_file is not None
        return {match_column(name, list(row)) or name: self._read_file(row[name]) for name in self.file_columns}


def _has_content(value: object) -> bool:
    # A null that got this far was given a default by the template.
    return not isinstance(value, str) or (bool(value) and not value.isspace())


def _describe(prompt: Prompt | None) -> str | None:
    if isinstance(prompt, Inputs):
        return repr(prompt.columns)
    code = getattr(prompt, "__code__", None)
    if code is not None:
        return repr([code.co_code, [value for value in code.co_consts if isinstance(value, str)]])
    return prompt if isinstance(prompt, str) else None


class _NullMarker:
    """Is false and prints like None, so that only a complaint about its type can tell the two apart."""

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "None"


def _null_caused(
    error: Exception, ask: Callable[[dict[str, Any]], object], row: Mapping[str, Any], nulls: Sequence[str]
) -> bool:
    """Whether `ask(row)` raised `error` because it used one of the columns in `nulls` as a value."""
    if not isinstance(error, TypeError | AttributeError | ValueError):
        return False
    # One at a time, since a marker gets past an `is None` that rightly guards another column.
    for column in nulls:
        try:
            ask({**row, column: _NullMarker()})
        except Exception as again:
            if _places(again) == _places(error) and _only_the_marker_differs(again, error, row[column]):
                return True
    return False


def _places(error: Exception) -> list[object]:
    """The expressions that were running, below the frame that caught the error."""
    places: list[object] = []
    step = error.__traceback__
    while step and (step := step.tb_next):
        code = step.tb_frame.f_code
        # Not the offset itself: once Python has specialised a call, a neighbouring instruction raises its errors.
        places.append((code, next(islice(code.co_positions(), step.tb_lasti // 2, None), None)))
    return places


def _only_the_marker_differs(again: Exception, error: Exception, null: object) -> bool:
    around = str(again).split(_NullMarker.__name__)
    return len(around) > 1 and str(error) in (type(null).__name__.join(around), repr(null).join(around))


def _row_column(node: nodes.Node) -> str | None:
    """The name in `row.name` or `row["name"]`."""
    if not isinstance(node, nodes.Getattr | nodes.Getitem) or node.node != nodes.Name("row", "load"):
        return None
    name = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", None)
    return name if isinstance(name, str) else None


def _pieces_of(tree: nodes.Template, environment: jinja2.Environment, context: Mapping[str, Any]) -> Pieces | None:
    """The template as fixed texts and cells, or None if it does more than print."""
    if not all(isinstance(statement, nodes.Output) for statement in tree.body):
        return None
    pieces: Pieces = []
    for node in (node for statement in tree.body for node in statement.iter_child_nodes()):
        inner = [node, *node.find_all(nodes.Node)]
        if name := _row_column(node):
            pieces.append(Cell(name))
        elif not all(isinstance(part, _STEADY) and part != nodes.Name("row", "load") for part in inner):
            return None
        else:
            try:
                alone = nodes.Template([nodes.Output([node])]).set_environment(environment).set_lineno(1)
                pieces.append(environment.from_string(alone).render(context))  # type: ignore[arg-type]
            except Exception:
                return None  # the general path meets it too, and knows what to say
    return pieces


def _rendered(pieces: Pieces, table: pa.Table) -> list[str | None] | None:
    """A text for each row. None for a row with a null or blank cell, or for a table with cells of other types."""
    unusual = pa.repeat(False, len(table))
    for column in map(table.column, columns_of(pieces)):
        if column.type in (pa.string(), pa.large_string()):
            # Whether a cell with nothing printable is blank is left to the general path.
            unusual = pc.or_(unusual, pc.invert(pc.match_substring_regex(column, r"[\pL\pN\pP\pS]")))
        elif not pa.types.is_integer(column.type):
            return None
    texts = filled(pieces, table)
    return (pc.if_else(unusual, None, texts) if pc.any(unusual).as_py() else texts).to_pylist()


def text_with_labels(system: Any, labels: Sequence[object]) -> Any:
    """What is not text is left for the check that names it."""
    if not labels or not isinstance(system, str | None):
        return system
    return _after(system, ", ".join(map(str, labels)))


def with_labels(system: Prompt | None, labels: Sequence[object]) -> Prompt | None:
    """A template takes the labels from `choices` in its context, so that they are never rendered."""
    if not labels:
        return system
    if callable(system):
        return lambda row: text_with_labels(system(row), labels)
    return _after(system, "{{ choices | join(', ') }}")


def _after(system: str | None, listed: str) -> str:
    return "\n\n".join(filter(None, [system, _LABELS_SENTENCE.format(listed)]))
