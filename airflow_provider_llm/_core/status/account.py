"""What a piece of work cost, from its ledger's state. No I/O."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

from airflow_provider_llm._core.contract.prices import caching_in_words, dollars, total
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.ledger.events import LabelAgreement, Prediction, Totals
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


@dataclass(frozen=True)
class Figures:
    """Dollars are those that are known. The two `unpriced` counts say what they leave out."""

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


def account(state: State, uncollected: Mapping[str, tuple[float, Totals]] | None = None) -> list[Entry]:
    """`uncollected` gives, by part id, when an open part last saved answers and what they add up to."""
    grouped: dict[tuple[str, str, date], list[Figures]] = defaultdict(list)
    for owner, at, figures in (*_purchases(state, uncollected or {}), *_savings(state)):
        if figures != Figures():
            grouped[owner.id, model_of(owner), datetime.fromtimestamp(at, UTC).date()].append(figures)
    return [Entry(*key, Figures.sum(some)) for key, some in grouped.items()]


def of_pass(entries: Iterable[Entry], owner: Pass | None = None) -> Figures:
    """Of all passes, if none is named."""
    return Figures.sum(entry.figures for entry in entries if owner is None or entry.pass_id == owner.id)


class CacheUse(NamedTuple):
    read_tokens: int
    write_tokens: int
    saved_usd: float | None

    @classmethod
    def of(cls, state: State, owner: Pass) -> CacheUse:
        totals = [collected.totals for _, collected in state.collected(owner)]
        saved = round(sum(t.cache_saved_usd for t in totals), 10) if is_priced(owner) else None
        return cls(sum(t.cache_read_tokens for t in totals), sum(t.cache_write_tokens for t in totals), saved)

    def in_words(self) -> str:
        """Empty where the prompt cache played no part."""
        if not (self.read_tokens or self.write_tokens):
            return ""
        worth = "" if self.saved_usd is None else f", which {caching_in_words(self.saved_usd)}"
        return f"{counted(self.read_tokens, 'token')} read, {self.write_tokens:,} written{worth}"


def is_priced(owner: Pass) -> bool:
    return owner.planned.tariff.live is not None


def model_of(owner: Pass) -> str:
    target = owner.planned.settings.target
    return f"{target.service}:{target.model}"


def _purchases(state: State, uncollected: Mapping[str, tuple[float, Totals]]) -> Iterator[tuple[Pass, float, Figures]]:
    for part in state.parts.values():
        at = part.closed_at or (part.claim.at if part.claim else part.owner.started_at)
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
    counted_rows, counted_usd, bought = 0, 0.0, 0
    for owner in state.passes:
        if made := predictions_made(owner):
            worth = saved_usd(state, made.predicted_requests) or 0.0
            at = owner.ended_at or owner.attached_at
            yield owner, at, Figures(predicted=made.predicted_rows, prediction_saved_usd=worth)
        if owner.receipt:
            # Format version 1 recorded no saving, nor which of the reused rows the run itself had bought.
            rows = owner.receipt.get("reused", 0) - bought if owner.saved_rows is None else owner.saved_rows
            if (more := rows - counted_rows) > 0:
                usd = owner.receipt.get("saved_usd")
                more_usd = max(0.0, (usd or 0.0) - counted_usd)
                unpriced = more if usd is None else 0
                yield owner, owner.ended_at, Figures(reused=more, saved_usd=more_usd, unpriced_reused=unpriced)
                counted_rows, counted_usd = rows, counted_usd + more_usd
        bought += sum(collected.totals.counts.get("ok", 0) for _, collected in state.collected(owner))
