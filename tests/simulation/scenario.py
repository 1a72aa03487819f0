"""What a seed decides before anything runs."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import AfterValidator

from tests.simulation.network import FAULTS
from tests.simulation.scheduler import EPOCH
from tests.simulation.service import BATCH_USD, LIVE_USD, MAX_TOKENS, PRICES, Habits

SETTLE_SECONDS = 30.0
MAX_DRIFT = 1.5  # either way, of a clock that has been set by the store
IN_THE_OUTPUT = ("/answers-0000", "_manifest", "_claims")
WEAK_SPOTS = (*IN_THE_OUTPUT, "/ledger/", "/catalog/", "/parts/", "/bought/", "store/", "job", "ask")
DEEDS = ("clear", "edit", "mark failed", "cancel at the vendor", "purge", "evict", "lose touch", "read")
FIRST, SECOND = "memory:echo", "dear:large"
MAX_ROUNDS = 3
BUDGET = "team"
# The core's own figures, shrunk to fit a history of a few rows and minutes.
SMALL = {"FEW": 2, "CANCEL_SECONDS": 40.0, "OUTAGE_SECONDS": 60.0}


def _is_about_its_row(answer, info):
    if not answer.startswith(start := f"{info.context['row']['text']}#"):
        raise ValueError(f"It must begin with {start}")
    return answer


CHECKED = Annotated[str, AfterValidator(_is_about_its_row)]


@dataclass
class RunPlan:
    name: str
    starts_at: float
    texts: list
    defers: bool
    retries: int
    arguments: dict
    twins: tuple = ()  # for `run_table`: (seconds later, other arguments) of each separate call that does the same work

    @property
    def late_at(self):
        """The earliest that its batch_until can come."""
        given = self.arguments.get("batch_until")
        if isinstance(given, timedelta):
            return self.starts_at + given.total_seconds()
        return given.timestamp() - EPOCH if given else float("inf")


@dataclass
class Scenario:
    runs: list
    faults: list
    fault_rate: float
    weak_spot: str  # calls that have this in their label fail more often
    impatient: bool  # whether Airflow gives up on a worker that stalls
    calm_at: float
    deeds: list  # (after how many changes to storage or the service, how many seconds later, what)
    rows_per_output_part: int
    max_active_jobs: int | None
    skew: float = 0.0  # each machine's clock is off by up to this, either way
    coarse_stamps: bool = False  # whether the store rounds a file's time down to the second, as S3 does
    script: tuple = ()  # (process, call, fault, seconds): the first call with these in its names meets that fault
    habits: Habits = field(default_factory=Habits)  # of the first service
    figures: dict = field(default_factory=SMALL.copy)
    reruns: bool = False  # whether each table is run once more at the end, as on the next night
    knows_length: bool = False  # whether runs expect answers of the usual length, with none stored


def draw(random):
    """Each seed leaves out many kinds of trouble, so that the others meet often."""
    calm_at = random.choice((40, 80, 150))
    modes = random.choice((["batch"], ["live"], ["batch", "live"]))
    weak_spot = random.choice(WEAK_SPOTS)
    # Writers clash only when one stalls as it writes, while another has a different table.
    clashing = weak_spot in IN_THE_OUTPUT
    shared = random.random() < (0.6 if clashing else 0.2)
    spread = random.choice((0.2, 0.2, 5, 5, calm_at / 2))
    runs = [
        _run(random, number, random.uniform(0, spread), random.choice(modes), shared)
        for number in range(random.choice((1, 1, 2, 2, 2, 3)))
    ]
    kinds = random.sample(DEEDS, random.randint(1, 3))
    deeds = [
        (random.randint(1, 25 * len(runs)), random.uniform(0, random.choice((0.1, 2, 20))), random.choice(kinds))
        for _ in range(random.choice((0, 1, 2, 3, 5)))
    ]
    return Scenario(
        runs=runs,
        faults=random.sample(FAULTS, random.randint(1, 4)) + ["stalls before"] * 2 * clashing,
        fault_rate=random.choice((0.001, 0.003, 0.006, 0.01, 0.02)),
        weak_spot=weak_spot,
        impatient=clashing or random.random() < 0.6,
        calm_at=calm_at,
        deeds=sorted(deeds),
        rows_per_output_part=random.choice((2, 3) if clashing else (3, 100, 100, 100)),
        max_active_jobs=random.choice((None, None, None, 1)),
        skew=random.choice((1.5, 20, 300, 600)),
        coarse_stamps=random.random() < 0.5,
    )


def add_second_attempts(scenario, random):
    """Repair, a fallback and batch_until. A seed that draws none of them plays as it would without."""
    features = [add for add in (_add_repair, _add_fallback, _add_batch_until) if random.random() < 0.55]
    if random.random() < 0.5 or not features:
        return scenario
    habits = {}
    for add in features:
        habits |= add(scenario, random, habits.get("flaws", {}))
    for run in scenario.runs:
        if "max_cost_usd" in run.arguments:
            run.arguments["max_cost_usd"] += random.choice((0, 1, 3, 8))
        if run.arguments["mode"] == "batch" and random.random() < 0.3:
            run.arguments["mode"] = "auto"
    scenario.habits, scenario.reruns = Habits(**habits), True
    return scenario


def _add_repair(scenario, random, flaws):
    share = random.choice((0.3, 0.3, 1.0))  # where most answers are wrong, repair is first tried on a few
    kinds = random.choice((["wrong once"], ["always wrong"], ["wrong once", "wrong once", "always wrong"]))
    for run in scenario.runs:
        run.arguments |= {"output_type": CHECKED, "max_failed_fraction": 1.0}
        if share == 1:
            run.texts = run.texts + [f"q{n}" for n in random.sample(range(9), 5)]
    return {"flaws": flaws | {f"q{n}": random.choice(kinds) for n in range(12) if random.random() < share}}


def _add_fallback(scenario, random, flaws):
    for run in scenario.runs:
        run.arguments["max_failed_fraction"] = 1.0
        if run is scenario.runs[0] or random.random() < 0.8:
            run.arguments["fallback"] = [fallback_of(random.choice((run.arguments["mode"], "live", "batch")))]
    start = random.uniform(0, random.choice((1, 10, 40)))
    return {
        "flaws": flaws | {f"q{n}": "refused" for n in range(12) if random.random() < 0.25},
        "down": (start, start + random.choice((0, 0, 10, 45, 300))),
    }


def _add_batch_until(scenario, random, flaws):
    everyone = random.random() < 0.7  # or else some run would wait for a stuck job until its deadline
    for run in scenario.runs if everyone else scenario.runs[:1]:
        seconds = random.uniform(1, random.choice((5, 30, 100)))
        at = datetime.fromtimestamp(EPOCH + run.starts_at + seconds - 2, UTC)
        run.arguments["batch_until"] = random.choice((timedelta(seconds=seconds), at))
        if random.random() < 0.7:
            run.arguments["mode"] = "batch"
    return {"stuck": random.choice((0.3, 0.7)) * everyone, "deaf": random.choice((0, 0, 0.5))}


def add_budgets(scenario, random):
    """Bounds far above the bills, with caps that force waves and a budget that all runs share."""
    if random.random() < 0.6:
        return scenario
    slack, has_budget = random.choice((1, 2, 4, 4)), random.random() < 0.7
    share = random.choice((0, 0.15, 0.7))
    wordy = {f"q{n}" for n in range(40) if random.random() < share}
    if has_budget and len(scenario.runs) == 1:
        [run] = scenario.runs
        scenario.runs.append(replace(run, name="run1", arguments=run.arguments | {"destination": "sim://out/run1"}))
    scenario.habits = replace(scenario.habits, wordy=wordy)
    if scenario.weak_spot not in IN_THE_OUTPUT and random.random() < 0.5:
        scenario.weak_spot = random.choice(("ask", "budgets/"))
        scenario.faults = [*scenario.faults, "kills after"]
    bills = []
    for run in scenario.runs:
        run.texts = run.texts + [f"q{n}" for n in random.sample(range(12, 40), random.choice((2, 4, 6)))]
        price = LIVE_USD if run.arguments["mode"] == "live" else BATCH_USD
        bills.append(price * sum(slack if text in wordy else 1 for text in set(run.texts)))
        run.arguments["max_tokens"] = slack * MAX_TOKENS
        run.arguments.pop("max_cost_usd", None)
        if not run.twins and random.random() < (0.3 if has_budget else 1):
            run.arguments["max_cost_usd"] = bills[-1] * random.choice((0.8, 1, 1.5, 2)) + slack * price
    usd = sum(bills) * random.choice((0.4, 0.6, 0.6, 0.8, 1, 2))
    for run in scenario.runs * has_budget:
        run.arguments["budget"] = {"name": BUDGET, "usd": usd}
    # A first run can only guess at the answers' length, and the guess is their bound.
    scenario.knows_length = random.random() < 0.7
    return scenario


def add_packs(scenario, random):
    """Every run packs, since one that does not would rightly buy its own answers."""
    if random.random() < 0.75:
        return scenario
    for run in scenario.runs:
        run.arguments["rows_per_request"] = random.choice((2, 3, 5))
        if "max_cost_usd" in run.arguments:  # the JSON around the answers is paid for too
            run.arguments["max_cost_usd"] *= random.choice((3, 6))
        if budget := run.arguments.get("budget"):
            run.arguments["budget"] = budget | {"usd": 2 * budget["usd"]}
    scenario.habits, scenario.reruns = replace(scenario.habits, sloppy=random.choice((0, 0.15, 0.4))), True
    return scenario


def fallback_of(mode):
    return {"model": SECOND, "mode": mode, "prices": PRICES, "options": {"limits": {"settle_seconds": SETTLE_SECONDS}}}


def arguments_of(destination, mode, max_records=100):
    return {
        "model": FIRST,
        "prompt": "{{ row.text }}",
        "destination": f"sim://out/{destination}",
        "mode": mode,
        "output_type": str,
        "max_tokens": MAX_TOKENS,
        "prices": PRICES,
        "max_rounds": MAX_ROUNDS,
        "poll_interval": 10,
        "concurrency": 1,
        "cancel_on_kill": True,
        "canary_rows": 0,
        "options": {"limits": {"max_records": max_records, "settle_seconds": SETTLE_SECONDS}},
    }


def _run(random, number, starts_at, mode, shared):
    texts = [f"q{n}" for n in random.choices(range(7), k=random.randint(3, 6))]
    arguments = arguments_of("shared" if shared else f"run{number}", mode, random.choice((3, 100, 100))) | {
        "concurrency": random.choice((1, 2, 4)),
        "cancel_on_kill": random.random() < 0.7,
        "canary_rows": random.choice((0, 0, 0, 0, 0, 1)),
    }
    if random.random() < 0.4:
        price = LIVE_USD if mode == "live" else BATCH_USD
        arguments["max_cost_usd"] = (len(set(texts)) + random.choice((0, 1, 3))) * price + 0.01
    if random.random() < 0.2:
        arguments["deadline"] = random.choice((3, 10, 30))
    if random.random() < 0.15:
        arguments.pop("max_cost_usd", None)  # each call would have a cap of its own
        twins = tuple(
            (random.uniform(0, random.choice((0.2, 3, 30))), random.choice(({}, {}, {"max_requests": 100 + twin})))
            for twin in range(random.randint(1, 2))
        )
        return RunPlan(f"run{number}", starts_at, texts, False, 0, arguments, twins)
    return RunPlan(f"run{number}", starts_at, texts, random.random() < 0.5, random.choice((0, 1, 3)), arguments)
