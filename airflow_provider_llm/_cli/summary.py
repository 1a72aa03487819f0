"""A receipt in words."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from airflow_provider_llm._cli.terminal import printable
from airflow_provider_llm._core.contract.words import cost_in_words, counted, dollars
from airflow_provider_llm._core.status.account import (
    cache_use,
    packing_in_words,
    prediction_in_words,
    stages_in_words,
    steps_in_words,
)

_TABLE_COUNTS = {
    **{name: name for name in ("unchanged", "added", "rewritten", "deleted")},
    "left": "left as others changed them",
    "remembered_failures": "had failed before",
}

_LEVELS = {
    "first": ("Level 1", "{} for notes on the parts of large groups"),
    "upper": ("Above", "about {} to combine those notes"),
    "groups_that_fit": ("Whole", "{} for the groups that fit one"),
}


def summary(receipt: Mapping[str, Any], leave_out: Collection[str] = ()) -> str:
    lines = _estimate(receipt) if "estimate" in receipt else _outcome(receipt)
    shown = {name: value for name, value in lines.items() if value and name not in leave_out}
    return "\n".join(f"{name + ':':<8} {printable(value)}" for name, value in shown.items())


def _outcome(receipt: Mapping[str, Any]) -> dict[str, str]:
    counts = ", ".join(f"{count:,} {status}" for status, count in receipt["counts"].items() if count)
    resent = f", {receipt['resent']:,} sent again" if receipt["resent"] else ""
    return {
        "Groups" if "stages" in receipt else "Rows": f"{receipt['rows']:,}" + (f" ({counts})" if counts else ""),
        "Answers": f"{receipt['sent']:,} sent{resent}, {receipt['reused']:,} reused",
        "Tokens": f"{receipt['input_tokens']:,} in, {receipt['output_tokens']:,} out",
        "Cost": dollars(receipt["cost_usd"]),
        **stages_in_words(receipt),
        **{f"Step {number}": words for number, words in enumerate(steps_in_words(receipt), 1)},
        "Saved": f"{dollars(saved)} by reuse" if (saved := receipt.get("saved_usd")) else "",
        "Predicted": prediction_in_words(receipt),
        "Packs": packing_in_words(receipt),
        "Cache": cache_use(receipt),
        "Jobs": ", ".join(receipt["jobs"]),
        "Table": ", ".join(f"{receipt[key]:,} {words}" for key, words in _TABLE_COUNTS.items() if receipt.get(key)),
        "Output": receipt["destination"],
    }


def _estimate(receipt: Mapping[str, Any]) -> dict[str, str]:
    estimate = receipt["estimate"]
    return {
        "Groups" if "levels" in estimate else "Rows": f"{receipt['rows']:,}",
        "Answers": f"{estimate['to_send']:,} to send, {receipt['reused']:,} reused",
        "Tokens": f"about {estimate['input_tokens']:,} in",
        "Cost": cost_in_words(estimate["expected_cost_usd"], estimate["max_cost_usd"]),
        **{
            _LEVELS[name][0]: f"{_LEVELS[name][1].format(counted(level['to_send'], 'request'))}: "
            f"{cost_in_words(level['expected_cost_usd'], level['max_cost_usd'])}"
            for name, level in estimate.get("levels", {}).items()
            if level["to_send"]
        },
        **{
            f"Step {number}": f"if every row failed until then, {counted(step['to_send'], 'request')} to "
            f"{step['model']}: {cost_in_words(step['expected_cost_usd'], step['max_cost_usd'])}"
            for number, step in enumerate(estimate.get("steps", ())[1:], 2)
        },
        "Packs": estimate.get("packing", ""),
        "Waves": estimate.get("pacing", ""),
        "Basis": estimate["expected_from"],
        "Output": "none: this is an estimate",
    }
