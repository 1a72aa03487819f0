"""What min_agreement did in a piece of work, from its ledger's state. No I/O."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_provider_llm._core.contract.prices import dollars, total
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.ledger.events import LabelAgreement, Prediction
from airflow_provider_llm._core.ledger.state import Pass, State


def prediction_of(state: State, owner: Pass) -> dict[str, Any] | None:
    """As the receipt gives it. None without min_agreement."""
    if owner.policy.min_agreement is None:
        return None
    reports = (opened.prediction for opened in reversed(owner.rounds) if opened.prediction)
    report = next(reports, Prediction(counted_rows=0, rounds=0))
    return {
        "min_agreement": owner.policy.min_agreement,
        **report.model_dump(),
        "saved_usd": saved_usd(state, made.predicted_requests) if (made := predictions_made(owner)) else 0.0,
        "vanishing": [label.model_dump() for label in report.by_label if _is_vanishing(label)],
    }


def predictions_made(owner: Pass) -> Prediction | None:
    return next((opened.prediction for opened in owner.rounds if opened.predicted_file), None)


def saved_usd(state: State, requests: int) -> float | None:
    """At the mean cost of what the run bought: in jobs, if it made any, since the rest would have gone that way."""
    first_tries = [(part, done.totals) for part, done in state.collected() if part.round == 1]
    bought = [totals for part, totals in first_tries if not part.live] or [totals for _, totals in first_tries]
    cost, count = total([totals.cost_usd for totals in bought]), sum(sum(t.counts.values()) for t in bought)
    return None if cost is None or not count else round(cost / count * requests, 10)


def _is_vanishing(label: LabelAgreement) -> bool:
    return label.rows - label.agreed > max(1, label.agreed)


def prediction_in_words(receipt: Mapping[str, Any]) -> str:
    """Empty where this run predicted nothing and had no reason to say why."""
    if not (made := receipt.get("prediction")):
        return ""
    if not made["counted_rows"]:
        earlier = f"no new row. The earlier predictions were made under a bound of {made['bound']:.1%} agreement"
        return earlier if made["bound"] < 1 else ""
    if made["unused"]:
        return f"no row, since {made['unused']}"
    words = f"{made['predicted_rows']:,} of {counted(made['counted_rows'], 'new row')}"
    if made["saved_usd"]:
        words += f", which saved about {dollars(made['saved_usd'])}"
    if made["sample_rows"]:
        words += f". The classifier agreed on {made['sample_agreement']:.1%} of a sample of {made['sample_rows']:,}"
    return f"{words}. With 95% confidence, at least {made['bound']:.1%} of the new rows hold the model's answer"


def vanishing_in_words(receipt: Mapping[str, Any]) -> str:
    labels = (receipt.get("prediction") or {}).get("vanishing") or ()
    listed = ", ".join(f"{one['field']}={one['label']} ({one['agreed']} of {one['rows']} kept)" for one in labels[:10])
    return listed and (
        f"In the sample, the classifier lost most rows of these labels: {listed}. Too few of their rows were "
        "sampled to tell that from chance. If they matter, raise min_agreement or leave it out."
    )
