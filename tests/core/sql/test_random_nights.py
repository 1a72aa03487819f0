"""Whatever the nights before were like, a quiet one leaves the table that a full run would.

LLM_NIGHT_SEEDS is the number of histories for each case.
"""

import os
import random
from itertools import count, product

import pytest

from tests.core.sql.nights import LASTING, PASSING, all_modes, everywhere
from tests.crashes import Crasher

SEEDS = range(int(os.environ.get("LLM_NIGHT_SEEDS", "1")))
NIGHTS = 8
WORDS = ["first", "second", "third"]  # with which a prompt begins
COMPARED = "id, text, answer, answer_status, answer_error"


class History:
    """What the user did, kept apart from the database."""

    def __init__(self, night, crasher, chance, job):
        self.night, self.crasher, self.chance, self.job, self.into = night, crasher, chance, job, job["into"]
        self.numbers, self.days, self.word, self.running = count(), count(), "first", []
        self.texts = {id_: f"text {id_}" for id_ in range(1, 7)}
        self.reviews = {}
        self.corrections = {}  # by id: the person's answer, and ours that it replaced
        self.disturbed = set()  # corrected rows for which we may have had another answer since
        night.fill(*self.texts.values())
        self.theirs = night.theirs()
        night.run(**self.tonight())

    def tonight(self):
        day = next(self.days) if self.chance.random() < 0.7 else None
        return self.job | {"prompt": self.word + " {{ row.text }}", "max_failed_fraction": 1, "day": day}

    def right_answer(self, id_):
        return None if "bad" in self.texts[id_] else f"echo: {self.word} {self.texts[id_]}"

    def new_text(self, id_):
        self.texts[id_] = f"{self.chance.choice(['good'] * 4 + ['bad'])} {next(self.numbers)}"
        self.disturbed.add(id_)
        return self.texts[id_]

    def add(self):
        """It may have the key of a row that was deleted."""
        id_ = self.chance.choice([n for n in range(1, 10 + len(self.texts)) if n not in self.texts | self.reviews][:3])
        self.night.add(id_, self.new_text(id_))

    def edit(self):
        id_ = self.chance.choice(list(self.texts))
        self.night.edit(id_, self.new_text(id_), "NULL" if self.chance.random() < 0.2 else None)

    def delete(self):
        if len(self.texts) > 2:
            id_ = self.chance.choice(list(self.texts))
            del self.texts[id_]
            self.night.delete(id_)

    def correct(self, *, reviewed=False):
        """A person corrects only an answer that is up to date."""
        answers = dict(self.night.read(table=self.into))
        ids = [id_ for id_ in self.texts if answers.get(id_) and answers[id_] == self.right_answer(id_)]
        if ids:
            id_, mine = self.chance.choice(ids), f"mine {next(self.numbers)}"
            self.night.correct(id_, mine, self.into, reviewed=reviewed)
            if reviewed:
                self.reviews[id_] = mine
            else:
                self.corrections[id_] = (mine, answers[id_])
                self.disturbed = self.disturbed | {id_} if self.running else self.disturbed - {id_}

    def review(self):
        self.correct(reviewed=True)

    def change_prompt(self):
        self.word = self.chance.choice(WORDS)
        self.disturbed.update(self.corrections)

    def day(self):
        self.check_theirs()
        deeds = [self.add, self.edit, self.edit, self.delete, self.correct, self.review, self.change_prompt]
        for deed in self.chance.choices(deeds, k=3):
            deed()
        self.theirs = self.night.theirs()

    def check_theirs(self):
        assert self.night.theirs() == self.theirs
        rows = {id_: rest for id_, *rest in self.night.read("id, answer, answer_status", self.into)}
        assert all(rows[id_] == [mine, "reviewed"] for id_, mine in self.reviews.items() if id_ in self.texts)

    def weather(self, failing):
        """Sets the share of requests that fail for a passing reason."""
        for word, text in product(WORDS, self.texts.values()):
            prompt = f"{word} {text}"
            self.night.replies.pop(prompt, None)
            if "bad" in text:
                self.night.replies[prompt] = LASTING
            elif self.chance.random() < failing:
                self.night.replies[prompt] = PASSING

    def plain(self):
        self.night.run(**self.tonight())

    def killed(self):
        if not self.crasher.survives(self.plain, self.chance.randint(1, 40)):
            self.running.append(self.night.retry)
            self.day()
            self.weather(0)
            self.running.pop()()

    def overlapping(self):
        self.running.append(self.night.start(**self.tonight()))

    def finish_one(self):
        self.running.pop(self.chance.randrange(len(self.running)))()


@everywhere
@all_modes
@pytest.mark.parametrize(
    "table", [{"into": "triage"}, {"into": "triage", "delete_missing": True}, {"into": "tickets"}], ids=str
)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_quiet_night_sets_everything_right(night, monkeypatch, mode, table, seed):
    chance = random.Random(f"{seed} {night.dialect} {mode} {table}")
    history = History(night, Crasher(monkeypatch, night.service.model), chance, mode | table)
    for _ in range(NIGHTS):
        history.day()
        history.weather(chance.choice([0, 0.3]))
        chance.choice([history.plain, history.killed, history.overlapping])()
        if history.running and chance.random() < 0.3:
            history.day()
            history.finish_one()
    while history.running:
        history.finish_one()
    history.weather(0)
    history.plain()
    history.check_theirs()

    night.run(into="whole", task_id="whole", prompt=history.tonight()["prompt"], max_failed_fraction=1)
    whole = night.read(COMPARED, "whole")
    kept = {row[0]: row for row in night.read(COMPARED, history.into)}
    assert [row[:3] for row in whole] == [
        (n, text, history.right_answer(n)) for n, text in sorted(history.texts.items())
    ]
    if table == {"into": "triage"}:
        assert set(kept) >= {*history.texts, *range(1, 7)}
    else:
        assert set(kept) == set(history.texts)
    for row in whole:
        id_, text, answer = row[:3]
        mine, replaced = history.corrections.get(id_, (None, None))
        if id_ in history.reviews:
            assert kept[id_][1:4] == (text, history.reviews[id_], "reviewed")
        elif mine and id_ not in history.disturbed:
            assert kept[id_][1:3] == (text, mine)
        elif mine and answer in (replaced, None):
            assert kept[id_][1:3] in ((text, mine), (text, answer))
        else:
            assert kept[id_] == row

    receipt = night.run(**history.tonight())
    assert (night.asked, receipt["added"], receipt["rewritten"], receipt["deleted"]) == ([], 0, 0, 0)
    assert receipt["rows"] == (0 if mode else len(whole))
