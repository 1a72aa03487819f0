"""`airflow-llm spend`."""

from __future__ import annotations

import csv
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from airflow_provider_llm._cli.flags import place
from airflow_provider_llm._cli.terminal import aligned, printable
from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.contract.words import counted, dollars

_HEADINGS = {"dag_id": "DAG", "task_id": "Task", "model": "Model", "day": "Day (UTC)", "scope": "Scope"}
_FORMULA_STARTS = ("=", "+", "-", "@")


def register(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "Add up requests, tokens and dollars, and what reuse saved."
    parser = add_parser("spend", help=summary, description=f"{summary} Failed, stopped and purged runs count too.")
    parser.add_argument("--since", metavar="DATE", help="the first day that counts, in UTC, such as 2026-03-01")
    parser.add_argument("--until", metavar="DATE", help="the last day that counts, in UTC")
    parser.add_argument(
        "--by", default="dag,task,model,day", metavar="NAMES", help="any of scope,%(default)s (default: all but scope)"
    )
    parser.add_argument("--work-dir", type=place, metavar="FOLDER", help="default: Airflow's and this command line's")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--csv", action="store_true", help="print the rows as CSV")
    form.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(execute=execute)


def execute(arguments: Namespace) -> None:
    with redirect_stdout(sys.stderr):  # Airflow logs to stdout
        from airflow_provider_llm._calls.maintenance import spend

        report = spend(since=arguments.since, until=arguments.until, by=arguments.by, work_dir=arguments.work_dir)
    if arguments.json:
        print(json.dumps(report, indent=2))
    elif arguments.csv:
        columns = [*report["by"], *report["total"]]
        cells = ([_csv_cell(row[name]) for name in columns] for row in report["rows"])
        csv.writer(sys.stdout, lineterminator="\n").writerows([columns, *cells])
    else:
        print("\n\n".join(filter(None, [_table(report), _budgets(report), _in_flight(report)])))
    for problem in report["damaged"]:
        print(printable(problem), file=sys.stderr)
    if report["damaged"]:
        raise LLMError("The files named above could not be read, so the figures may be too low.")


def _csv_cell(value: object) -> object:
    if value is None:
        return "unknown"  # a spreadsheet would take an empty cell for zero
    if isinstance(value, float):
        return f"{value:.10f}".rstrip("0").rstrip(".")
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
    return value


def _budgets(report: dict[str, Any]) -> str:
    places = ["work_dir"] * (len(report["work_dirs"]) > 1)
    rows = [
        [
            budget["name"],
            budget["period"] or "all time",
            *(dollars(budget[name]) for name in ("usd", "spent_usd", "reserved_usd", "left_usd")),
            *(budget[name] for name in places),
        ]
        for budget in report["budgets"]
    ]
    return aligned([["Budget", "Period (UTC)", "Cap", "Spent", "Reserved", "Left", *places], *rows]) if rows else ""


def _in_flight(report: dict[str, Any]) -> str:
    if not (sent := report["in_flight"])["requests"]:
        return ""
    words = f"In flight{' outside these budgets' * bool(report['budgets'])}: {counted(sent['requests'], 'request')}"
    if sent["max_cost_usd"] is None:
        return f"{words}, with no known bound on the cost."
    others = f", apart from {sent['unpriced_requests']:,} with no known bound" * bool(sent["unpriced_requests"])
    return f"{words}, costing at most {dollars(sent['max_cost_usd'])}{others}."


def _table(report: dict[str, Any]) -> str:
    def amount(known: float | None, unpriced: int) -> str:
        return "unknown" if known is None else dollars(known) + (" + unknown" if unpriced else "")

    def figures(row: dict[str, Any]) -> list[str]:
        counts = [f"{row[name]:,}" for name in ("requests", "input_tokens", "output_tokens")]
        cost = amount(row["cost_usd"], row["unpriced_requests"])
        saved = amount(row["saved_usd"], row["unpriced_reused"])
        return [*counts, cost, f"{row['reused']:,}", saved]

    by, total = report["by"], report["total"]
    if not report["rows"]:
        dates = "".join(f" {word} {report[word]}" for word in ("since", "until") if report[word])
        return f"No spend is recorded in {printable(' and '.join(report['work_dirs']))}{dates}."
    headings = [*map(_HEADINGS.get, by), "Requests", "Tokens in", "Tokens out", "Cost", "Reused", "Saved"]
    rows = ([*(row[name] for name in by), *figures(row)] for row in report["rows"])
    lines = [aligned([headings, *rows, ["Total", *[""] * (len(by) - 1), *figures(total)]])]
    if total["unpriced_requests"]:
        requests = counted(total["unpriced_requests"], "request")
        lines.append(f"The total cost leaves out {requests} whose price is unknown.")
    if total["unpriced_reused"]:
        reused = counted(total["unpriced_reused"], "reused row")
        lines.append(f"The total saving leaves out {reused} whose price is unknown.")
    if total["doubtful_usd"]:
        lines.append(f"Calls that brought no answer may have been billed up to {dollars(total['doubtful_usd'])} more.")
    return "\n".join(lines)
