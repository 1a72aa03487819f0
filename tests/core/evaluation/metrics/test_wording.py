"""What someone who knows no statistics is told."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_llm._core.evaluation.report import page
from airflow_provider_llm._core.evaluation.wording import terminal_table
from tests.core.evaluation.metrics.answers import judged, variant
from tests.tab import words


def concluded(costs, expected="label", min_accuracy=None):
    variants = {name: variant("a" * 200, cost=cost) for name, cost in zip("xyz", costs, strict=False)}
    return judged({"label": ["a"] * 200}, expected, min_accuracy, **variants).summary


@settings(max_examples=25, deadline=None)
@given(
    st.lists(st.sampled_from([None, 0, 1, 2]), min_size=2, max_size=3),
    st.sampled_from([(None, None), ("label", None), ("label", 0.5)]),
)
def test_only_a_known_price_below_all_other_known_prices_is_called_the_cheapest(costs, rule):
    summary = concluded(costs, *rule)
    is_cheapest = None not in costs and costs.count(min(costs)) == 1
    assert ("cheap" in summary["conclusion"]) == is_cheapest
    assert ("no known price" in summary["conclusion"]) == (None in costs)


def test_the_winner_the_reason_and_the_cost_of_a_thousand_rows_come_first():
    text = words(page(concluded([3, 0.5, None], min_accuracy=0.9), []).rpartition("</style>")[2])
    assert text.startswith(
        "Best: y y got 100.0% of the sample right, which safely meets the 90% that is required. "
        "It costs no more than x. z is good enough too, but has no known price and may cost less. "
        "With y, 1,000 rows cost about $2.50."
    )
    assert "$15.00 $3.00" in text
    assert "unknown unknown" in text


@pytest.mark.parametrize(
    ("right", "said"),
    [(40, "Meets the 80% that"), (35, "Not shown to meet the 80% that"), (30, "Does not meet the 80% that")],
)
def test_the_gate_is_named_by_its_own_figure(right, said):
    verdict = judged({"label": ["a"] * 40}, "label", 0.8, only=variant("a" * right + "b" * (40 - right)))
    text = words(page(verdict.summary, []))
    assert (said in text, "at least" in text) == (True, False)


@pytest.mark.parametrize(
    ("costs", "said"), [((1, 2), "cost $3.00"), ((1, None), "at least $1.00"), ((0, None), "unknown")]
)
def test_what_the_evaluation_cost_leaves_out_no_unknown_price(costs, said):
    summary = concluded([1, 1])
    for each, cost in zip(summary["variants"].values(), costs, strict=True):
        each["cost_usd"] = cost
    assert said in terminal_table(summary).splitlines()[0]
