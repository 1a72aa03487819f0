"""`airflow-llm check --trial`: a few built-in rows taken through the real job, and what their answers show."""

from __future__ import annotations

import json
import logging
import math
import os
import platform
import re
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import pyarrow as pa
from pydantic import BaseModel
from rich.console import Console

from airflow_provider_llm import __version__
from airflow_provider_llm._backends import open_backend
from airflow_provider_llm._backends.findings import CannotTell, Finding, finding
from airflow_provider_llm._calls.access import home_folder
from airflow_provider_llm._calls.runtime import CallRuntime
from airflow_provider_llm._core.contract.arguments import CallArguments
from airflow_provider_llm._core.contract.backend import Access, Backend, Backends, BatchBackend, Connection, Submission
from airflow_provider_llm._core.contract.declarations import with_defaults
from airflow_provider_llm._core.contract.errors import InputError, Interrupted, LLMError, NoBatch, TransientError
from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.contract.requests import Request, digest
from airflow_provider_llm._core.contract.settings import Generation, Target
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.contract.words import counted, dollars
from airflow_provider_llm._core.job import execute
from airflow_provider_llm._core.job.estimate import estimate
from airflow_provider_llm._core.job.inputs import settings_of
from airflow_provider_llm._core.ledger.state import State
from airflow_provider_llm._core.planning.plan import request_id
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.status.account import Figures, account
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import TaskRun, new_id
from airflow_provider_llm._formats import schemas

_FEWEST_ROWS = 3
_CODE = re.compile(r"\bK\d{5,}\b")
_NOTED = ("send", "stage", "create", "find", "get", "results", "clean_up")
_SECRET_NAME = re.compile(r"key|secret|token|passw|passphrase|credential|auth|header|cookie", re.IGNORECASE)
_SHORTEST_SECRET = 8  # of those that only their name gives away
_MASKS = (
    (re.compile(r"(://)[^/\s@]+@"), r"\1***@"),
    (re.compile(r"(https?://[^\s?\"']+\?)[^\s\"']+"), r"\1***"),  # a signed address
    (re.compile(r"\b(Bearer |sk-|hf_|AIza|AKIA|ASIA|ya29\.)[\w.*=+/-]{8,}"), r"\1***"),
    (re.compile(r"(?i)(x-amz-security-token[:=] ?)[\w%+/=.-]+"), r"\1***"),  # AWS quotes it when a signature fails
    (re.compile(r"(arn:[\w-]+:[\w-]+:[\w-]*:)\d{12}"), r"\1***"),
)
_LONGEST_PAUSE_SECONDS = 15
_FOUND_AGAIN = "batch, found again"
_LONGEST_STEP_SECONDS = 300


class RequestShape(BaseModel):
    # No prompt hints at these names, so only the schema can lead a model to them.
    zx_reply: str
    zx_tone: Literal["q7", "v2"]


class Leg(NamedTuple):
    """One table job of the trial."""

    in_batch: bool
    typed: bool
    size: int

    @property
    def name(self) -> str:
        return f"{'batch' if self.in_batch else 'on demand'}, {'typed' if self.typed else 'plain'}"

    @property
    def arguments(self) -> dict[str, Any]:
        first = 10_000 * (1 + 2 * self.in_batch + self.typed)  # so that no leg can reuse another's answers
        return {
            "source": [{"code": f"K{first + row}"} for row in range(self.size)],
            "prompt": "Repeat this code, and say nothing else: {{ row.code }}",
            "output_type": RequestShape if self.typed else str,
            "mode": "batch" if self.in_batch else "live",
            "max_rounds": 1,
            "max_requests": self.size,
            "canary_rows": 0,
            "max_failed_fraction": 1,
            "poll_interval": 10,
        }


def _legs_for(backend: Backend) -> list[Leg]:
    legs = [Leg(False, typed, _FEWEST_ROWS) for typed in (False, True)]
    if isinstance(backend, BatchBackend):
        legs += [Leg(True, typed, max(_FEWEST_ROWS, backend.limits.min_records)) for typed in (False, True)]
    return legs


def verdict(leg: Leg, rows: Sequence[Mapping[str, Any]], *, schema_in_prompt: bool) -> Finding:
    """`rows` are those of the output table."""

    def share(some: Sequence[object]) -> str:
        return f"{len(some)} of {len(rows)}"

    if leg.typed and (unfit := [row for row in rows if row["answer_status"] == "invalid"]):
        where = "in batch" if leg.in_batch else "on demand"
        fault = "The model does not follow" if schema_in_prompt else "The service does not honour"
        first = str(unfit[0]["answer_raw"] or "")[:80]
        return Finding(leg.name, "failed", f"{fault} the schema {where}: {share(unfit)} answers miss it, as {first!r}.")
    if bad := [row for row in rows if row["answer_status"] != "ok"]:
        first = f"The first is {bad[0]['answer_status']}: {bad[0]['answer_error']}"
        return Finding(leg.name, "failed", f"{share(bad)} rows have no good answer. {first}")
    if strays := [row for row in rows if _is_for_another(row, rows)]:
        return Finding(leg.name, "failed", f"{share(strays)} rows got the answer to another row.")
    held = f"{share(rows)} {'answers fit the schema' if leg.typed else 'rows were answered'}."
    if leg.typed and schema_in_prompt:
        held += " These options put it in the system text, so that does not show that the service enforces it."
    elif leg.typed:
        held += " The prompt gave no hint of it."
    if any(row["answer_input_tokens"] is None or row["answer_output_tokens"] is None for row in rows):
        held += " The service did not count the tokens."
    return Finding(leg.name, "ok", held)


def _is_for_another(row: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> bool:
    named = set(_CODE.findall(str(row["answer"])))
    return row["code"] not in named and any(other["code"] in named for other in rows)


class _Exchanges:
    def __init__(self) -> None:
        self.noted: list[dict[str, Any]] = []
        self._thread = threading.local()

    def watch(self, backend: Backend, leg: str) -> None:
        for name in _NOTED:
            if hasattr(backend, name):
                setattr(backend, name, self._noting(backend, leg, name, getattr(backend, name)))

    def _noting(self, backend: Backend, leg: str, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def noted_call(*arguments: Any) -> Any:
            if getattr(self._thread, "in_call", False):  # a search for our job reads other people's too
                return call(*arguments)
            sent = [_shown(backend, each) for each in arguments if not callable(each)]
            entry: dict[str, Any] = {"check": leg, "call": name, "sent": sent}
            self._thread.in_call = True
            try:
                reply = call(*arguments)
                entry["reply"] = reply = list(reply) if name == "results" else reply
                return iter(reply) if name == "results" else reply
            except Exception as error:
                entry["error"] = f"{type(error).__name__}: {error}"
                raise
            finally:
                self._thread.in_call = False
                entry = msgspec.to_builtins(entry, enc_hook=str, str_keys=True)
                if entry not in self.noted:  # most polls bring no news
                    self.noted.append(entry)

        return noted_call


def _shown(backend: Backend, argument: Any) -> Any:
    if isinstance(argument, Path):
        with argument.open(encoding="utf-8") as lines:
            return [line.rstrip() for line in islice(lines, 3)]
    if isinstance(argument, list | tuple) and all(isinstance(each, Request) for each in argument):
        return [backend.encode(request).decode(errors="replace") for request in argument]
    return argument


def secrets_in(connection: Connection, *settings: Mapping[str, Any]) -> list[str]:
    """Longest first, since one may hold another."""
    named = (value for each in (connection.extra, *settings) for value in _named_as_secret(each))
    found = {value for value in (*named, connection.login or "") if len(value) >= _SHORTEST_SECRET}
    return sorted(found | set(filter(None, [connection.password])), key=len, reverse=True)


def _named_as_secret(node: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(node, Mapping):
        for name, value in node.items():
            yield from _named_as_secret(value, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif is_secret and isinstance(node, str):
        yield from (node, *node.split())  # as in "Bearer ..."


def without_secrets(node: Any, secrets: list[str]) -> Any:
    if isinstance(node, dict):
        return {name: without_secrets(value, secrets) for name, value in node.items()}
    if isinstance(node, list | tuple):
        return [without_secrets(each, secrets) for each in node]
    if isinstance(node, str):
        for secret in secrets:
            node = node.replace(secret, "***")
        for pattern, mask in _MASKS:
            node = pattern.sub(mask, node)
    return node


class Trial:
    def __init__(self, backend: Backend, arguments: Namespace, access: Access) -> None:
        self._target, self._arguments, self._access = backend.target, arguments, access
        names = ("model", "conn_id", "options", "max_tokens", "prices")
        given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
        # The same command is the same trial. Its folder is a work_dir of its own, apart from any task's answers.
        name = digest([self._target.model_dump(), backend.identity(), arguments.max_tokens])[:16]
        self._folder = access.location(arguments.work_dir or str(home_folder())) / "trials" / name
        secrets = secrets_in(access.connection(arguments.conn_id), self._target.options, os.environ)
        self._scrub = partial(without_secrets, secrets=secrets)
        self._notebook, self._exchanges = Notebook(self._folder, self._scrub), _Exchanges()
        self._runs = [LegRun(leg, given, access, self._notebook, self._exchanges) for leg in _legs_for(backend)]

    def run(self, wait: float) -> list[Finding]:
        try:
            with _only_warnings():
                if offer := _offer([run.quote() for run in self._runs]):
                    _ask(offer, self._arguments.yes)
                self._advance(wait)
        finally:
            if self._exchanges.noted:
                file = self._folder / "exchanges" / f"{time.time_ns()}-{new_id()}.json"
                file.write(json.dumps({"format_version": 2, "exchanges": self._scrub(self._exchanges.noted)}).encode())
        findings = [run.so_far() for run in self._runs]
        if not any(run.leg.in_batch for run in self._runs):
            return [*findings, Finding("batch", "unchecked", f"{self._target.service} has no batch API.")]
        untested = Finding(_FOUND_AGAIN, "unchecked", "It needs a job, and on some services one that has ended.")
        return [*findings, self._notebook.read(_FOUND_AGAIN) or untested]

    def figures(self) -> dict[str, Any]:
        """Of the whole trial so far, over all the times that it was run."""
        spent = Figures.sum(entry.figures for run in self._runs for entry in account(run.state))
        return {
            "pending": [run.leg.name for run in self._runs if not run.finding],
            "requests": spent.requests,
            "cost_usd": spent.whole_cost_usd,
            "folder": str(self._folder),
        }

    def save_exchanges(self, place: str, findings: Sequence[Finding]) -> None:
        files = sorted((self._folder / "exchanges").files(), key=lambda file: file.name)
        report = {
            "version": __version__,
            "python": platform.python_version(),
            "model": self._arguments.model,
            "options": self._target.options,
            "checks": [each._asdict() for each in findings],
            "exchanges": [entry for file in files for entry in json.loads(file.read() or b"{}").get("exchanges", ())],
        }
        self._access.location(place).write(json.dumps(self._scrub(report), indent=2).encode())

    def _advance(self, wait: float) -> None:
        pause, until = 0.25, None
        while True:
            for run in self._runs:
                if not run.finding:
                    run.advance()
            if all(run.finding for run in self._runs):
                return
            if until is None:
                until = time.monotonic() + wait
                print(f"Waiting up to {wait:g} s for the service. It is safe to stop with Ctrl-C.", file=sys.stderr)
            if (left := until - time.monotonic()) <= 0:
                return
            time.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _offer(quotes: Sequence[Quote]) -> str:
    """Empty where nothing is left to buy."""
    if not (requests := sum(quote.requests for quote in quotes)):
        return ""
    output, most = total([quote.max_output_tokens for quote in quotes]), total([q.max_cost_usd for q in quotes])
    size = f"The trial sends {counted(requests, 'request')}, "
    size += f"with about {sum(q.input_tokens for q in quotes):,} input tokens"
    size += "." if output is None else f" and at most {output:,.0f} output tokens."
    if most is None:
        return f"{size} Its cost is unknown. Pass --prices if the model has no listed price."
    return f"{size} It costs at most {dollars(math.ceil(round(most * 100, 6)) / 100)}."


def _ask(offer: str, agreed: bool) -> None:
    print(offer, file=sys.stderr)
    if agreed:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError("There is no terminal to ask on, so nothing was sent. Pass --yes to agree to that cost.")
    with suppress(EOFError):
        print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
        if input().strip().lower() in ("y", "yes"):
            return
    raise InputError("You did not agree, so nothing was sent.")


@contextmanager
def _only_warnings() -> Iterator[None]:
    """The log of four jobs would bury the question."""
    logger = logging.getLogger("airflow_provider_llm")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


class Quote(NamedTuple):
    """What is still to be bought."""

    requests: int = 0
    input_tokens: int = 0
    max_output_tokens: int | None = 0
    max_cost_usd: float | None = 0.0


@dataclass
class Notebook:
    """Findings that were paid for, so that the same trial never asks again."""

    folder: Location
    scrub: Callable[[Any], Any]

    def read(self, check: str) -> Finding | None:
        stored = self._file(check).read()
        return Finding(*json.loads(stored)["finding"]) if stored else None

    def write(self, found: Finding) -> None:
        stored = {"format_version": 2, "finding": [found.check, found.outcome, self.scrub(found.detail)]}
        self._file(found.check).write(json.dumps(stored).encode())

    def _file(self, check: str) -> Location:
        return self.folder / "findings" / f"{_slug(check)}.json"


class LegRun:
    def __init__(
        self, leg: Leg, given: Mapping[str, Any], access: Access, notebook: Notebook, exchanges: _Exchanges
    ) -> None:
        self.leg = leg
        self.finding = notebook.read(leg.name)
        self._notebook, self._exchanges = notebook, exchanges
        self._job = TableSpec.of(with_defaults(CallArguments, {**given, **leg.arguments}))
        self._task = TaskRun(dag_id="airflow-llm", task_id="trial", run_id=_slug(leg.name))
        self._runtime = CallRuntime(self._job, access, Console(quiet=True), task=self._task)
        self._runtime.work_dir, self._runtime.backends = notebook.folder, Backends(self._open)
        self._run: Run | None = None

    @property
    def state(self) -> State:
        return Workspace(self._runtime.work_dir, self._task, self._runtime.backends).state

    def quote(self) -> Quote:
        """Sends nothing. A leg that cannot be sent gets its finding here."""
        if self.finding or (state := self.state).running_jobs:
            return Quote()
        try:
            figures = estimate(self._job, self._runtime)["estimate"]
        except LLMError as error:
            self._fail(error)
            return Quote()
        quote = Quote(*(figures[name] for name in ("to_send", "input_tokens", "max_output_tokens", "max_cost_usd")))
        if quote.max_cost_usd is not None and not self.leg.in_batch:  # or a call with no reply would be paid again
            settings = self._job.settings
            policy = settings.policy.model_copy(update={"max_cost_usd": state.budget_usd + quote.max_cost_usd + 1e-9})
            self._job = replace(self._job, settings=settings.model_copy(update={"policy": policy}))
        return quote

    def advance(self) -> None:
        """Do all that can be done now. The leg has ended when it has a finding."""
        timer = threading.Timer(_LONGEST_STEP_SECONDS, self._runtime.clock.stopping.set)
        timer.start()
        try:
            self._run = run = self._run or execute.begin(self._job, self._runtime, has_reader=True)
            with self._runtime.attending(run):
                waiting = run.advance()
            for part in run.space.state.parts.values():
                if part.job_id:
                    self._find_again(run.space.batch_backend(part.owner), part.submission, part.job_id, not waiting)
            if not waiting:
                self._finish(run)
        except LLMError as error:
            late = isinstance(error, Interrupted) and self._runtime.clock.stopping.is_set()
            self._fail(LLMError(f"The service was not done within {_LONGEST_STEP_SECONDS} s.") if late else error)
        finally:
            timer.cancel()

    def so_far(self) -> Finding:
        if self.finding:
            return self.finding
        state = self.state
        running = f"Job {', '.join(state.running_jobs)} is still running." if state.running_jobs else ""
        news = running or f"No job has started yet. {state.waiting_for}".strip()
        return Finding(self.leg.name, "unchecked", f"{news} Run the same command again later.")

    def _finish(self, run: Run) -> None:
        tables: list[pa.Table] = []
        execute.go_on(self._job, self._runtime, run, tables.append)
        rows = pa.concat_tables(tables).to_pylist()
        settings = settings_of(self._job)
        sent = self._runtime.backends.get(settings.target, settings.generation).encode(
            Request(request_id("", 0), None, "a")
        )
        self.finding = verdict(
            self.leg, rows, schema_in_prompt=schemas.instruction({}).splitlines()[0].encode() in sent
        )
        if any(row["answer_status"] != "error" for row in rows):  # a leg that brought nothing may be tried again
            self._notebook.write(self.finding)

    def _fail(self, error: LLMError) -> None:
        if isinstance(error, NoBatch):
            self.finding = Finding(self.leg.name, "unchecked", f"This model has no batch API. {error.reason}")
        else:
            self.finding = Finding(self.leg.name, "failed", str(error))

    def _open(self, target: Target, generation: Generation) -> Backend:
        backend = open_backend(self._runtime.access, target, generation)
        self._exchanges.watch(backend, self.leg.name)
        if isinstance(backend, BatchBackend):
            clean_up = backend.clean_up

            def look_first(submission: Submission, staged: str, job_id: str | None) -> None:
                if job_id:  # some services show whose a job is only between its end and its deletion
                    self._find_again(backend, submission, job_id, True)
                clean_up(submission, staged, job_id)

            backend.clean_up = look_first  # type: ignore[method-assign]
        return backend

    def _find_again(self, backend: BatchBackend, submission: Submission, job_id: str, last_chance: bool) -> None:
        """The search that follows a lost reply. No reply is really dropped, or a failed search would pay twice."""

        def search() -> str:
            try:
                found = backend.find(submission)
            except TransientError as error:
                raise CannotTell(f"The search for job {job_id} did not get through: {error}") from None
            if found != job_id:
                raise LLMError(
                    f"The search for job {job_id} by its token found {found or 'nothing'}. "
                    "A task whose worker dies while it creates a job could pay twice."
                )
            return f"Job {job_id} was found by its token, as it would be after a crash."

        if not self.leg.typed and not self._notebook.read(_FOUND_AGAIN):
            found = finding(_FOUND_AGAIN, search)
            if found.outcome == "ok" or last_chance:
                self._notebook.write(found)


def _slug(check: str) -> str:
    return check.replace(",", "").replace(" ", "-")
