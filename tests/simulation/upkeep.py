"""People who purge and forget, and the checks that they delete all that they promise and nothing else."""

import re
from dataclasses import dataclass
from random import Random

from airflow_provider_llm._core.maintenance.forget import forget
from airflow_provider_llm._core.maintenance.purge import purge
from airflow_provider_llm._core.planning.subjects import subject_hash
from tests.simulation.scenario import MAX_DRIFT
from tests.simulation.scheduler import SimulatedClock

LEFT_BEHIND = "a worker that had been given up, or a write that was held up, left a copy in a run's folder"
DEAD_CALL = "a call died without a word or left a job, and forget reports that it must wait for it"

_SUBJECTS = ("ann", "bob", "cy")


@dataclass
class Purge:
    process: object
    started_at: float
    age: float


@dataclass
class Erasure:
    process: object
    started_at: float
    subject: str
    report: object = None

    @property
    def complete(self):
        return self.report is not None and self.report.complete


class Upkeep:
    """It has random numbers of its own, so a seed in which it does nothing plays as it would without it."""

    def __init__(self, world):
        self._world, self._random = world, Random(f"upkeep {world.seed}")
        self._purges, self._erasures = [], []
        random, runs = self._random, len(world.scenario.runs)
        self._deeds = [
            (random.randint(8, 35 * runs), random.uniform(0, random.choice((0.1, 2, 20))), deed)
            for deed in random.choices(("forget", "forget", "purge"), k=random.choice((0, 0, 0, 0, 0, 0, 1, 2)))
        ]
        self.has_subjects = bool(self._deeds)

    def subject_of(self, run, text):
        """Mostly the same in every run. Otherwise two subjects share the request, or its row is nobody's."""
        random = Random(f"{self._world.seed} {run} {text}")
        return _SUBJECTS[int(text[1:]) % 3] if random.random() < 0.75 else random.choice((*_SUBJECTS, None))

    def prompt_people(self, changes):
        for after_changes, seconds, deed in self._deeds:
            if after_changes == changes:
                self._world.scheduler.after(seconds, lambda deed=deed: self._do(deed))

    def purge(self, process, age, on_end=None):
        world = self._world
        self._purges.append(Purge(process, world.scheduler.now, age))
        world.start(process, lambda: purge(world.work_dir, age, SimulatedClock(world.scheduler, process).now), on_end)

    def forget(self, process, subject, on_end=None):
        world, erasure = self._world, Erasure(process, self._world.scheduler.now, subject)

        def work():
            now = SimulatedClock(world.scheduler, process).now
            erasure.report = report = forget(world.work_dir, [subject_hash(subject)], now)
            world.scheduler.note(f"forgot {subject}: {report.complete=} {report.under_way} {report.damaged}")

        self._erasures.append(erasure)
        world.start(process, work, on_end)

    def finish_erasures(self, all_end):
        """Once the faults have stopped and the runs have succeeded, one more try must be enough."""
        for subject, last in {erasure.subject: erasure for erasure in self._erasures}.items():
            if not last.complete:
                self.forget(self._world.process("forget"), subject)
                succeeded = all_end() and all(task.state == "success" for task in self._world.tasks.values())
                if not succeeded or (last := self._erasures[-1]).complete:
                    continue
                if last.report and self._only_dead_calls_hinder(last.report):
                    self._world.excuse("erasure put off", DEAD_CALL)
                else:
                    self._world.violate("erasure", f"{subject} cannot be forgotten: {last.report}")

    def _only_dead_calls_hinder(self, report):
        """Once one of several calls has succeeded, nobody repeats the others, so their runs stay as they were left."""
        # By its folder, since a call that died before its first record has no other name.
        tasks = [self._world.tasks[re.search(r"/(run\d+)[^/]*$", run["folder"])[1]] for run in report.under_way]
        return tasks and not report.damaged and all(task.unfinished_calls for task in tasks)

    def check(self):
        for erasure in self._erasures:
            if erasure.complete:
                self._stays_erased(erasure)
        if self._purges or self._erasures:
            self._others_stay()

    def deleted(self, charge, before):
        """Whether a person had asked, by that time, for an erasure or a purge that covers the answer."""
        world = self._world
        subjects = {
            self.subject_of(task.name, charge.prompt)
            for task in world.tasks.values()
            if any(charge.prompt in table for table in task.tables)
        }
        for erasure in self._erasures:
            ended_at = erasure.process.ended_at or before
            if erasure.subject in subjects and erasure.started_at < before and charge.at <= ended_at:
                return True
        uses = [at for at, answers in world.outputs.successes if charge.answer in answers]
        for each in self._purges:
            last_use = max([charge.at, *(at for at in uses if at < each.started_at)])
            if each.started_at < before and last_use <= each.started_at - each.age + 2 * MAX_DRIFT:
                return True
        return False

    def _do(self, deed):
        world, random = self._world, self._random
        if not world.network.rate:
            return

        def run_again():  # which would show a lost answer, or one that has come back
            if world.network.rate and random.random() < 0.5:
                task = random.choice(list(world.tasks.values()))
                world.scheduler.note(f"DEED clear {task.name}")
                task.clear()

        process, what = world.process(deed), random.choice(_SUBJECTS if deed == "forget" else (0, 5, 20))
        world.scheduler.note(f"DEED {deed} {what}")
        getattr(self, deed)(process, what, run_again)
        if random.random() < 0.2:
            world.scheduler.after(random.uniform(0, 4), lambda: world.scheduler.end(process, killed=True))

    def _stays_erased(self, erasure):
        world, ended_at = self._world, erasure.process.ended_at
        for charge in world.charges:
            first_shown = world.outputs.first_shown
            runs = [run for run in world.tasks if first_shown.get((run, charge.answer), ended_at) < erasure.started_at]
            subjects = {self.subject_of(run, charge.prompt) for run in (charge.trip.process.task.name, *runs)}
            if charge.at >= erasure.started_at or erasure.subject not in subjects:
                continue
            for copy in world.copies.of(charge.answer):
                if copy.removed_at is not None and copy.removed_at <= ended_at:
                    continue
                if copy.path.startswith("work/runs/") and copy.written_at > erasure.started_at and copy.straggles:
                    world.excuse("erasure", LEFT_BEHIND)
                else:
                    world.violate("erasure", f"{charge.answer} of {erasure.subject} is in {copy.path}")
            if any(charge.answer in answers for at, answers in world.outputs.tries if at > ended_at):
                world.violate("erasure", f"{charge.answer} of {erasure.subject} reached a later output")

    def _others_stay(self):
        """Whether or not a later run happens to ask for them."""
        world = self._world
        delivered = set().union(*(answers for _, answers in world.outputs.successes))
        kept = {charge.prompt for charge in world.charges if world.copies.is_committed(charge.answer)}
        for charge in world.charges:
            if charge.answer in delivered and charge.prompt not in kept and not self.deleted(charge, float("inf")):
                world.violate("answer lost", f"{charge.answer} is on no cache")
