"""What `airflow-llm demo --ui` does: Airflow, the example DAGs and their stand-ins, all on loopback."""

from __future__ import annotations

import json
import math
import secrets
import shutil
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import httpx

from airflow_provider_llm._cli.text import printable
from airflow_provider_llm._core.contract.errors import InputError, LLMError, needs_extra
from airflow_provider_llm._demo import ports
from airflow_provider_llm._demo.sandbox import LOOPBACK, PASSWORDS_FILE, USER, sandbox_environment

with needs_extra("testing"):
    from airflow_provider_llm._demo.sandbox import STOP_SIGNALS, Processes

_FIRST_DAG = "bedrock_table"
_NEEDED = {"airflow.providers.amazon": "aws", "s3fs": "aws", "moto": "testing", "flask_cors": "testing"}
_OPTIONAL_EXAMPLES = {"embeddings.py": "openai", "oci_gpu.py": "oci"}  # each an extra and its module


def run_ui_demo(parent: Path, port: int) -> None:
    if missing := sorted({extra for module, extra in _NEEDED.items() if find_spec(module) is None}):
        raise InputError(f'The demo needs more packages. Install "airflow-provider-llm[{",".join(missing)}]".')
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError as error:
        raise InputError(f"Port {port} cannot be used ({error.strerror}). Give --port another.") from None
    try:
        parent.mkdir(parents=True, exist_ok=True)
        # A new Airflow each time: the stand-ins forget everything, so earlier runs would have no records.
        home = Path(tempfile.mkdtemp(prefix="ui-", dir=parent))
    except OSError as error:
        raise InputError(f"The demo's home {parent} cannot be written: {error}") from None

    handlers = {number: signal.signal(number, signal.default_int_handler) for number in STOP_SIGNALS}
    try:
        with suppress(KeyboardInterrupt):
            _serve(home, port)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    shutil.rmtree(home, ignore_errors=True)  # not after a failure, whose message points to the logs
    _say("Stopped Airflow and the stand-ins.")


def _serve(home: Path, port: int) -> None:
    _copy_examples(home / "dags")
    password = secrets.token_urlsafe(12)
    (home / PASSWORDS_FILE).write_text(json.dumps({USER: password}))
    execution_port, base_port, *_ = _free_ports(1 + len(ports.OFFSETS), but_not=port)
    url = f"http://{LOOPBACK}:{port}"
    _say(f"Starting Airflow, which takes a minute or so. Its logs are in {home}")

    with (
        Processes(home, sandbox_environment(home, port, execution_port, base_port)) as processes,
        httpx.Client(base_url=url, trust_env=False, timeout=90) as api,
    ):
        places = ("--base-port", str(base_port), "--secrets-dir", str(home))
        processes.start("stand-ins", "airflow_provider_llm._demo.services", *places)
        processes.wait_for((home / ports.VARIABLES_FILE).exists, "the stand-ins")
        processes.start("migration", "airflow", "db", "migrate")
        processes.finish("migration")
        processes.start("api-server", "airflow", "api-server", "--apps", "core")
        # Tasks get a server of their own: on SQLite, one process that serves both can wait for its own lock.
        processes.start("execution-api", "airflow", "api-server", "--apps", "execution", "--port", str(execution_port))
        processes.start("dag-processor", "airflow", "dag-processor")
        for name in ("scheduler", "triggerer"):
            processes.start(name, "airflow", name, "--skip-serve-logs")  # log servers listen on all interfaces

        login = {"username": USER, "password": password}
        token = processes.wait_for(lambda: _reply(api, "POST", "/auth/token", login), "the API server")
        api.headers["Authorization"] = f"Bearer {token['access_token']}"
        health = f"http://{LOOPBACK}:{execution_port}/execution/health"
        processes.wait_for(lambda: _reply(api, "GET", health), "the execution API")
        dag = f"/api/v2/dags/{_FIRST_DAG}"
        processes.wait_for(lambda: _reply(api, "GET", dag), "the example DAGs")
        if not _reply(api, "PATCH", f"{dag}?update_mask=is_paused", {"is_paused": False}):
            raise LLMError(f"{_FIRST_DAG} could not be unpaused. The logs are in {home}")
        processes.wait_for(lambda: (_reply(api, "GET", f"{dag}/dagRuns") or {}).get("dag_runs"), "today's run")

        print(f"Address:  {url}/dags/{_FIRST_DAG}\nUser:     {USER}\nPassword: {password}", flush=True)
        _say(f"{_FIRST_DAG} is running: open its LLM tab. The answers are made up and cost nothing. Ctrl-C stops.")
        processes.wait_for(lambda: None, "Ctrl-C", math.inf)


def _copy_examples(dags: Path) -> None:
    in_wheel = Path(ports.__file__).with_name("examples")
    examples = in_wheel if in_wheel.is_dir() else in_wheel.parents[2] / "dags_examples"
    dags.mkdir()
    for file in sorted(examples.glob("*.py")):
        if (extra := _OPTIONAL_EXAMPLES.get(file.name)) and find_spec(extra) is None:
            _say(f'The example {file.stem} is left out. It needs "airflow-provider-llm[{extra}]".')
        else:
            shutil.copy(file, dags)


def _free_ports(count: int, but_not: int) -> range:
    """Neighbouring ports, below those that the system hands to outgoing connections."""
    for _ in range(100):
        first = 20_000 + secrets.randbelow(10_000)
        candidates = range(first, first + count)
        with suppress(OSError), ExitStack() as held:
            for port in candidates:
                held.enter_context(socket.create_server((LOOPBACK, port)))
            if but_not not in candidates:
                return candidates
    raise LLMError("There are no free ports for the stand-ins.")


def _reply(api: httpx.Client, method: str, path: str, body: object = None) -> Any:
    """None unless the server answers with a success."""
    with suppress(httpx.HTTPError):
        return api.request(method, path, json=body).raise_for_status().json()
    return None


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)
