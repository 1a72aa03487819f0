"""One seed, from its first try to its verdict."""

import re
import traceback
from collections import Counter
from dataclasses import dataclass, replace
from itertools import count
from random import Random

from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.storage.locations import Location
from tests.simulation import scenario
from tests.simulation.copies import Copies
from tests.simulation.money import Audit
from tests.simulation.network import Network
from tests.simulation.outputs import Outputs
from tests.simulation.scheduler import Process, Scheduler
from tests.simulation.seams import sealed
from tests.simulation.service import Habits, Service
from tests.simulation.storage import Storage, StorageDown
from tests.simulation.tasks import Task
from tests.simulation.upkeep import Upkeep

_LONGEST_STALL = 140.0
_SECONDS_TO_END = 1_500.0  # far short of the default deadline, which would end any wait


@dataclass
class Verdict:
    violations: list  # (property, what happened)
    excuses: Counter  # by (property, limit)
    history: list


def simulate(seed, given=None, direct=lambda world: None):
    """`given` is a scenario in place of the seed's own, and `direct` may schedule deeds in it."""
    world = World(seed, given)
    direct(world)
    with sealed(world):
        try:
            world.play()
            return Verdict(list(world.violations), world.excuses, world.scheduler.history)
        finally:
            world.scheduler.close()


class World:
    def __init__(self, seed, given=None):
        self.seed, self.random = seed, Random(seed)
        self.scenario = given or self._draw()
        self.scheduler = Scheduler()
        self.network = Network(self.scheduler, self.random, self.scenario)
        self.storage = Storage(self.scheduler, self.network, self.scenario.coarse_stamps)
        self.charges, first = [], self.scenario.habits
        shared = (self.scheduler, self.network, self.random, self.scenario.max_active_jobs)
        self.services = {
            model.partition(":")[0]: Service(*shared, model, habits, self.charges)
            for model, habits in (
                (scenario.FIRST, first),
                (scenario.SECOND, Habits(stuck=first.stuck, deaf=first.deaf)),
            )
        }
        self.service = self.services["memory"]
        self.outputs, self.upkeep, self.copies = Outputs(self), Upkeep(self), Copies(self.storage)
        self.storage.on_change, self.network.on_stall = self.outputs.changed, self._give_up_on
        self.network.on_change = self._prompt_people
        self.work_dir = self.location("sim://work")
        self.tasks = {plan.name: Task(self, plan) for plan in self.scenario.runs}
        self.violations, self.excuses = [], Counter()
        self.drifts = {}  # by a process's name, in place of the seed's
        self._processes, self._numbers = [], count()

    def _draw(self):
        drawn = scenario.add_second_attempts(scenario.draw(self.random), Random(f"again {self.seed}"))
        drawn = scenario.add_budgets(drawn, Random(f"budgets {self.seed}"))
        return scenario.add_packs(drawn, Random(f"packs {self.seed}"))

    def play(self):
        scheduler = self.scheduler
        for plan in self.scenario.runs:
            scheduler.note(re.sub(r" at 0x\w+", "", str(plan)))
        scheduler.note(self.scenario.habits)
        scheduler.run(self.scenario.calm_at)
        self.network.rate = 0.0
        scheduler.note("The faults stop.")
        if any("budget" in plan.arguments for plan in self.scenario.runs):
            scheduler.after(_SECONDS_TO_END / 2, self._expire_jobs)
        # Nobody clears a failed run yet: the others must end without it.
        if self._all_end():
            scheduler.run(max(scheduler.now + _LONGEST_STALL, self.scenario.habits.down[1]))
            for task in self.tasks.values():
                if task.state == "failed":
                    self._mend(task)
            self.upkeep.finish_erasures(self._all_end)
        for service in self.services.values():
            service.stored_files()  # bills what the jobs have answered since the last call
        Audit(self).check()
        self.upkeep.check()
        if self.scenario.reruns and not self.violations:
            for task in list(self.tasks.values()):
                self._rerun(task)

    def location(self, uri):
        return Location(self.storage, str(uri).removeprefix("sim://"), "sim://")

    def process(self, name, task=None):
        drift = self.random.uniform(-self.scenario.skew, self.scenario.skew)
        drift = self.drifts.get(name.partition(".")[0], drift)
        self._processes.append(Process(f"{name}{next(self._numbers)}", drift, task))
        return self._processes[-1]

    def start(self, process, work, on_end=None):
        def main():
            try:
                work()
            except (LLMError, StorageDown) as error:
                self.scheduler.note(f"fails: {error!r}")
            except Exception as error:
                self.violate("crash", f"{error!r} in {traceback.extract_tb(error.__traceback__)[-1].name}")
                self.scheduler.note(traceback.format_exc())
            self.scheduler.end(process, killed=False)

        process.on_end = on_end
        self.scheduler.spawn(process, main)

    def violate(self, promise, what):
        self.violations.append((promise, what))
        self.scheduler.note(f"VIOLATION {promise}: {what}")

    def excuse(self, promise, limit):
        self.excuses[promise, limit] += 1
        self.scheduler.note(f"EXCUSED {promise}: {limit}")

    def landed_late(self, destination, since):
        """Whether a change that was held up on its way has reached the destination since then."""
        folder = destination.removeprefix("sim://")
        return any(at >= since and path.startswith(folder) for at, path in self.storage.late_changes)

    def _all_end(self):
        def ended():
            return all(task.ended for task in self.tasks.values()) and all(
                process.ended_at is not None for process in reversed(self._processes)
            )

        self.scheduler.run(self.scheduler.now + _SECONDS_TO_END, ended)
        if not ended():
            self.violate("never ends", " ".join(p.name for p in self._processes if p.ended_at is None))
        return ended()

    def _expire_jobs(self):
        """A failed run's stuck job may yet be billed, so its money is rightly held until the vendor ends it."""
        for service in self.services.values():
            for job in service.jobs:
                if job.state == "running" and job.stuck and job.trip.process.task.state == "failed":
                    service.expire(job)

    def _mend(self, task):
        """A person clears the task, and lifts its cap if that is what stops it."""
        task.arguments.pop("deadline", None)
        # One clear may only learn that a job was cancelled, one that a canary had failed, one that the cap is spent.
        old_news = ["cancelled outside", "cancelled outside", "failed, so the rest were not sent"]
        for _ in range(5):
            self.scheduler.note(f"A person clears {task.name}.")
            task.clear()
            if not self._all_end() or task.state == "success":
                return
            if news := next((news for news in old_news if news in str(task.error)), None):
                old_news.remove(news)
            elif not task.lift_limit():
                break
        self.violate("never ends", f"{task.name} fails with no fault: {task.error!r}")

    def _rerun(self, task):
        """The next night's run of the same table buys nothing for a row that has its good answer."""
        name, good = f"next{task.name}", self.outputs.answers_of(task)
        arguments = {**task.arguments, "destination": f"sim://out/{name}"}
        for limit in ("deadline", "max_cost_usd", "budget"):
            arguments.pop(limit, None)
        plan = replace(task.plan, name=name, starts_at=0.0, texts=task.tables[-1], arguments=arguments, twins=())
        kept = {c.prompt for c in self.charges if c.answer in good and not self.upkeep.deleted(c, self.scheduler.now)}
        self.tasks[name] = again = Task(self, plan)
        if self._all_end() and again.state != "success":
            self.violate("never ends", f"{name} fails with no fault: {again.error!r}")
        if bought := [charge.answer for charge in self.charges if charge.task is again and charge.prompt in kept]:
            self.violate("billed twice", f"{name} bought {bought}")

    def _prompt_people(self, changes):
        self.upkeep.prompt_people(changes)
        for after_changes, seconds, deed in self.scenario.deeds:
            if after_changes == changes:
                self.scheduler.after(seconds, lambda deed=deed: self._do(deed))

    def _give_up_on(self, process, seconds):
        """A second try beside a stalled one is too rare to be left to chance. Returns how long the stall lasts."""

        def give_up(task=process.task):
            if task and task.runtime and task.runtime.process is process:
                for deed in ("lose touch", self.random.choice(("edit", "edit", "clear", "read"))):
                    self._do(deed, task)

        if not self.scenario.impatient or self.random.random() < 0.3:
            return seconds
        self.scheduler.after(self.random.uniform(0, min(seconds, 5)), give_up)
        return self.random.choice((seconds, _LONGEST_STALL * self.random.uniform(0.4, 0.9)))

    def _do(self, deed, task=None):
        if not self.network.rate:
            return
        random = self.random
        task = task or random.choice(list(self.tasks.values()))
        self.scheduler.note(f"DEED {deed} {task.name}")
        match deed:
            case "edit":
                task.edit([*task.tables[-1][random.randint(0, 2) :], f"q{random.randrange(12)}"])
            case "cancel at the vendor":
                jobs = [(service, job) for service in self.services.values() for job in service.jobs]
                if running := [(service, job.id) for service, job in jobs if job.state == "running"]:
                    Service.cancel(*random.choice(running))
            case "purge":
                self.upkeep.purge(self.process("purge"), random.choice((0, 5, 20)))
            case "read":
                self.start(self.process("reader"), lambda: self.outputs.read(task.arguments["destination"]))
            case _:
                getattr(task, deed.replace(" ", "_"))()
