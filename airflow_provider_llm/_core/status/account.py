"""What a run sent, cost and saved, from its ledger's state, as figures and in words. No I/O."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from datetime import UTC, date, datetime
from typing import Any, NamedTuple, TypedDict

from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.contract.words import caching_in_words, counted, dollars
from airflow_provider_llm._core.ledger.events import LabelAgreement, Part, Planned, Prediction, Totals
from airflow_provider_llm._core.ledger.state import Pass, State
from airflow_provider_llm._core.planning.packs import USUAL_ENTRY_TOKENS

# By part id: when an open part last saved answers, and what they add up to.
Uncollected = Mapping[str, tuple[float, Totals]]

LAST_STAGE = "answers"  # the name of a job's own run among the `stages` of its receipt
SUMMED_COUNTS = ("sent", "resent", "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


class RunFigures(TypedDict):
    """Under the receipt's keys. They are of the current pass, except that `run_cost_usd` and `doubtful_usd` are of all.

    An amount that is not known is None.
    """

    model: str
    sent: int
    resent: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost_usd: float | None
    run_cost_usd: float | None
    doubtful_usd: float | None
    cache_saved_usd: float | None
    prediction: dict[str, Any] | None  # None without min_agreement
    packing: dict[str, Any] | None  # None without rows_per_request


@dataclass(frozen=True)
class Figures:
    """What adds up over days and runs, as the spend archive stores it.

    Dollars are those that are known. The `unpriced` counts say what they leave out.
    """

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float = 0.0
    unpriced_requests: int = 0
    doubtful_usd: float = 0.0  # the most that calls which brought no answer may have been billed
    reused: int = 0
    saved_usd: float = 0.0
    unpriced_reused: int = 0
    predicted: int = 0
    prediction_saved_usd: float = 0.0
    unpriced_predicted: int = 0

    @classmethod
    def sum(cls, some: Iterable[Figures]) -> Figures:
        listed = [cls(), *some]
        sums: dict[str, Any] = {f.name: round(sum(getattr(one, f.name) for one in listed), 10) for f in fields(cls)}
        return cls(**sums)

    @property
    def whole_cost_usd(self) -> float | None:
        return None if self.unpriced_requests else self.cost_usd


class Entry(NamedTuple):
    pass_id: str
    model: str
    day: date  # of the record, in UTC
    figures: Figures


def account(state: State, uncollected: Uncollected | None = None) -> list[Entry]:
    """By pass and day. Every total is a sum of these."""
    grouped: dict[tuple[str, str, date], list[Figures]] = defaultdict(list)
    for owner, at, figures in (*_purchases(state, uncollected or {}), *_savings(state)):
        if figures != Figures():
            grouped[owner.id, model_named(owner.planned), datetime.fromtimestamp(at, UTC).date()].append(figures)
    return [Entry(*key, Figures.sum(some)) for key, some in grouped.items()]


def figures_of(state: State, entries: list[Entry]) -> RunFigures:
    """`entries` are the state's account."""
    current, priced = state.current, _is_priced(state.current)
    run, own = Figures.sum(entry.figures for entry in entries), _of_pass(entries, current)
    collected = state.collected(current)
    return RunFigures(
        model=model_named(current.planned),
        sent=state.sent,
        resent=sum(part.outcomes for part in state.parts.values() if part.owner is current and part.part.round > 1),
        input_tokens=own.input_tokens,
        output_tokens=own.output_tokens,
        cache_read_tokens=sum(done.totals.cache_read_tokens for _, done in collected),
        cache_write_tokens=sum(done.totals.cache_write_tokens for _, done in collected),
        cost_usd=cost_of(entries, current),
        run_cost_usd=run.whole_cost_usd if priced else None,
        doubtful_usd=run.doubtful_usd if priced else None,
        cache_saved_usd=round(sum(done.totals.cache_saved_usd for _, done in collected), 10) if priced else None,
        prediction=_prediction(state, current),
        packing=_packing(current),
    )


def cost_of(entries: list[Entry], owner: Pass) -> float | None:
    return _of_pass(entries, owner).whole_cost_usd if _is_priced(owner) else None


def _of_pass(entries: list[Entry], owner: Pass) -> Figures:
    return Figures.sum(entry.figures for entry in entries if entry.pass_id == owner.id)


def _is_priced(owner: Pass) -> bool:
    return owner.planned.tariff.live is not None


def model_named(planned: Planned) -> str:
    """As a job's `model` takes it."""
    return f"{planned.settings.target.service}:{planned.settings.target.model}"


def _purchases(state: State, uncollected: Uncollected) -> Iterator[tuple[Pass, float, Figures]]:
    for part in state.parts.values():
        at = part.closed_at or (part.intent.at if part.intent else part.owner.started_at)
        yield part.owner, at, Figures(doubtful_usd=part.doubtful_usd)
        if bought := (at, part.collected.totals) if part.collected else uncollected.get(part.part.id):
            yield part.owner, bought[0], _bought(bought[1])


def _bought(totals: Totals) -> Figures:
    requests = sum(totals.counts.values())
    return Figures(
        requests=requests,
        input_tokens=totals.input_tokens,
        output_tokens=totals.output_tokens,
        cost_usd=totals.cost_usd or 0.0,
        unpriced_requests=requests if totals.cost_usd is None else 0,
    )


def _savings(state: State) -> Iterator[tuple[Pass, float, Figures]]:
    """Each receipt speaks for the whole table, so a later one counts only for what it adds."""
    counted_rows, counted_usd = 0, 0.0
    for owner in state.passes:
        if made := _predictions_made(owner):
            worth = _prediction_saved_usd(state, made.predicted_requests)
            at, rows = owner.ended_at or owner.attached_at, made.predicted_rows
            unpriced = rows if worth is None else 0
            yield owner, at, Figures(predicted=rows, prediction_saved_usd=worth or 0.0, unpriced_predicted=unpriced)
        if owner.receipt and (more := (owner.saved_rows or 0) - counted_rows) > 0:
            # The earlier stages have ledgers of their own.
            usd = owner.receipt.get("stages", {}).get(LAST_STAGE, owner.receipt).get("saved_usd")
            more_usd = max(0.0, (usd or 0.0) - counted_usd)
            unpriced = more if usd is None else 0
            yield owner, owner.ended_at, Figures(reused=more, saved_usd=more_usd, unpriced_reused=unpriced)
            counted_rows, counted_usd = counted_rows + more, counted_usd + more_usd


def standing_prediction(state: State) -> dict[str, Any] | None:
    """A try that only reuses what an earlier one predicted has no findings of its own, so that one's stand."""
    current = state.current.planned
    same = (
        owner
        for owner in reversed(state.passes)
        if (owner.planned.plan.fingerprint, owner.planned.settings) == (current.plan.fingerprint, current.settings)
    )
    reports = (_prediction(state, owner) for owner in same if owner.policy.reuse)
    return next((one for one in reports if one and one["counted_rows"]), _prediction(state, state.current))


def _prediction(state: State, owner: Pass) -> dict[str, Any] | None:
    if owner.policy.min_agreement is None:
        return None
    reports = (opened.prediction for opened in reversed(owner.rounds) if opened.prediction)
    report = next(reports, Prediction(counted_rows=0, rounds=0))
    made = _predictions_made(owner)
    return {
        "min_agreement": owner.policy.min_agreement,
        **report.model_dump(),
        "saved_usd": _prediction_saved_usd(state, made.predicted_requests) if made else 0.0,
        "vanishing": [label.model_dump() for label in report.by_label if _is_vanishing(label)],
    }


def _packing(owner: Pass) -> dict[str, Any] | None:
    """The saving is after what it cost to ask again."""
    if owner.policy.rows_per_request == 1:
        return None
    bought = [(part, part.collected.totals) for turn in owner.turns for part in turn.parts if part.collected]
    first = [(part, totals) for part, totals in bought if part.part.round == 1]
    again = [(part, totals) for part, totals in bought if part.part.round > 1 and not part.part.repair]
    saved = total([packing_saved_usd(owner.planned, part.part, totals.input_tokens) for part, totals in first])
    extra = total([totals.cost_usd for _, totals in again])
    return {
        "rows_per_request": owner.policy.rows_per_request,
        "packs": sum(round(part.part.packs * part.outcomes / part.part.requests) for part, _ in bought),
        "asked_again": sum(part.outcomes for part, _ in again if not part.part.packs),
        "saved_usd": None if saved is None or extra is None else round(saved - extra, 10),
    }


def packing_together(runs: Iterable[Mapping[str, Any]]) -> dict[str, Any] | None:
    """Each step of a fallback has packs of its own, or none."""
    if not (each := [run["packing"] for run in runs if run["packing"]]):
        return None
    return {
        "rows_per_request": max(one["rows_per_request"] for one in each),
        **{name: sum(one[name] for one in each) for name in ("packs", "asked_again")},
        "saved_usd": total([one["saved_usd"] for one in each]),
    }


def packing_saved_usd(planned: Planned, part: Part, input_tokens: int) -> float | None:
    """What the part's rows would have cost more alone, where its packs took that many tokens."""
    if (price := planned.tariff.expected(live=part.live, flex=planned.settings.generation.flex)) is None:
        return None
    spared, rate = input_tokens * (part.tokens_alone / part.tokens - 1), price.rates[0]
    return (spared * rate.input - part.requests * USUAL_ENTRY_TOKENS * rate.output * bool(input_tokens)) / 1e6


def packing_in_words(receipt: Mapping[str, Any]) -> str:
    """Empty where no pack was sent."""
    if not (made := receipt.get("packing")) or not made["packs"]:
        return ""
    worth = "" if made["saved_usd"] is None else f", which {caching_in_words(made['saved_usd'])}"
    return (
        f"{counted(made['packs'], 'pack')} of up to {made['rows_per_request']} rows{worth}. "
        f"{counted(made['asked_again'], 'row was', 'rows were')} asked again alone"
    )


def _predictions_made(owner: Pass) -> Prediction | None:
    return next((opened.prediction for opened in owner.rounds if opened.predicted_file), None)


def _prediction_saved_usd(state: State, requests: int) -> float | None:
    """At the mean cost of what the run bought: in jobs, if it made any, since the rest would have gone that way."""
    first = [(part, _bought(done.totals)) for part, done in state.collected() if part.round == 1]
    bought = Figures.sum([figures for part, figures in first if not part.live] or [figures for _, figures in first])
    cost = bought.whole_cost_usd
    return None if cost is None or not bought.requests else round(cost / bought.requests * requests, 10)


def _is_vanishing(label: LabelAgreement) -> bool:
    return label.rows - label.agreed > max(1, label.agreed)


def cache_use(receipt: Mapping[str, Any]) -> str:
    """In words. Empty where the prompt cache played no part."""
    read, written = receipt.get("cache_read_tokens") or 0, receipt.get("cache_write_tokens") or 0
    if not (read or written):
        return ""
    worth = "" if (saved := receipt.get("cache_saved_usd")) is None else f", which {caching_in_words(saved)}"
    return f"{counted(read, 'token')} read, {written:,} written{worth}"


def steps_in_words(receipt: Mapping[str, Any]) -> list[str]:
    """A sentence for each step of a fallback."""
    return [
        f"{step['model']} answered {step['counts']['ok']:,} of {counted(step['rows'], 'row')}"
        f"{' before it went down' * step['down']}: {_bought_in_words(step)}."
        for step in receipt.get("steps", ())
    ]


def stages_in_words(receipt: Mapping[str, Any]) -> dict[str, str]:
    """A sentence for each level of a job with groups, by its title."""
    words = {}
    for name, stage in receipt.get("stages", {}).items():
        title, unit = ("Last level", "group") if name == LAST_STAGE else (name.capitalize(), "part")
        asked = counted(stage["rows"] - stage["counts"]["skipped"], unit)
        words[title] = f"{stage['counts']['ok']:,} of {asked} answered: {_bought_in_words(stage)}."
    return words


def _bought_in_words(run: Mapping[str, Any]) -> str:
    cost = "an unknown amount" if run["cost_usd"] is None else dollars(run["cost_usd"])
    return f"{counted(run['sent'] + run['resent'], 'request')}, costing {cost}"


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
    is_packed = receipt.get("steps", [receipt])[0].get("packing")
    whose = "the answer that the model gives in a pack" if is_packed else "the model's answer"
    return f"{words}. With 95% confidence, at least {made['bound']:.1%} of the new rows hold {whose}"


def vanishing_in_words(receipt: Mapping[str, Any]) -> str:
    labels = (receipt.get("prediction") or {}).get("vanishing") or ()
    listed = ", ".join(f"{one['field']}={one['label']} ({one['agreed']} of {one['rows']} kept)" for one in labels[:10])
    return listed and (
        f"In the sample, the classifier lost most rows of these labels: {listed}. Too few of their rows were "
        "sampled to tell that from chance. If they matter, raise min_agreement or leave it out."
    )
