"""A receipt in words."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from airflow_provider_llm._cli.terminal import printable
from airflow_provider_llm._core.contract.words import cost_in_words, counted, dollars
from airflow_provider_llm._core.status.account import cache_use, packing_in_words, prediction_in_words, steps_in_words

_TABLE_COUNTS = {
    **{name: name for name in ("unchanged", "added", "rewritten", "deleted")},
    "left": "left as others changed them",
    "remembered_failures": "had failed before",
}


def summary(receipt: Mapping[str, Any], leave_out: Collection[str] = ()) -> str:
    lines = _estimate(receipt) if "estimate" in receipt else _outcome(receipt)
    shown = {name: value for name, value in lines.items() if value and name not in leave_out}
    return "\n".join(f"{name + ':':<8} {printable(value)}" for name, value in shown.items())


def _outcome(receipt: Mapping[str, Any]) -> dict[str, str]:
    counts = ", ".join(f"{count:,} {status}" for status, count in receipt["counts"].items() if count)
    resent = f", {receipt['resent']:,} sent again" if receipt["resent"] else ""
    return {
        "Rows": f"{receipt['rows']:,}" + (f" ({counts})" if counts else ""),
        "Answers": f"{receipt['sent']:,} sent{resent}, {receipt['reused']:,} reused",
        "Tokens": f"{receipt['input_tokens']:,} in, {receipt['output_tokens']:,} out",
        "Cost": dollars(receipt["cost_usd"]),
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
        "Rows": f"{receipt['rows']:,}",
        "Answers": f"{estimate['to_send']:,} to send, {receipt['reused']:,} reused",
        "Tokens": f"about {estimate['input_tokens']:,} in",
        "Cost": cost_in_words(estimate["expected_cost_usd"], estimate["max_cost_usd"]),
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
