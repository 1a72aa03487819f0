"""What a seed decides before anything runs."""

from dataclasses import dataclass

from tests.simulation.network import FAULTS
from tests.simulation.service import BATCH_USD, LIVE_USD, MAX_TOKENS, PRICES

SETTLE_SECONDS = 30.0
MAX_DRIFT = 1.5  # either way, of a clock that has been set by the store
IN_THE_OUTPUT = ("/answers-0000", "_manifest", "_claims")
WEAK_SPOTS = (*IN_THE_OUTPUT, "/ledger/", "/catalog/", "/parts/", "/bought/", "store/", "job", "ask")
DEEDS = ("clear", "edit", "mark failed", "cancel at the vendor", "purge", "evict", "lose touch", "read")


@dataclass
class RunPlan:
    name: str
    starts_at: float
    texts: list
    defers: bool
    retries: int
    arguments: dict
    twins: tuple = ()  # for `run_table`: (seconds later, other arguments) of each separate call that does the same work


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


def arguments_of(destination, mode, max_records=100):
    return {
        "model": "memory:echo",
        "prompt": "{{ row.text }}",
        "destination": f"sim://out/{destination}",
        "mode": mode,
        "output_type": str,
        "max_tokens": MAX_TOKENS,
        "prices": PRICES,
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
