"""An evaluation's findings in words that need no statistics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider_llm._core.contract.words import counted, dollars
from airflow_provider_llm._core.evaluation.statistics import PairedTest
from airflow_provider_llm._core.sources.files.csv import AGREE_COLUMN

Summary = Mapping[str, Any]


def percent(share: float | None) -> str:
    return "none" if share is None else f"{share:.1%}"


def span(interval: Sequence[float]) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}"


def cost_of_thousand(summary: Summary, name: str) -> float | None:
    whole = summary["variants"][name]["projected_cost_usd"]
    return None if whole is None else 1_000 * whole / summary["rows"]


def steps_in_words(variant: Mapping[str, Any]) -> str:
    """Empty for a variant with no fallback."""
    steps = variant.get("steps", ())
    return ", then ".join(f"{step['model']} answered {step['answered']:,} of {step['rows']:,}" for step in steps)


def comparison_in_words(compared: PairedTest | None, leader: str, measure: str, variants: int) -> str:
    if compared is None:
        if variants == 1:
            return "The only variant."
        return "None is more accurate on this sample." if measure == "accuracy" else "The others are compared with it."
    if measure == "agreement":
        if compared.within_margin:
            return f"Shown to agree with {leader} on at least 97% of rows."
        if not compared.differs:
            return f"The sample is too small to tell whether it agrees with {leader} on 97% of rows."
        return f"Differs from {leader}, on up to {percent(compared.behind_at_most)} of rows."
    if compared.differs:
        close = ", but by at most 3 rows in 100" if compared.within_margin else ": the gap is too wide to be luck"
        return f"Really less accurate than {leader}{close}."
    if compared.within_margin:
        return f"No real difference from {leader}: at worst it gets 3 more rows in 100 wrong."
    return (
        f"The sample is too small to tell it from {leader}. "
        f"It may be as good, or get up to {100 * compared.behind_at_most:.1f} more rows in 100 wrong."
    )


def gate_in_words(variant: Mapping[str, Any], required: float) -> str:
    needed, floor = f"the {100 * required:g}% that min_accuracy requires", percent(variant["at_least"])
    if variant["passes"]:
        return f"Meets {needed}, even if this sample was a lucky one."
    if variant["accuracy"] > required:
        return f"Not shown to meet {needed}: if this sample was a lucky one, it may get only {floor} of all rows right."
    return f"Does not meet {needed}."


def partly_labelled(labelled: int, rows: int, columns: Sequence[str]) -> str:
    start = f"Only {labelled:,} of {counted(rows, 'row')} {'is' if labelled == 1 else 'are'} labelled"
    if AGREE_COLUMN in columns:
        return f"{start}. The sheet has its hardest rows first, and those alone understate accuracy. Label all of it."
    return (
        f"{start}, and the sample is drawn from those. Unless they were picked at random, the rest may differ: "
        "the hardest rows alone understate accuracy."
    )


def conclusion(summary: Summary, good: Sequence[str]) -> str:
    """The winner, the reason and the cost. `good` are the variants that are shown to be good enough."""
    if (best := summary["best"]) is None:
        return _why_none_is_best(summary)
    sentences = [_quality(summary), _choice(summary, [name for name in good if name != best])]
    if (usd := cost_of_thousand(summary, best)) is None:
        sentences.append("Its price is not known: give it as prices.")
    else:
        sentences.append(f"With {best}, 1,000 rows cost about {dollars(usd)}.")
    if summary["measure"] == "agreement":
        sentences.append("With no labels, nothing here says whether the answers are right.")
    return " ".join(filter(None, sentences))


def _quality(summary: Summary) -> str:
    best, leader, variants = summary["best"], summary["compared_with"], summary["variants"]
    if summary["measure"] == "agreement":
        if len(variants) == 1:
            return f"{best} is the only variant."
        if best == leader:
            return f"{best} stays, as the variant that the others are compared with."
        return f"{best} is shown to give the same answer as {leader} on at least 97% of rows."
    accuracy = variants[best]["accuracy"]
    score = f"got {percent(accuracy)} of the sample right"
    if (required := summary["min_accuracy"]) is not None:
        return f"{best} {score}, which safely meets the {100 * required:g}% that is required."
    if len(variants) == 1:
        return f"{best} is the only variant. It {score}."
    if best != leader:
        return f"{best} {score}. At worst it gets 3 more rows in 100 wrong than {leader}, the most accurate."
    is_tied = sum(each["accuracy"] == accuracy for each in variants.values()) > 1
    return f"{best} is {'as accurate as any' if is_tied else 'the most accurate'}: it {score}."


def _choice(summary: Summary, rivals: Sequence[str]) -> str:
    """Why the best was taken over the others that are good enough. No price is compared with an unknown one."""
    costs = {name: each["projected_cost_usd"] for name, each in summary["variants"].items()}
    if not rivals:
        return "No other variant is shown to be good enough." if len(costs) > 1 else ""
    unpriced = [name for name in rivals if costs[name] is None]
    if not unpriced:
        is_tied = costs[summary["best"]] in (costs[name] for name in rivals)
        enough = f"the {len(rivals) + 1} variants that are good enough"
        return f"Of {enough}, none costs less." if is_tied else f"It is the cheapest of {enough}."
    priced = [name for name in rivals if name not in unpriced]
    verb, has = ("is", "has") if len(unpriced) == 1 else ("are", "have")
    unknown = f"{', '.join(unpriced)} {verb} good enough too, but {has} no known price and may cost less."
    return f"It costs no more than {', '.join(priced)}. {unknown}" if priced else unknown


def _why_none_is_best(summary: Summary) -> str:
    leader, required = summary["compared_with"], summary.get("min_accuracy")
    top = summary["variants"][leader]
    if summary["measure"] == "agreement":
        return f"There is no agreement to measure, since {leader} answered no row."
    if not top["accuracy"]:
        return "No variant got any row right, so none is best. Check the labels, and the rows that failed."
    found = (
        f"No variant is shown to be above min_accuracy={required:g}. "
        f"The most accurate, {leader}, got {percent(top['accuracy'])} of the sample right."
    )
    if top["accuracy"] <= required:
        return found
    return f"{found} The sample is too small to tell whether that was luck: a larger one may show that it was not."


def terminal_table(summary: Summary) -> str:
    """The table, each variant's verdict and the conclusion. The summary's warnings are left to the caller."""
    measure, variants = summary["measure"], summary["variants"]
    lines = [["Variant", measure.capitalize(), "Likely range", "Failed", "1,000 rows", "All rows"]]
    for name, each in variants.items():
        figures = [percent(each[measure]), span(each["interval"]), f"{each['failed']:,}"]
        costs = [dollars(cost_of_thousand(summary, name)), dollars(each["projected_cost_usd"])]
        lines.append([name + (" (best)" if name == summary["best"] else ""), *figures, *costs])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in lines]
    verdicts = [f"{name}: {each['verdict']}" for name, each in variants.items() if each["comparison"]]
    steps = [f"{name}: {words}." for name, each in variants.items() if (words := steps_in_words(each))]
    heading = f"A sample of {summary['sample']:,} from {counted(summary['rows'], 'row')}. {spent_in_words(summary)}"
    return "\n".join([heading, "", *table, "", *steps, *verdicts, summary["conclusion"]])


def spent_in_words(summary: Summary) -> str:
    costs = [each["cost_usd"] for each in summary["variants"].values()]
    known = sum(filter(None, costs))
    if None in costs and not known:
        return "What it cost to evaluate is unknown."
    return f"It cost {'at least ' if None in costs else ''}{dollars(known)} to evaluate."
