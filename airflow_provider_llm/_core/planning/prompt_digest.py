"""Says whether a prompt, or a type's validators, are the same as on another night, without running them."""

from __future__ import annotations

import dis
import hashlib
import sys
from collections import deque
from collections.abc import Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache, cached_property
from itertools import takewhile
from re import Pattern
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple, get_origin
from uuid import UUID

from jinja2 import Undefined, meta, nodes
from jinja2.defaults import DEFAULT_FILTERS, DEFAULT_NAMESPACE
from jinja2.sandbox import safe_range
from pydantic import BaseModel, TypeAdapter

from airflow_provider_llm._core.planning.printing import FILTERS
from airflow_provider_llm._core.planning.prompts import Inputs, Prompter, Template

_JINJAS = [*DEFAULT_FILTERS.items(), *FILTERS.items(), *DEFAULT_NAMESPACE.items(), ("range", safe_range)]
_PURE = {id(value) for name, value in _JINJAS if name not in ("random", "lipsum")}

# Known by name. Loggers are among them, since what they do never reaches a result.
_PURE_MODULES = {
    *("abc", "base64", "builtins", "collections", "copy", "copyreg", "dataclasses", "datetime", "decimal", "difflib"),
    *("enum", "fractions", "functools", "hashlib", "html", "itertools", "json", "math", "operator", "pprint", "re"),
    *("reprlib", "string", "textwrap", "types", "typing", "unicodedata", "urllib.parse", "zoneinfo"),
    *("pydantic", "pydantic_core", "logging", "structlog"),
}
_IMPURE_BUILTINS = {"__import__", "breakpoint", "eval", "exec", "globals", "hash", "id", "input", "open"}
_CLOCK = {"now", "today", "utcnow"}
_MUTATORS = {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "remove", "update"}
_SCALARS = (type(None), bool, int, float, complex, str, bytes, Decimal, UUID)
_Cached = type(cache(len))


def prompt_digest(prompter: Prompter) -> str | None:
    """Changes whenever anything but the row could change a prompt or system text. None if that cannot be known."""
    try:
        return _Digester()([prompter.file_columns, *map(_ingredients, prompter.parts)])
    except (_Unknowable, RecursionError):
        return None


def validators_digest(output_type: Any) -> str:
    """Changes with a type's fields and code, at any depth, and with the data that the code names."""
    model = None if output_type is str or get_origin(output_type) is Literal else output_type
    package = getattr(model, "__module__", "").partition(".")[0]
    if model is not None and not (isinstance(model, type) and issubclass(model, BaseModel)):
        model = _without_ids(TypeAdapter(model).core_schema)
    return _Digester(lenient=True, package=package)([model])


def _ingredients(part: object) -> object:
    if isinstance(part, Inputs):
        return part.names
    if not isinstance(part, Template):
        return part
    environment = part.environment
    # A tree of its own, since this search folds constants, and the filters that are applied to them, in place.
    outer = {*meta.find_undeclared_variables(environment.parse(part.text)), *environment.globals} - {"row"}
    names = {name: value for name, value in {**environment.globals, **part.context}.items() if name in outer}
    tree = environment.parse(part.text)
    if any(isinstance(call.node, nodes.Getattr) and call.node.attr in _CLOCK for call in tree.find_all(nodes.Call)):
        raise _Unknowable
    filters = [(name, environment.filters.get(name)) for name in _filter_names(tree)]
    return part.text, [(name, _stand_in(value)) for name, value in [*filters, *_taken(tree, names, part)]]


def _filter_names(tree: nodes.Template) -> Iterator[str]:
    for node in tree.find_all(nodes.Filter):
        yield node.name
        if node.name == "map" and (node.args or node.dyn_args):  # its first argument names another filter
            if not (node.args and isinstance(node.args[0], nodes.Const)):
                raise _Unknowable
            yield node.args[0].value


def _stand_in(value: object) -> object:
    """Jinja's own functions are known by their names, and a missing value by its kind."""
    if id(value) in _PURE:
        return ..., getattr(value, "__name__", None)
    return (..., type(value).__name__) if isinstance(value, Undefined) else value


def _taken(node: nodes.Node, names: dict[str, Any], template: Template) -> Iterator[tuple[str, Any]]:
    """What the template takes from its context: the value at the end of each constant chain."""
    if found := _followed(node, names, template):
        yield found
    else:
        for child in node.iter_child_nodes():
            yield from _taken(child, names, template)


def _followed(node: nodes.Node, names: dict[str, Any], template: Template) -> tuple[str, Any] | None:
    if isinstance(node, nodes.Name):
        return (node.name, names[node.name]) if node.ctx == "load" and node.name in names else None
    owner = isinstance(node, nodes.Getattr | nodes.Getitem | nodes.Call) and _followed(node.node, names, template)
    if not owner:
        return None
    name, value = owner
    try:
        match node:
            case _ if isinstance(value, Undefined):
                return None
            case nodes.Getattr():
                return name, template.environment.getattr(value, node.attr)
            case nodes.Getitem(arg=nodes.Const(value=key)):
                return name, template.environment.getitem(value, key)
            case nodes.Call(node=nodes.Getattr(attr="get"), args=[_, *_], dyn_args=None, dyn_kwargs=None):
                keywords = dict(keyword.as_const() for keyword in node.kwargs)
                return name, value(*(argument.as_const() for argument in node.args), **keywords)
    except nodes.Impossible:  # an argument is not constant
        return None
    except Exception as error:  # such as a missing variable, which perhaps no row needs
        raise _Unknowable from error
    return None


class _Unknowable(Exception):
    """The value may depend on the outside world."""


class _Digester:
    def __init__(self, *, lenient: bool = False, package: str = "") -> None:
        """A lenient one passes over what it cannot know. The code of `package` is followed even if it is installed."""
        self._lenient, self._packages = lenient, {package, __name__.partition(".")[0]}
        self._known: dict[int, tuple[object, str]] = {}  # holds the value, so that its id is not used again

    def __call__(self, value: Any) -> str:
        if type(value) in _SCALARS:
            return repr(value)
        if _is_log(value):
            return "log"
        if isinstance(value, Enum):
            return self(type(value)) + repr(value._name_)
        if id(value) in self._known:
            return self._known[id(value)][1]
        is_code = isinstance(value, FunctionType | type)
        self._known[id(value)] = value, value.__qualname__ if is_code else "cycle"
        try:
            parts = self._parts(value)
        except Exception as error:  # a stranger's object may raise anything
            if not self._lenient:
                raise _Unknowable from error
            parts = [value.__qualname__] if is_code else []
        digest = hashlib.sha256(repr([type(value).__name__, *map(self, parts)]).encode()).hexdigest()
        self._known[id(value)] = value, digest
        if not is_code:
            del self._known[id(value)]
        return digest

    def _parts(self, value: Any) -> list[Any]:
        match value:
            case _ if type(value) in (list, tuple):
                return list(value)
            case _ if type(value) in (dict, MappingProxyType):
                return [*value.keys(), *value.values()]
            case set() | frozenset():
                return [type(value), *sorted(map(self, value))]
            case date() | time() | timedelta():
                return [type(value) if self._is_own(type(value).__module__) else None, repr(value)]
            case Pattern():
                return [value.pattern, value.flags]
            case CodeType():
                counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
                names = value.co_names, value.co_varnames, value.co_freevars
                return [value.co_code, value.co_exceptiontable, value.co_consts, counts, names]
            case FunctionType() if self._is_own(value.__globals__.get("__name__", "")):
                return [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), *self._named_by(value)]
            case FunctionType():
                return [_pure(value.__globals__["__name__"], value.__qualname__), vars(value)]
            case BuiltinFunctionType() if isinstance(value.__self__, ModuleType):
                return [_pure(value.__self__.__name__, value.__name__)]
            case BuiltinFunctionType():
                return [_pure("builtins", value.__name__), value.__self__]
            case MethodType():
                return [value.__func__, value.__self__]
            case classmethod() | staticmethod() | _Cached():
                return [value.__wrapped__]
            case property():
                return [value.fget]
            case cached_property():
                return [value.func]
            case ModuleType():
                return [_pure(value.__name__)]
            case type():
                return (
                    self._class(value) if self._is_own(value.__module__) else [_pure(value.__module__, value.__name__)]
                )
            case Iterator():
                raise _Unknowable
        if not self._is_own(type(value).__module__):
            _pure(type(value).__module__)
        made = value.__reduce_ex__(4)  # all that a copy would be made from
        state = [list(part) if isinstance(part, Iterator) else part for part in made]
        return [type(value), *state, getattr(value, "__dict__", None)]

    def _class(self, kind: type) -> list[Any]:
        parts: list[Any] = [kind.__name__, kind.__doc__, kind.__bases__]
        if issubclass(kind, BaseModel):
            parts += [
                kind.model_json_schema(),
                _without_ids(kind.__pydantic_core_schema__),
                kind.__private_attributes__,
            ]
        members = dict(vars(kind))
        if issubclass(kind, Enum):
            members |= {name: member.value for name, member in kind.__members__.items()}
        for name, member in members.items():
            is_bookkeeping = name == "_abc_impl" or name[0] == name[-1] == "_"
            is_method = isinstance(member, FunctionType | classmethod | staticmethod) and name != "__hash__"
            if is_method or not is_bookkeeping:
                parts += [name, member]
        return parts

    def _named_by(self, function: FunctionType) -> list[Any]:
        """The globals and closure values that it reads."""
        uses = list(_uses(function, function.__code__, strict=not self._lenient))
        written = {use.name for use in uses if use.writes}
        if not self._lenient and any(use.name in written and not use.writes for use in uses):
            raise _Unknowable  # one row's result may depend on the rows before it
        return list({use.name: use.value for use in uses if use.name not in written}.items())

    def _is_own(self, module: str) -> bool:
        package, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None) or ""
        is_installed = "site-packages" in file or "dist-packages" in file
        return package not in sys.stdlib_module_names and (package in self._packages or not is_installed)


class _Use(NamedTuple):
    name: str
    value: Any
    writes: bool  # and reads nothing


def _uses(function: FunctionType, code: CodeType, *, strict: bool) -> Iterator[_Use]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    names = function.__builtins__ | function.__globals__  # type: ignore[attr-defined,unused-ignore]
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    # In `calls += 1` and `seen[key] = row`, the name is loaded at the place where the store begins.
    targets = {_start(step) for step in steps if step.opname in ("STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR")} - {
        None
    }
    for index, step in enumerate(steps):
        action, name = step.opname, step.argval
        if isinstance(name, CodeType):
            yield from _uses(function, name, strict=strict)
        elif strict and action == "IMPORT_NAME":
            _pure("." * steps[index - 2].argval + name)
        elif strict and isinstance(name, str) and name in _CLOCK and "FAST" not in action:
            raise _Unknowable
        elif action == "STORE_GLOBAL" or (action == "STORE_DEREF" and name in cells):
            yield _Use(name, None, writes=True)
        elif (action in ("LOAD_GLOBAL", "LOAD_NAME") and name != "__name__") or (
            action == "LOAD_DEREF" and name in cells
        ):
            value = cells[name].cell_contents if action == "LOAD_DEREF" else names.get(name)
            following = takewhile(lambda later: later.opname in ("LOAD_ATTR", "LOAD_METHOD"), steps[index + 1 :])
            attributes = [later.argval for later in following]
            while attributes and isinstance(value, ModuleType):
                name, value = f"{name}.{attributes[0]}", getattr(value, attributes.pop(0))
            changes = _start(step) in targets or not _MUTATORS.isdisjoint(attributes[:1])
            yield _Use(name, value, changes and isinstance(value, list | set | dict | deque | int | float | str))


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    place = step.positions
    return (place.lineno, place.col_offset) if place and place.col_offset is not None else None


def _pure(module: str, name: str = "") -> str:
    is_pure = module in _PURE_MODULES or module.partition(".")[0].lstrip("_") in _PURE_MODULES
    if not is_pure or name in _CLOCK or (module == "builtins" and name in _IMPURE_BUILTINS):
        raise _Unknowable
    return f"{module}.{name}"


def _is_log(value: object) -> bool:
    is_logger = type(value).__module__.partition(".")[0] in ("logging", "structlog")
    return is_logger or value is sys.stdout or value is sys.stderr


def _without_ids(schema: Any) -> Any:
    """Pydantic's core schema holds every validator and serializer, but its references hold addresses."""
    if isinstance(schema, dict):
        left_out = ("ref", "schema_ref", "metadata") if isinstance(schema.get("type"), str) else ()
        return {key: _without_ids(part) for key, part in schema.items() if key not in left_out}
    return [_without_ids(part) for part in schema] if isinstance(schema, list | tuple) else schema
