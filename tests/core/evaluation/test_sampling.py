"""Which rows an evaluation draws."""

import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_llm._core.evaluation.sample import draw
from airflow_provider_llm._core.sources import SourceOptions, open_source
from airflow_provider_llm._core.sources.own_values import without_own
from airflow_provider_llm._core.storage.scratch import scratch_folder

ROW = st.fixed_dictionaries(
    {"text": st.sampled_from("abcdef"), "id": st.integers(0, 3), "label": st.sampled_from("xy")}
)


def drawn(rows, size, seed=0, expected="label", asked=("text",)):
    with scratch_folder() as scratch:
        source = open_source(rows, needed=(), scratch=scratch, options=SourceOptions())
        return without_own(draw(source, asked, expected, size, seed, None, scratch).batch.table).to_pylist()


@settings(max_examples=25)
@given(st.lists(ROW, min_size=1, max_size=30), st.integers(1, 30), st.integers(), st.randoms())
def test_a_larger_sample_of_a_reordered_source_holds_the_smaller(rows, size, seed, chance):
    small, whole = drawn(rows, size, seed), drawn(iter(chance.sample(rows, len(rows))), 100, seed)
    assert small == whole[:size]
    assert Counter(frozenset(row.items()) for row in whole) == Counter(frozenset(row.items()) for row in rows)


@settings(max_examples=15)
@given(st.lists(ROW, min_size=1, max_size=30), st.integers(1, 10))
def test_labels_and_notes_do_not_change_which_prompts_are_drawn(rows, size):
    before = drawn([{"text": row["text"]} for row in rows], size, expected=None)
    assert [row["text"] for row in drawn(rows, size)] == [row["text"] for row in before]


def test_a_repeated_row_is_drawn_as_often_as_it_occurs():
    rows = [{"text": "thanks", "label": "xy"[n < 500]} for n in range(2000)]
    rows += [{"text": f"ticket {n}", "label": "z"} for n in range(2000)]
    random.Random(0).shuffle(rows)
    counts = Counter(row["label"] for row in drawn(rows, 800))
    assert all(abs(counts[label] - share) < 40 for label, share in {"x": 300, "y": 100, "z": 400}.items())


def test_only_labelled_rows_are_drawn_and_the_seed_matters():
    rows = [{"text": f"t{n}", "label": [None, " ", "x"][n % 3]} for n in range(90)]
    assert [row["label"] for row in drawn(rows, 50)] == ["x"] * 30
    assert drawn(rows, 5, seed=1) != drawn(rows, 5, seed=2)


def test_with_no_columns_known_an_empty_one_leaves_no_trace():
    rows = [{"text": f"t{n}", "label": None} for n in range(50)]
    filled = [row | {"label": "x"} for row in rows]
    texts = [[row["text"] for row in drawn(*case, asked=())] for case in ((rows, 9, 0, None), (filled, 9))]
    assert texts[0] == texts[1]
