"""The records of the ledger. Each is written once, after the files that it names."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from airflow_provider_llm._core.contract.jobs import BatchStatus
from airflow_provider_llm._core.contract.prices import PriceList
from airflow_provider_llm._core.contract.settings import Settings, Strict
from airflow_provider_llm._core.planning.plan import Plan
from airflow_provider_llm._core.storage.names import TaskRun
from airflow_provider_llm._core.storage.versions import FORMAT_VERSION

StopCause = Literal[
    "killed", "deadline", "cancelled_outside", "job_failed", "refused", "canary", "rejected", "compacted"
]


class Try(Strict):
    """One execution. Airflow's own numbers can repeat, so it has an id too."""

    id: str
    number: int = 1
    max_tries: int = 0

    def is_retry_of(self, earlier: Try) -> bool:
        """False after a clear, which raises `max_tries`."""
        return self.max_tries == earlier.max_tries and earlier.number < self.number <= self.max_tries + 1


class Part(Strict):
    """Requests that travel together, as one job or as one stretch of on-demand calls."""

    id: str
    round: int  # how many times its requests have been sent, counting this time
    live: bool
    canary: bool = False
    repair: bool = False  # its requests were answered, and failed their checks
    requests: int
    bytes: int
    tokens: int  # of input, about
    max_cost_usd: float | None
    pack: int = 1  # the most rows in one call
    packs: int = 0  # its calls, if they are packs
    tokens_alone: int = 0  # what `tokens` would be if they were not
    metered: bool = False  # that is less than its bound, so each call must fit what the earlier ones left

    @property
    def calls(self) -> int:
        return self.packs or self.requests


class Planned(Strict):
    """Starts a pass: one plan, taken to its end under one set of settings."""

    kind: Literal["planned"] = "planned"
    pass_id: str
    replaces: str | None
    task: TaskRun
    by: Try
    plan: Plan
    settings: Settings
    tariff: PriceList
    wire: str
    deadline: float
    batch_until: float | None = None
    compacted_at: int = 0  # the last compaction before the plan was stored
    afresh: bool = False  # starts another piece of work, to which no earlier record matters


class Attached(Strict):
    kind: Literal["attached"] = "attached"
    pass_id: str
    by: Try
    deadline: float


class Left(Strict):
    """The try has ended with an error or by Ctrl-C. Until another attaches, nobody is at work on the pass."""

    kind: Literal["left"] = "left"
    pass_id: str
    try_id: str


class Narrowed(Strict):
    """The rows that this step of a fallback is to answer."""

    kind: Literal["narrowed"] = "narrowed"
    pass_id: str
    rows: int
    file: str | None  # None for all rows


class LeftBatch(Strict):
    """batch_until has come. Jobs are cancelled after this record, which is how a later try knows who did it."""

    kind: Literal["left_batch"] = "left_batch"
    pass_id: str


class Silent(Strict):
    """The service has given no answer since then, and is left alone for a while."""

    kind: Literal["silent"] = "silent"
    pass_id: str
    since: float
    until: float | None  # None if its rows are left to the fallback


class LabelAgreement(Strict):
    field: str
    label: str
    rows: int  # in the sample, to which the model gave this label
    agreed: int


class Prediction(Strict):
    """What came of min_agreement."""

    counted_rows: int  # those that the promise is about
    rounds: int
    unused: str | None = None  # why every row went to the model
    predicted_rows: int = 0
    predicted_requests: int = 0
    sample_rows: int = 0  # of the kind that was predicted
    sample_agreement: float | None = None
    bound: float = 1.0  # on the agreement of all counted rows
    by_label: list[LabelAgreement] = []


class Found(Strict):
    """A turn's lookup, in distinct requests."""

    stored: int = 0
    failures: int = 0  # among the stored
    pending: int = 0
    withheld: int = 0  # among the pending, by min_agreement


class Wave(Strict):
    """The limits let a turn send only some of its requests, or none for now."""

    requests: int  # all of them
    expected_usd: float
    awaited_usd: float = 0.0  # that other runs must give back first


class RoundOpened(Strict):
    """A turn is a lookup and the rounds that follow from it. A round with no parts ends or pauses its turn."""

    kind: Literal["round_opened"] = "round_opened"
    pass_id: str
    number: int
    parts: tuple[Part, ...]
    reused_file: str | None = None
    borrowed_file: str | None = None  # answers of other settings, which never go in this pass's cache
    changed: tuple[str, ...] = ()
    turn: int = 1
    reserved: bool = False
    awaited: int = 0  # requests that are left to other runs, and so to the next turn
    holders: tuple[tuple[str, int], ...] = ()  # those runs' passes and turns
    awaited_file: str | None = None  # their keys
    cut_short: bool = False  # the turn is ended before its work is done
    partial: bool = False  # min_agreement leaves some of the work to the next turn
    predicted_file: str | None = None
    prediction: Prediction | None = None
    found: Found | None = None  # in a turn's first round
    refusal: str = ""  # why the turn may send nothing, as for max_cost_usd
    wave: Wave | None = None
    hold: str | None = None  # in a shared budget. Without one, the round has that of the turn's first
    held: tuple[Part, ...] = ()  # requests that wait for a later round
    on_trial: bool = False  # they wait to see how the repair of a few fares
    futile: bool = False  # those mended nothing, so the invalid answers stand

    @property
    def is_pause(self) -> bool:
        """Whether a retry round waits for money. What it has to send stays as the round before left it."""
        return self.wave is not None and not self.parts and self.found is None


class Intended(Strict):
    """The intent to pay. Until more is recorded, the job may or may not exist."""

    kind: Literal["claimed"] = "claimed"
    part_id: str
    number: int
    staged: str | None = None
    doubtful_usd: float = 0.0  # what the worker before may have been billed, and did not save


class Submitted(Strict):
    kind: Literal["submitted"] = "submitted"
    part_id: str
    job_id: str
    reopens: bool = False  # the part had moved on, and this job is followed all the same


class Duplicated(Strict):
    """A job that appeared after its part had moved on. It is cancelled, and counts at its bound."""

    kind: Literal["duplicated"] = "duplicated"
    part_id: str
    job_id: str


class Postponed(Strict):
    kind: Literal["postponed"] = "postponed"
    part_id: str
    until: float
    cause: Literal["quota", "fault", "no_results"]
    reason: str
    void_claim: int | None = None  # the intent that is known to have created nothing


class Replaced(Strict):
    """The part ends with no answer. Its requests move to other parts, if any are named."""

    kind: Literal["replaced"] = "replaced"
    part_id: str
    claims: int
    by: tuple[Part, ...] = ()
    until: float = 0.0
    reason: str = ""
    doubtful_usd: float = 0.0


class Totals(Strict):
    counts: dict[str, int] = {}
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_saved_usd: float = 0.0


class Collected(Strict):
    kind: Literal["collected"] = "collected"
    part_id: str
    segment: str  # relative to work_dir
    totals: Totals
    budget_usd: float | None  # the cost, or its bound where the service left some of it untold
    doubtful_usd: float = 0.0  # the bound of requests that may have been billed, but brought no answer
    claims: int | None = None  # of an on-demand part, when its checkpoints were listed
    job_status: BatchStatus | None = None
    unjudged: bool = False  # a run that lacks its output_type collected it
    unreached: int | None = None  # of the errors, the requests that a job which ended early left unanswered
    stop: StopCause | None = None
    message: str = ""


class CleanedUp(Strict):
    kind: Literal["tidied"] = "tidied"
    part_id: str


class Committed(Strict):
    """The turn's answers are in the cache, and its reservation has ended."""

    kind: Literal["shelved"] = "shelved"
    pass_id: str
    turn: int


class Stopped(Strict):
    kind: Literal["stopped"] = "stopped"
    pass_id: str
    try_id: str
    cause: StopCause
    message: str


class Finished(Strict):
    kind: Literal["finished"] = "finished"
    pass_id: str
    receipt: dict[str, Any]
    saved_rows: int | None = None  # the reused rows, less those that an earlier try of this run paid for


class Compacted(Strict):
    """The plans and answers of all passes so far are being deleted. A pass that was still active is stopped."""

    kind: Literal["compacted"] = "compacted"
    after: int


class Purged(Strict):
    """Everything before this record is being deleted."""

    kind: Literal["purged"] = "purged"
    after: int


PartEvent = Intended | Submitted | Duplicated | Postponed | Replaced | Collected | CleanedUp
PassEvent = Attached | Left | Narrowed | LeftBatch | Silent | RoundOpened | Committed | Stopped | Finished
Event = Planned | PassEvent | Compacted | Purged | PartEvent


class Record(Strict):
    format_version: int = Field(default=FORMAT_VERSION, ge=1)
    at: float
    writer: str
    event: Annotated[Event, Field(discriminator="kind")]
