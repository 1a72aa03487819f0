import random

import pytest
from scipy.stats import binomtest
from sklearn.metrics import precision_recall_fscore_support

from airflow_provider_llm._core.evaluation.statistics import choose, largest_lead, mcnemar, wilson
from tests.core.evaluation.metrics.answers import Ticket, judged, variant


def wrong_on(rows, of=500):
    return [row not in rows for row in range(of)]


@pytest.mark.parametrize(("some", "rest"), [(0, 1), (1, 0), (3, 3), (5, 17), (465, 35), (4_000, 4_200)])
def test_the_interval_and_the_test_equal_scipys(some, rest):
    test = binomtest(some, some + rest)
    assert wilson(some, some + rest) == pytest.approx(tuple(test.proportion_ci(method="wilson")))
    assert mcnemar(some, rest) == pytest.approx(test.pvalue)


def test_with_no_losses_the_largest_lead_is_wilsons():
    assert largest_lead(0, 0, 200, 0.025) == pytest.approx(wilson(0, 200)[1])
    assert largest_lead(9, 0, 200, 0.025) == pytest.approx(wilson(9, 200)[1])
    assert largest_lead(200, 0, 200, 0.025) == 1


@pytest.mark.parametrize("seed", range(5))
def test_figures_by_label_equal_scikit_learns(seed):
    draw = random.Random(seed)
    labels, answers = draw.choices("abz", k=40), draw.choices(["a", "c", "b" if seed % 2 else "a", None], k=40)
    only = judged({"label": labels}, "label", only=variant(answers)).summary["variants"]["only"]
    ours = only["fields"]["answer"]["labels"]
    theirs = precision_recall_fscore_support(labels, [a or "" for a in answers], labels=list("abcz"), zero_division=0)
    for name, column in zip(("precision", "recall", "f1", "support"), theirs, strict=True):
        assert [ours[label][name] for label in "abcz"] == pytest.approx(list(column))
    assert only["accuracy"] == sum(map(str.__eq__, labels, map(str, answers))) / 40
    assert only["failed"] == answers.count(None)


def test_the_commonest_confusion_comes_first():
    only = judged({"label": list("abbbc")}, "label", only=variant([None, "c", "c", "b", "c"])).summary["variants"]
    assert only["only"]["fields"]["answer"]["confusions"] == [
        {"expected": "b", "answer": "c", "rows": 2},
        {"expected": "a", "answer": "(failed)", "rows": 1},
    ]


def test_numbers_have_an_error():
    answers = variant([Ticket(amount=13), Ticket(amount=16), Ticket(amount=5), None], Ticket)
    summary = judged({"label": ["10", "20", "5", "1"]}, {"amount": "label"}, only=answers).summary
    field = summary["variants"]["only"]["fields"]["amount"]
    names = ("accuracy", "mean_absolute_error", "mean_error", "root_mean_squared_error")
    assert [field[name] for name in names] == pytest.approx([0.25, 7 / 3, -1 / 3, (25 / 3) ** 0.5])


@pytest.mark.parametrize(
    ("wrong", "costs", "min_accuracy", "best"),
    [
        ((10, 12, 100), (9, 5, 1), None, "b"),
        ((10, 22, 100), (9, 5, 1), None, "a"),  # 2.4 points behind, but not shown to be within 3
        ((10, 12, 12), (9, None, 10), None, "a"),
        ((10, 12, 12), (None, None, 10), None, "c"),
        ((12, 10, 11), (None, None, None), None, "b"),
        ((10, 10, 10), (2, 0, 1), None, "b"),
        ((10, 30, 45), (9, 5, 1), 0.9, "b"),  # 91% is above the bar, and its interval is not
        ((10, 30, 45), (9, None, 1), 0.9, "a"),
        ((10, 30, 45), (9, 5, 1), 0.97, None),
    ],
)
def test_best_is_the_cheapest_that_is_shown_to_be_good_enough(wrong, costs, min_accuracy, best):
    right = {name: wrong_on(range(count)) for name, count in zip("abc", wrong, strict=True)}
    assert choose(right, dict(zip("abc", costs, strict=True)), min_accuracy).best == best


def test_many_variants_do_not_pass_or_differ_by_luck():
    draw, passed, differed = random.Random(0), 0, 0
    for _ in range(200):
        right = {str(name): [draw.random() < 0.8 for _ in range(150)] for name in range(10)}
        choice = choose(right, dict.fromkeys(right), 0.8)
        passed += choice.best is not None
        differed += any(each.differs for each in choice.comparisons.values())
    assert max(passed, differed) <= 10


def test_a_small_sample_says_that_it_cannot_tell():
    verdict = judged({"label": ["a"] * 10}, "label", 0.9, large=variant("a" * 10), small=variant("a" * 8 + "bb"))
    assert "too small to tell" in verdict.summary["variants"]["small"]["verdict"]
    assert "too small to tell" in str(verdict.failure)
    clear = judged({"label": ["a"] * 40}, "label", 0.9, large=variant("a" * 40), small=variant("ab" * 20))
    assert "Really less accurate" in clear.summary["variants"]["small"]["verdict"]
    assert (clear.summary["best"], clear.failure) == ("large", None)
