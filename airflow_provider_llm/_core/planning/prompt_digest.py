"""Says whether a prompt, or a type's validators, are the same as on another night, without running them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from jinja2 import Undefined, meta, nodes
from jinja2.defaults import DEFAULT_FILTERS, DEFAULT_NAMESPACE
from jinja2.sandbox import safe_range

from airflow_provider_llm._core.planning.printing import FILTERS
from airflow_provider_llm._core.planning.prompts import Inputs, Prompter, Template
from airflow_provider_llm._core.planning.value_digest import CLOCK, Digester, Unknowable

_JINJAS = [*DEFAULT_FILTERS.items(), *FILTERS.items(), *DEFAULT_NAMESPACE.items(), ("range", safe_range)]
_PURE = {id(value) for name, value in _JINJAS if name not in ("random", "lipsum")}


def prompt_digest(prompter: Prompter) -> str | None:
    """Changes whenever anything but the row could change a prompt or system text. None if that cannot be known."""
    try:
        return Digester()([prompter.file_columns, *map(_ingredients, prompter.parts)])
    except (Unknowable, RecursionError):
        return None


def validators_digest(output_type: Any) -> str:
    """Changes with a model's fields and code, at any depth, and with the data that the code names."""
    model = output_type if hasattr(output_type, "__pydantic_core_schema__") else None
    return Digester(lenient=True, package=getattr(model, "__module__", "").partition(".")[0])([model])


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
    if any(isinstance(call.node, nodes.Getattr) and call.node.attr in CLOCK for call in tree.find_all(nodes.Call)):
        raise Unknowable
    filters = [(name, environment.filters.get(name)) for name in _filter_names(tree)]
    return part.text, [(name, _stand_in(value)) for name, value in [*filters, *_taken(tree, names, part)]]


def _filter_names(tree: nodes.Template) -> Iterator[str]:
    for node in tree.find_all(nodes.Filter):
        yield node.name
        if node.name == "map" and (node.args or node.dyn_args):  # its first argument names another filter
            if not (node.args and isinstance(node.args[0], nodes.Const)):
                raise Unknowable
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
        raise Unknowable from error
    return None
