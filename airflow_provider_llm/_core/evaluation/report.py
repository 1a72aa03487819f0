"""An evaluation's findings as HTML, with the geometry of its charts."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from airflow_provider_llm._core.contract.words import counted, dollars
from airflow_provider_llm._core.evaluation.fields import short
from airflow_provider_llm._core.evaluation.metrics import FAILED, OTHER, WrongRow, in_natural_order
from airflow_provider_llm._core.evaluation.wording import (
    cost_of_thousand,
    gate_in_words,
    percent,
    span,
    spent_in_words,
    steps_in_words,
)

_WIDTH, _LEFT, _TOP, _BOTTOM = 900, 56, 14, 264
_CHAR, _LINE, _APART = 7, 15, 16
_NAME_CHARS = 26


class Point(NamedTuple):
    name: str
    x: float
    y: float
    low: float
    high: float
    label: str
    label_x: float
    label_y: float


class CostChart(NamedTuple):
    points: list[Point]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    gate: float | None
    logarithmic: bool
    width: int = _WIDTH
    left: int = _LEFT
    top: int = _TOP
    bottom: int = _BOTTOM


class MatrixCell(NamedTuple):
    row: int
    column: int
    rows: int
    share: float  # of its row


class ConfusionMatrix(NamedTuple):
    labels: list[str]
    columns: list[str]
    cells: list[MatrixCell]
    size: int  # of a cell
    left: int
    top: int
    name_chars: int = _NAME_CHARS


def cost_chart(summary: Mapping[str, Any]) -> CostChart:
    variants, bar = summary["variants"], summary.get("min_accuracy")
    shares = [end for each in variants.values() for end in each["interval"]] + ([] if bar is None else [bar])
    levels = _round_steps(min(shares), max(shares))

    def y_of(share: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (share - levels[0]) / (levels[-1] - levels[0]), 1)

    margin = _CHAR * min(_NAME_CHARS, max(map(len, variants))) + _APART * (len(variants) + 1)
    x_of, x_ticks, logarithmic = _cost_axis([each["projected_cost_usd"] for each in variants.values()], _WIDTH - margin)
    places: dict[str, float] = {}
    for name in sorted(variants, key=lambda name: x_of(variants[name]["projected_cost_usd"])):
        if variants[name][summary["measure"]] is not None:  # variants of one price stand side by side
            places[name] = round(
                max([x_of(variants[name]["projected_cost_usd"]), *(x + _APART for x in places.values())]), 1
            )
    points: list[Point] = []
    for name, x in places.items():
        # A name begins beyond the bars that stand close by, and gives way to the names before it.
        label_x, y = x, y_of(variants[name][summary["measure"]])
        for other in places.values():
            label_x = other if 0 < other - label_x < 3 * _APART else label_x
        near = [point.label_y for point in points if point.label_x + _CHAR * len(point.label) > label_x]
        heights = (y + _LINE * step * side for step in range(2 * len(near) + 1) for side in (1, -1))
        label_y = next((h for h in heights if h > _TOP - 1 and all(abs(h - n) >= _LINE - 1 for n in near)), y)
        low, high = map(y_of, variants[name]["interval"])
        points.append(Point(name, x, y, low, high, short(name, _NAME_CHARS), label_x + 14, label_y))
    y_ticks = [(y_of(level), f"{100 * level:.4g}%") for level in levels]
    return CostChart(points, x_ticks, y_ticks, None if bar is None else y_of(bar), logarithmic)


def confusion_matrix(field: Mapping[str, Any]) -> ConfusionMatrix:
    figures = field["labels"]
    counts = {(each["expected"], each["answer"]): each["rows"] for each in field["confusions"]}
    counts |= {(name, name): round(each["recall"] * each["support"]) for name, each in figures.items()}
    labels = sorted(figures, key=in_natural_order)  # a database may have reordered the summary's keys
    columns = labels + [name for name in (OTHER, FAILED) if name not in figures and any(a == name for _, a in counts)]
    place = {name: number for number, name in enumerate(columns)}
    cells = [
        MatrixCell(place[truth], place[answer], rows, round(rows / figures[truth]["support"], 2))
        for (truth, answer), rows in counts.items()
        if rows
    ]
    size = 38 if len(labels) <= 10 else 24 if len(labels) <= 30 else 13
    char = 5.6 if size == 13 else _CHAR

    def margin(names: Sequence[str]) -> int:
        return round(34 + char * min(_NAME_CHARS + 1, max(map(len, names), default=0)))

    return ConfusionMatrix(labels, columns, cells, size, margin(labels), margin(columns))


def _cost_axis(
    costs: Sequence[float | None], right: float
) -> tuple[Callable[[float | None], float], list[tuple[float, str]], bool]:
    """Unknown prices have a place of their own, beyond the scale."""
    known, start = [cost for cost in costs if cost is not None], _LEFT + 30
    end = right - (130 if len(known) < len(costs) else 0)
    logarithmic = bool(known) and min(known) > 0 and max(known) > 20 * min(known)
    if logarithmic:
        ticks = [10.0**n for n in range(math.floor(math.log10(min(known))), math.ceil(math.log10(max(known))) + 1)]
    else:
        ticks = _round_steps(0, max(known)) if any(known) else [0.0] * bool(known)
    scale: Callable[[float], float] = math.log10 if logarithmic else float

    def x_of(cost: float | None) -> float:
        if len(ticks) < 2:
            return right if cost is None and known else (start + end) / 2
        if cost is None:
            return right
        return start + (end - start) * (scale(cost) - scale(ticks[0])) / (scale(ticks[-1]) - scale(ticks[0]))

    marked: list[float | None] = [*ticks, *[None] * (None in costs)]
    return x_of, [(round(x_of(cost), 1), dollars(cost).removesuffix(".00")) for cost in marked], logarithmic


def _round_steps(low: float, high: float) -> list[float]:
    rough = (high - low) / 6 or 0.01
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * times for times in (1, 2, 5, 10) if power * times >= rough)
    first = math.floor(low / step + 1e-9)
    return [round(n * step, 12) for n in range(first, max(first + 1, math.ceil(high / step - 1e-9)) + 1)]


STYLES = Path(__file__).with_name("templates") / "report.css"

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters.update(
    dollars=dollars, percent=percent, span=span, short=short, number="{:,}".format, counted=counted
)
_TEMPLATES.filters["figure"] = lambda value: f"{value:,.0f}" if abs(value) >= 1_000 else f"{value:.3g}"
_TEMPLATES.globals.update(cost_chart=cost_chart, confusion_matrix=confusion_matrix, cost_of_thousand=cost_of_thousand)
_TEMPLATES.globals.update(gate_in_words=gate_in_words, spent_in_words=spent_in_words, steps_in_words=steps_in_words)


def page(summary: Mapping[str, Any], wrong_rows: Sequence[WrongRow]) -> str:
    """A whole document, for a file."""
    return _TEMPLATES.get_template("page.html").render(report=fragment(summary, wrong_rows))


def fragment(summary: Mapping[str, Any], wrong_rows: Sequence[WrongRow]) -> str:
    """For `_repr_html_`. Its styles reach nothing outside it."""
    return f"<style>{STYLES.read_text('utf-8')}</style>{unstyled(summary, wrong_rows)}"


def unstyled(summary: Mapping[str, Any], wrong_rows: Sequence[WrongRow]) -> str:
    """For a page that links to STYLES."""
    return _TEMPLATES.get_template("report.html").render(summary=summary, wrong_rows=wrong_rows)
