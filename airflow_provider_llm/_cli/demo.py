"""`airflow-llm demo`: one DAG in the terminal, or with `--ui` Airflow and the examples' stand-ins on loopback."""

from __future__ import annotations

import json
import math
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_provider_llm._cli.flags import number_up_to
from airflow_provider_llm._cli.terminal import plain_console, printable
from airflow_provider_llm._core.contract.errors import InputError, LLMError, needs_extra

if TYPE_CHECKING:
    import httpx


_DEFAULT_PORT = 8080
# The lines of the task's log that are worth showing: progress, and the reason for a failure.
_NEWS = re.compile(r"On demand: .*? requests done|Loading \S+/\S+|Airflow(?:Fail)?Exception: .*")
_MARKER = ".airflow-llm-demo"
_USER_SETTINGS = ("AIRFLOW__", "AIRFLOW_CONFIG", "AIRFLOW_HOME", "_AIRFLOW")
_SECONDS_TO_SAVE = 8
_FIRST_DAG = "bedrock_table"
_NEEDED = ("airflow.providers.amazon", "s3fs", "moto", "flask_cors")


def register(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "Sort 24 support tickets with a small local model, through real Airflow."
    with_ui = "With --ui, start Airflow with the example DAGs and stand-ins for their services, until Ctrl-C."
    parser = add_parser("demo", help=summary, description=f"{summary} {with_ui}")
    parser.add_argument("--home", type=Path, metavar="DIR", help="its Airflow home (default: ~/.airflow-llm/demo)")
    parser.add_argument("--ui", action="store_true", help="serve Airflow's UI on 127.0.0.1; needs no account")
    parser.add_argument("--port", type=number_up_to(65_535), help=f"the UI's port (default: {_DEFAULT_PORT})")
    parser.set_defaults(execute=execute)


def execute(arguments: Namespace) -> None:
    from airflow_provider_llm._calls.access import home_folder

    home = (arguments.home or home_folder() / "demo").expanduser().absolute()
    if arguments.ui:
        _run_with_ui(home, arguments.port or _DEFAULT_PORT)
    elif arguments.port:
        raise InputError("--port needs --ui.")
    else:
        _run_in_terminal(home)


def _run_in_terminal(home: Path) -> None:
    import pyarrow.parquet as pq

    from airflow_provider_llm._cli.summary import summary
    from airflow_provider_llm._core.sources.files.manifests import MANIFEST
    from airflow_provider_llm._demo import triage

    if missing := [name for name in ("mistralrs", "huggingface_hub") if find_spec(name) is None]:
        raise InputError(f'{missing[0]} is not installed. Install "airflow-provider-llm[demo]".')
    airflow = _Airflow(home, dags=Path(triage.__file__).with_name("dags"))
    _say(f"Preparing Airflow in {home}. Its log is {airflow.log.name}.")
    airflow.run("db", "migrate")
    _say(f"Running the DAG {triage.DAG_ID}. The model (270 MB) is downloaded on first use.")
    airflow.run("dags", "test", triage.DAG_ID, on_line=_pass_on_news)

    output = home / triage.OUTPUT_FOLDER
    manifest = json.loads((output / MANIFEST).read_bytes())
    _show_rows([row for name in manifest["files"] for row in pq.read_table(output / name).to_pylist()])
    receipt = manifest["receipt"]
    print(summary(receipt), end="\n\n")
    if receipt["sent"]:
        print("Run it again, and every answer is reused.")
    else:
        print("Every answer was reused from an earlier run: the model was asked nothing.")


def _say(message: str) -> None:
    plain_console(stderr=True).print(printable(message), style="dim", soft_wrap=True)


def _pass_on_news(line: str) -> None:
    if news := _NEWS.search(line):
        _say(news[0])


def _show_rows(rows: list[dict[str, Any]]) -> None:
    answers = [row["answer"]["category"] if row["answer"] else "" for row in rows]
    width = max(len(printable(row["text"])) for row in rows)
    print(f"\n{'text':<{width}}  {'answer':<9}  status")
    for row, answer in zip(rows, answers, strict=True):
        print(f"{printable(row['text']):<{width}}  {printable(answer):<9}  {row['answer_status']}")
    right = sum(answer == row["expected"] for row, answer in zip(rows, answers, strict=True))
    print(
        f"\n{right} of {len(rows)} match the expected category. The model is tiny, and the prompt was tuned on these.\n"
    )


class _Airflow:
    def __init__(self, home: Path, dags: Path) -> None:
        # Migrating the database of someone's own Airflow cannot be undone.
        if not (home / _MARKER).exists() and any((home / name).exists() for name in ("airflow.cfg", "airflow.db")):
            raise InputError(f"{home} is the home of another Airflow. Give --home a new folder.")
        self.log = home / "demo.log"
        try:
            home.mkdir(parents=True, exist_ok=True)
            (home / _MARKER).touch()
            self.log.write_text("")
        except OSError as error:
            raise InputError(f"The demo's home {home} cannot be written: {error}") from None
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith(_USER_SETTINGS)}
        self._environment |= {
            "AIRFLOW_HOME": str(home),
            "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "NO_COLOR": "1",
            "PYTHONUNBUFFERED": "1",
        }

    def run(self, *arguments: str, on_line: Callable[[str], None] = lambda line: None) -> None:
        # -P keeps an `airflow` folder in the current directory from being taken for the package.
        command = [sys.executable, "-P", "-m", "airflow", *arguments]
        with (
            self.log.open("a", encoding="utf-8", buffering=1) as log,
            subprocess.Popen(
                command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            ) as process,
        ):
            assert process.stdout is not None
            try:
                for line in process.stdout:
                    log.write(line)
                    on_line(line)
            except BaseException:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=_SECONDS_TO_SAVE)
                process.kill()
                raise
        if process.returncode:
            raise LLMError(f"`airflow {' '.join(arguments)}` failed. Its log is {self.log}")


def _run_with_ui(parent: Path, port: int) -> None:
    if any(find_spec(module) is None for module in _NEEDED):
        raise InputError('The demo needs more packages. Install "airflow-provider-llm[demo-ui]".')
    with needs_extra("demo-ui"):
        from airflow_provider_llm._demo import sandbox
    try:
        socket.create_server((sandbox.LOOPBACK, port)).close()
    except OSError as error:
        raise InputError(f"Port {port} cannot be used ({error.strerror}). Give --port another.") from None
    try:
        parent.mkdir(parents=True, exist_ok=True)
        # A new Airflow each time: the stand-ins forget everything, so earlier runs would have no records.
        home = Path(tempfile.mkdtemp(prefix="ui-", dir=parent))
    except OSError as error:
        raise InputError(f"The demo's home {parent} cannot be written: {error}") from None

    handlers = {number: signal.signal(number, signal.default_int_handler) for number in sandbox.STOP_SIGNALS}
    try:
        with suppress(KeyboardInterrupt):
            _serve(home, port)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    shutil.rmtree(home, ignore_errors=True)  # not after a failure, whose message points to the logs
    _say("Stopped Airflow and the stand-ins.")


def _serve(home: Path, port: int) -> None:
    import httpx

    from airflow_provider_llm._demo import example_dags, sandbox

    for reason in example_dags.install(home):
        _say(reason)
    password = secrets.token_urlsafe(12)
    (home / sandbox.PASSWORDS_FILE).write_text(json.dumps({sandbox.USER: password}))
    execution_port, base_port, *_ = _free_ports(1 + len(sandbox.OFFSETS), but_not=port)
    url = f"http://{sandbox.LOOPBACK}:{port}"
    _say(f"Starting Airflow, which takes a minute or so. Its logs are in {home}")

    with (
        sandbox.Processes(home, sandbox.sandbox_environment(home, port, execution_port, base_port)) as processes,
        httpx.Client(base_url=url, trust_env=False, timeout=90) as api,
    ):
        places = ("--base-port", str(base_port), "--secrets-dir", str(home), "--warehouse", str(home / "warehouse.db"))
        processes.start("stand-ins", "airflow_provider_llm._demo.services", *places)
        processes.wait_for((home / sandbox.VARIABLES_FILE).exists, "the stand-ins")
        processes.start("migration", "airflow", "db", "migrate")
        processes.finish("migration")
        processes.start("api-server", "airflow", "api-server", "--apps", "core")
        # Tasks get a server of their own: on SQLite, one process that serves both can wait for its own lock.
        processes.start("execution-api", "airflow", "api-server", "--apps", "execution", "--port", str(execution_port))
        processes.start("dag-processor", "airflow", "dag-processor")
        for name in ("scheduler", "triggerer"):
            processes.start(name, "airflow", name, "--skip-serve-logs")  # log servers listen on all interfaces

        login = {"username": sandbox.USER, "password": password}
        token = processes.wait_for(lambda: _reply(api, "POST", "/auth/token", login), "the API server")
        api.headers["Authorization"] = f"Bearer {token['access_token']}"
        health = f"http://{sandbox.LOOPBACK}:{execution_port}/execution/health"
        processes.wait_for(lambda: _reply(api, "GET", health), "the execution API")
        dag = f"/api/v2/dags/{_FIRST_DAG}"
        processes.wait_for(lambda: _reply(api, "GET", dag), "the example DAGs")
        if not _reply(api, "PATCH", f"{dag}?update_mask=is_paused", {"is_paused": False}):
            raise LLMError(f"{_FIRST_DAG} could not be unpaused. The logs are in {home}")
        processes.wait_for(lambda: (_reply(api, "GET", f"{dag}/dagRuns") or {}).get("dag_runs"), "today's run")

        print(f"Address:  {url}/dags/{_FIRST_DAG}\nUser:     {sandbox.USER}\nPassword: {password}", flush=True)
        _say(f"{_FIRST_DAG} is running: open its LLM tab. The answers are made up and cost nothing. Ctrl-C stops.")
        processes.wait_for(lambda: None, "Ctrl-C", math.inf)


def _free_ports(count: int, but_not: int) -> range:
    """Neighbouring ports, below those that the system hands to outgoing connections."""
    from airflow_provider_llm._demo import sandbox

    for _ in range(100):
        first = 20_000 + secrets.randbelow(10_000)
        candidates = range(first, first + count)
        with suppress(OSError), ExitStack() as held:
            for port in candidates:
                held.enter_context(socket.create_server((sandbox.LOOPBACK, port)))
            if but_not not in candidates:
                return candidates
    raise LLMError("There are no free ports for the stand-ins.")


def _reply(api: httpx.Client, method: str, path: str, body: object = None) -> Any:
    """None unless the server answers with a success."""
    import httpx

    with suppress(httpx.HTTPError):
        return api.request(method, path, json=body).raise_for_status().json()
    return None
