"""Every row counts once in its group's answer, and a change buys only the path above it."""

import random
import re
import time
from collections import Counter

import pyarrow as pa
import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_provider_llm import forget, run_table
from airflow_provider_llm._core.groups.borders import parts
from airflow_provider_llm.testing import Reply
from tests.core.run.test_budgets import balance
from tests.harness import MINUTE, execute, fire
from tests.memory_service import MemoryService

GROUP = {"by": "shop", "prompt": "What did {{ group.shop }} sell in all?", "max_chars": 300}
SUMS = {"group": GROUP, "output_type": int, "prompt": "Sold {{ row.n }} today."}


def add_up(call):
    total = sum(map(int, re.findall(r"\d+", call.prompt)))
    return str(total) if call.schema else f"In all, {total}."


def sales(**shops):
    return [{"shop": shop, "n": n, "who": f"{shop}{n}"} for shop, count in shops.items() for n in range(count)]


def answers(memory):
    return {row["shop"]: (row["rows"], row["answer"]) for row in memory.rows}


@pytest.fixture(autouse=True)
def adding(memory):
    memory.service.respond = add_up


@pytest.mark.parametrize("deferrable", [False, True])
def test_each_group_has_one_row_whose_dollars_are_those_of_all_its_levels(memory, deferrable):
    memory.service.job_seconds = 0.03
    receipt = memory.run(sales(big=1_500, small=3), deferrable=deferrable, **SUMS)
    assert answers(memory) == {"big": (1_500, sum(range(1_500))), "small": (3, 3)}
    assert list(memory.rows[0])[:3] == ["shop", "rows", "answer"]
    bill = memory.service.bill
    assert (receipt["rows"], receipt["sent"], receipt["input_tokens"]) == (2, bill.total, bill.input_tokens)
    assert sum(memory.column("answer_input_tokens")) == bill.input_tokens
    assert sum(memory.column("answer_cost_usd")) == pytest.approx(receipt["cost_usd"])
    assert [len(stage["jobs"]) for stage in receipt["stages"].values()][:2] == [1, 0]
    assert max(map(len, bill.answers)) <= 300
    assert not list(memory.work_dir.glob("runs/**/*.parquet"))


def test_a_group_that_fits_is_one_request_and_a_null_is_a_group(memory):
    rows = [*sales(a=4), {"shop": None, "n": 7}, {"shop": None, "n": None}, {"shop": "empty", "n": None}]
    memory.run(rows, deferrable=True, **SUMS)
    assert (answers(memory), memory.service.bill.total) == ({"a": (4, 6), "empty": (1, None), None: (2, 7)}, 2)
    assert memory.column("answer_status") == ["ok", "skipped", "ok"]


@pytest.mark.parametrize(
    ("prompt", "shown"),
    [
        ("{{ row.who }} sold {{ row.n }}", "(none) sold 5"),
        ("{{ row.who | upper }} sold {{ row.n }}{% if row.who %}!{% endif %}", '(NONE) sold 5"'),
        ("{{ row.who | default('Someone') }} sold {{ row.n }}", "Someone sold 5"),
        (lambda row: f"{row['who'].strip()} sold {row['n']}", "(none) sold 5"),
    ],
)
@pytest.mark.parametrize("other", [{"who": None}, {}])
def test_a_null_does_not_drop_the_rest_of_its_row(memory, prompt, shown, other):
    memory.run([{"shop": "a", "who": "x", "n": 2}, {"shop": "a", "n": 5} | other], **SUMS | {"prompt": prompt})
    assert answers(memory) == {"a": (2, 7)}
    assert shown in next(iter(memory.service.bill.answers))


def test_a_row_that_cannot_be_shown_without_its_null_fails_the_group(memory):
    rows = [{"shop": "a", "n": 2, "by": {"name": "x"}}, {"shop": "a", "n": 5, "by": {"name": None}}]
    memory.run(rows, max_failed_fraction=1, **SUMS | {"prompt": "{{ row.by.name }} sold {{ row.n }}"})
    assert memory.column("answer_status") == ["error"]
    assert "row 2: The prompt needs a default" in memory.rows[0]["answer_error"]


def test_a_question_can_test_for_the_group_of_nulls(memory):
    question = "{% if group.shop %}Named{% else %}Of {{ group.shop }}{% endif %}?"
    memory.run([{"shop": None, "n": 1}], **SUMS | {"group": GROUP | {"prompt": question}})
    assert next(iter(memory.service.bill.answers)).startswith("Of (none)?")


def test_a_new_order_and_a_few_changes_buy_only_their_paths(memory):
    rows, job = sales(big=3_000), SUMS | {"group": GROUP | {"max_chars": 1_000}}
    first = memory.run(rows, **job)
    memory.next_day()
    rows = random.Random(0).sample([*rows[2:], {"shop": "big", "n": 9_999}], 2_999)
    assert memory.run(rows, **job)["sent"] <= 4 * len(first["stages"]) < first["sent"] / 5
    assert answers(memory) == {"big": (2_999, sum(row["n"] for row in rows))}


def test_order_by_and_the_chunks_of_a_text_keep_their_order(memory):
    memory.service.respond = lambda call: " ".join(re.findall(r"\d+", call.prompt))
    group = {"by": "shop", "prompt": "List them."}
    memory.run(sales(a=30)[::-1], prompt="{{ row.n }}", group=group | {"order_by": "n"})
    assert memory.column("answer") == [" ".join(map(str, range(30)))]
    texts = [" ".join(map(str, range(start, start + 30))) for start in (100, 200)]
    for order in (1, -1):
        memory.next_day()
        rows = [{"shop": "a", "text": text} for text in texts[::order]]
        receipt = memory.run(rows, group=group, source_options={"split": {"max_chars": 10}})
        assert memory.column("answer")[0] in (" ".join(texts), " ".join(texts[::-1]))
    assert receipt["sent"] == 0


def test_a_failed_part_stops_only_its_group_and_says_which(memory):
    memory.service.respond = lambda call: Reply(finish="refusal") if "Sold 77 " in call.prompt else add_up(call)
    with pytest.raises(AirflowException, match="1 of 2 rows failed"):
        memory.run(sales(bad=100, good=50), **SUMS)
    assert answers(memory) == {"bad": (100, None), "good": (50, sum(range(50)))}
    assert re.match(r"1 of the group's \d+ parts in level 1 failed.*refused", memory.column("answer_error")[0])


def test_a_fallback_covers_every_level(memory, monkeypatch):
    MemoryService(time.time, add_up).install(monkeypatch, "dear")
    memory.service.respond = lambda call: (
        add_up(call) if len(call.prompt) % 2 and not call.schema else Reply(finish="refusal")
    )
    memory.run(sales(big=500), fallback=[{"model": "dear:large"}], deferrable=True, **SUMS)
    assert (answers(memory), memory.column("answer_model")) == ({"big": (500, sum(range(500)))}, ["large"])


def test_a_row_that_is_too_long_names_split_and_buys_nothing_for_its_group(memory):
    rows = [{"shop": "a", "text": "1"}, {"shop": "a", "text": "x" * 301}]
    with pytest.raises(AirflowException, match=r"row 2: .*split"):
        memory.run(rows, group=GROUP)
    assert (memory.column("answer_status"), memory.service.bill.total) == (["error"], 0)


def test_notes_that_do_not_shrink_stop_their_group(memory):
    memory.service.respond = lambda call: call.prompt[:220]
    memory.run(sales(big=100), max_failed_fraction=1, **SUMS)
    assert "no shorter" in memory.column("answer_error")[0]
    assert all("The rows" in prompt for prompt in memory.service.bill.answers)


def test_forget_reaches_every_note_that_a_row_went_into(memory):
    receipt = memory.run(sales(big=500, small=3), subject_column="who", **SUMS)
    report = forget(["big250"], work_dir=memory.work_dir)
    assert (report["complete"], report["answers"]) == (True, len(receipt["stages"]))
    memory.next_day()
    assert memory.run(sales(big=500, small=3), subject_column="who", **SUMS)["sent"] == len(receipt["stages"])


def test_forget_finds_a_subject_in_a_run_that_is_still_at_work(memory):
    memory.service.hold()
    execute(memory.task(sales(big=100), subject_column="who", deferrable=True, **SUMS), memory.ti)
    report = forget([row["who"] for row in sales(big=100)], work_dir=memory.work_dir)
    assert (report["complete"], report["not_found"], len(report["under_way"])) == (False, [], 1)


def test_a_wake_up_does_not_read_the_source_again_and_a_clear_buys_nothing_twice(memory):
    memory.service.hold()
    for _ in range(2):
        memory.ti.clear()
        deferred = execute(memory.task(sales(big=300), deferrable=True, **SUMS), memory.ti)
    memory.service.release()
    execute(memory.task([], deferrable=True, **SUMS), memory.ti, fire(deferred.trigger))
    assert (answers(memory), memory.billed_twice()) == ({"big": (300, sum(range(300)))}, 0)


def test_batch_until_counts_from_the_first_level(memory):
    memory.service.hold()
    memory.let_a_minute_pass(after_polls=2)
    memory.run(sales(big=300), mode="batch", batch_until=MINUTE, **SUMS)
    assert (answers(memory), len(memory.service.jobs)) == ({"big": (300, sum(range(300)))}, 1)


def test_the_estimate_and_the_cap_cover_all_levels(memory):
    memory.run(sales(other=300), **SUMS)
    memory.next_day()
    estimate = memory.run(sales(big=1_000), estimate_only=True, **SUMS)["estimate"]
    first = estimate["levels"]["first"]["to_send"]
    with pytest.raises(AirflowFailException, match="max_requests"):
        memory.run(sales(big=1_000), max_requests=first, **SUMS)
    memory.next_day()
    assert estimate["to_send"] == pytest.approx(first + memory.run(sales(big=1_000), **SUMS)["sent"], rel=0.15)


# A token of input costs a cent, and one of output a dollar. So a bound is close to its bill.
PRICED = SUMS | {"prices": {"input": 1e4, "output": 1e6}, "max_tokens": 6}


def cost_of_all_levels(memory, **changes):
    """Also leaves answers whose length is known. The rows of the test differ, and are as long."""
    rows = [row | {"shop": row["shop"].upper()} for row in shops()]
    receipt = memory.run(rows, **PRICED | changes)
    memory.next_day()
    memory.service.operations.clear()
    return receipt["cost_usd"], next(iter(receipt["stages"].values()))["cost_usd"]


def shops():
    return sales(big=600, **{f"small{letter}": 3 for letter in "abcdefghij"})


@pytest.mark.parametrize(("mode", "cap"), [("auto", "max_cost_usd"), ("batch", "budget"), ("live", "max_cost_usd")])
def test_levels_that_together_pass_the_cap_are_refused_with_nothing_sent(memory, caplog, mode, cap):
    whole, first = cost_of_all_levels(memory, mode=mode)
    estimate = memory.run(shops(), estimate_only=True, mode=mode, **PRICED)["estimate"]
    assert estimate["expected_cost_usd"] == pytest.approx(whole, rel=0.2)
    usd = estimate["levels"]["first"]["expected_cost_usd"] * 1.1
    assert first < usd < whole
    job = PRICED | {"mode": mode, cap: usd if cap == "max_cost_usd" else {"name": "team", "usd": usd}}
    memory.run(shops(), estimate_only=True, **job)
    assert "A real run would be refused" in caplog.text
    with pytest.raises(AirflowFailException, match=r"Nothing was sent.* the levels that follow about"):
        memory.run(shops(), **job)
    assert not memory.service.operations


@pytest.mark.parametrize(("mode", "knows_length"), [("auto", False), ("batch", True), ("live", False)])
def test_levels_that_together_fit_the_cap_finish(memory, mode, knows_length):
    whole, _ = cost_of_all_levels(memory, mode=mode, reuse_scope=None if knows_length else "other")
    receipt = memory.run(shops(), max_cost_usd=1.25 * whole, mode=mode, deferrable=True, **PRICED)
    assert (receipt["counts"]["ok"], receipt["cost_usd"]) == (11, pytest.approx(whole, rel=0.1))


def test_a_few_notes_find_out_whether_all_levels_fit(memory):
    whole, first = cost_of_all_levels(memory, mode="batch", reuse_scope="other")
    before, usd = memory.service.bill.total, (whole + first) / 2
    with pytest.raises(AirflowFailException, match=r"Nothing more was sent.* the levels that follow about"):
        memory.run(shops(), max_cost_usd=usd, mode="batch", deferrable=True, **PRICED)
    assert 0 < memory.service.bill.total - before <= 3


def test_a_level_under_way_keeps_the_cost_of_all_levels_reserved(memory):
    whole, _ = cost_of_all_levels(memory, mode="batch")
    memory.service.hold()
    job = PRICED | {"max_tokens": 4, "mode": "batch", "budget": {"name": "team", "usd": 10 * whole}}
    execute(memory.task(shops(), deferrable=True, **job), memory.ti)
    assert [hold.expected_usd for hold in balance(memory).holds] == [pytest.approx(whole, rel=0.2)]


def test_stored_notes_and_answers_do_not_count_against_the_cap(memory):
    whole = memory.run(shops(), **PRICED)["cost_usd"]
    memory.next_day()
    assert memory.run([*shops(), {"shop": "big", "n": 7}], max_cost_usd=whole / 8, **PRICED)["counts"]["ok"] == 11


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"min_agreement": 0.9, "output_type": bool}, "min_agreement"),
        ({"rows_per_request": 5}, "rows_per_request"),
        ({"incremental": True}, "incremental"),
        ({"fallback": [{"prompt": "{{ row.n }}"}]}, "prompt in a fallback"),
        ({"group": {"by": "shop"}}, "prompt"),
        ({"group": GROUP | {"by": "absent"}}, "absent"),
        ({"group": GROUP | {"prompt": "{{ group.n }}"}}, "'n'"),
        ({"group": GROUP | {"prompt": "{group.shop}"}}, "double braces"),
        ({"group": GROUP | {"max_chars": 10}}, "max_chars"),
        ({"output_column": "shop"}, "output_column"),
        ({"destination": __file__ + "/out"}, "destination"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(memory, changes, message):
    with pytest.raises(AirflowFailException, match=message):
        memory.run(sales(big=100), **SUMS | changes)
    assert not memory.service.operations


@pytest.mark.parametrize("question", [lambda group: f"Sum {'ab'[int(group.shop[0])]}", "Sum {{ group.shop[1] }}"])
def test_a_question_that_raises_costs_its_group_and_quotes_nothing(memory, question):
    rows = [row | {"shop": shop} for shop in ("0x", "Z") for row in sales(big=100)]
    memory.run(rows, max_failed_fraction=1, **SUMS | {"group": GROUP | {"prompt": question}})
    assert answers(memory) == {"0x": (100, sum(range(100))), "Z": (100, None)}
    assert "raised" in memory.rows[1]["answer_error"]
    assert "Z" not in memory.rows[1]["answer_error"]


def test_a_question_sees_only_the_groups_columns(memory):
    with pytest.raises(AirflowFailException, match="see only the columns of `by`"):
        memory.run(sales(a=1), **SUMS | {"group": GROUP | {"prompt": "Sum {{ row.n }}"}})


def test_a_source_with_no_rows_gives_a_table_with_none(memory):
    assert memory.run([], **SUMS)["rows"] == 0
    assert memory.run(pa.table({"shop": ["a"], "n": [1]})[:0], **SUMS)["rows"] == 0


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 10), st.integers(0, 5)), min_size=1), st.integers(10, 40))
def test_parts_fit_and_cover_each_item_once(items, room):
    sizes, ranks = map(list, zip(*items, strict=True))
    found = list(parts(sizes, ranks, room))
    assert [place for part in found for place in part] == list(range(len(items)))
    assert all(part and sum(sizes[place] for place in part) <= room for part in found)


@settings(max_examples=12, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.integers(1, 400), min_size=1, max_size=4), st.integers(1, 500), st.integers(200, 600), st.integers())
def test_every_answer_is_its_true_sum_or_says_that_it_failed(tmp_path_factory, monkeypatch, sizes, values, most, seed):
    chance = random.Random(seed)
    rows = [
        {"shop": "abcd"[shop], "n": chance.randrange(values)} for shop, size in enumerate(sizes) for _ in range(size)
    ]
    chance.shuffle(rows)
    refused = set()

    def unreliable(call):
        if chance.random() < 0.01:
            refused.add(call.prompt.split()[2])
            return Reply(finish="refusal")
        return Reply(error=500) if call.attempt == 1 and chance.random() < 0.1 else add_up(call)

    job = SUMS | {"group": GROUP | {"max_chars": most}, "work_dir": tmp_path_factory.mktemp("work")}
    service = MemoryService(time.time, unreliable).install(monkeypatch)
    table = run_table(rows, model=service.model, max_failed_fraction=1, **job).to_arrow().to_pylist()
    sums = Counter()
    for row in rows:
        sums[row["shop"]] += row["n"]
    assert [(row["shop"], row["rows"], row["answer"], row["answer_status"] == "ok") for row in table] == [
        (shop, size, None if shop in refused else sums[shop], shop not in refused)
        for shop, size in zip("abcd", sizes, strict=False)
    ]


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("setting", ["by", "order_by", "prompt"])
def test_a_missing_column_is_reported_with_what_names_it(memory, in_file, setting):
    (file := memory.folder / "sales.csv").write_text("shop,n\na,1\n")
    changes = {"prompt": "{{ row.town }}"} if setting == "prompt" else {"group": GROUP | {setting: ["shop", "town"]}}
    user = "the prompt" if setting == "prompt" else f"the group's `{setting}`"
    with pytest.raises(AirflowFailException, match=f"no column 'town', which {user} uses. Its columns are: 'shop'"):
        memory.run(str(file) if in_file else sales(a=1), **SUMS | changes)
