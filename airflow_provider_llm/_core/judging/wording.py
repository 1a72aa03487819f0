"""An evaluation's findings in plain words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider_llm._core.contract.prices import dollars
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.judging.choosing import Comparison
from airflow_provider_llm._core.sources.csv_guard import AGREE_COLUMN


def percent(share: float | None) -> str:
    return "none" if share is None else f"{share:.1%}"


def span(interval: Sequence[float]) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}"


def money(amount: float | None) -> str:
    return "unknown" if amount is None else dollars(amount)


def comparison_in_words(compared: Comparison | None, leader: str, measure: str, variants: int) -> str:
    if compared is None:
        if variants == 1:
            return "The only variant."
        return "The most accurate on this sample." if measure == "accuracy" else "The others are compared with it."
    if measure == "agreement":
        if compared.within_margin:
            return f"Shown to agree with {leader} on at least 97% of rows."
        if not compared.differs:
            return f"The sample is too small to tell whether it agrees with {leader} on 97% of rows."
        return f"Differs from {leader}, on up to {percent(compared.behind_at_most)} of rows."
    if compared.differs:
        close = ", but within 3 points" if compared.within_margin else ""
        chance = "p < 0.001" if compared.adjusted_p_value < 0.001 else f"p = {compared.adjusted_p_value:.3f}"
        return f"Really less accurate than {leader} ({chance}){close}."
    if compared.within_margin:
        return f"No real difference from {leader}: shown to be within 3 points."
    return (
        f"The sample is too small to tell it from {leader}. "
        f"It may be as good, or up to {100 * compared.behind_at_most:.1f} points worse."
    )


def partly_labelled(labelled: int, rows: int, columns: Sequence[str]) -> str:
    start = f"Only {labelled:,} of {counted(rows, 'row')} {'is' if labelled == 1 else 'are'} labelled"
    if AGREE_COLUMN in columns:
        return f"{start}. The sheet has its hardest rows first, and those alone understate accuracy. Label all of it."
    return (
        f"{start}, and the sample is drawn from those. Unless they were picked at random, the rest may differ: "
        "the hardest rows alone understate accuracy."
    )


def conclusion(summary: Mapping[str, Any]) -> str:
    best, leader, variants = summary["best"], summary["compared_with"], summary["variants"]
    if summary["measure"] == "agreement":
        if best is None:
            return f"There is no agreement to measure, since {leader} answered no row."
        caution = "With no labels, nothing here says whether the answers are right."
        if len(variants) == 1:
            return f"{best} is the only variant. {caution}"
        if best == leader:
            return f"No cheaper variant is shown to agree with {leader} on 97% of rows, so {leader} stays. {caution}"
        return f"{best} is the cheapest variant that is shown to agree with {leader} on 97% of rows. {caution}"
    if not variants[leader]["accuracy"]:
        return "No variant got any row right, so none is best. Check the labels, and the rows that failed."
    if (bar := summary["min_accuracy"]) is None:
        if len(variants) == 1:
            return f"{best} is the only variant, with an accuracy of {percent(variants[best]['accuracy'])}."
        if best == leader:
            return f"{best} is the most accurate, and no cheaper variant is shown to be within 3 points of it."
        return f"{best} is the cheapest variant that is shown to be within 3 points of the most accurate, {leader}."
    if best is not None:
        return f"{best} is the cheapest variant whose accuracy is shown to be above min_accuracy={bar:g}."
    top = variants[leader]
    allowing = f", allowing for {len(variants)} variants" if len(variants) > 2 else ""
    advice = " The sample is too small to tell: a larger one may show it." if top["accuracy"] > bar else ""
    return (
        f"No variant is shown to be above min_accuracy={bar:g}. The most accurate, {leader}, has "
        f"{percent(top['accuracy'])}, which may be as low as {percent(top['at_least'])}{allowing}.{advice}"
    )
