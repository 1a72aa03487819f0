"""The demo's processes, and their environment, in which every service's address leads to a stand-in."""

from __future__ import annotations

import json
import os
import secrets
import signal
import site
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

import psutil  # type: ignore[import-untyped]

from airflow_provider_llm._core.contract.errors import LLMError

# From the base port. Bedrock's also serves S3, and Hugging Face's also serves the Hub.
OFFSETS = {"bedrock": 0, "openai": 1, "oci": 2, "huggingface": 3, "bentoml": 4}
CONNECTIONS_FILE = "connections.json"
VARIABLES_FILE = "variables.json"
LOOPBACK = "127.0.0.1"
USER = "admin"
PASSWORDS_FILE = "passwords.json"
# Only these are passed on, so no credential, connection, proxy or Airflow setting is.
_INHERITED = ("PATH", "LANG", "LC_", "TMPDIR", "USER", "LOGNAME", "PYTHON", "LD_LIBRARY_PATH", "DYLD_")
_SETTINGS = {
    "CORE__EXECUTOR": "LocalExecutor",
    "CORE__PARALLELISM": "4",
    "CORE__LOAD_EXAMPLES": "false",
    "CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
    "CORE__SIMPLE_AUTH_MANAGER_USERS": f"{USER}:admin",
    "API__HOST": LOOPBACK,
    "API__WORKERS": "1",
    "SECRETS__BACKEND": "airflow.secrets.local_filesystem.LocalFilesystemBackend",
    "DAG_PROCESSOR__PARSING_PROCESSES": "1",
    "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    # A busy laptop must not look like a dead process.
    "CORE__DAGBAG_IMPORT_TIMEOUT": "240",
    "DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "300",
    "TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "120",
    "TRIGGERER__RUNNER_HEALTH_CHECK_THRESHOLD": "120",
    "WORKERS__EXECUTION_API_TIMEOUT": "60",
}

T = TypeVar("T")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_GRACE_SECONDS = 5
_POLL_SECONDS = 0.5


def sandbox_environment(home: Path, port: int, execution_port: int, base_port: int) -> dict[str, str]:
    urls = {service: f"http://{LOOPBACK}:{base_port + offset}" for service, offset in OFFSETS.items()}
    files = {"connections_file_path": str(home / CONNECTIONS_FILE), "variables_file_path": str(home / VARIABLES_FILE)}
    settings = _SETTINGS | {
        "API__PORT": str(port),
        "API__BASE_URL": f"http://{LOOPBACK}:{port}",
        "API_AUTH__JWT_SECRET": secrets.token_hex(32),
        "CORE__EXECUTION_API_SERVER_URL": f"http://{LOOPBACK}:{execution_port}/execution/",
        "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(home / PASSWORDS_FILE),
        # SQLite has one writer at a time, and by default the others give up after five seconds.
        "DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{home}/airflow.db?timeout=60",
        "SECRETS__BACKEND_KWARGS": json.dumps(files),
    }
    inherited = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # every task would compile the SDKs again
    return {
        **inherited,
        **{f"AIRFLOW__{name}": value for name, value in settings.items()},
        "AIRFLOW_HOME": str(home),
        # Hides ~/.aws, ~/.oci and the Hub's token, but not packages installed with --user.
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "AWS_ENDPOINT_URL": urls["bedrock"],
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "OPENAI_BASE_URL": f"{urls['openai']}/v1",
        "HF_ENDPOINT": urls["huggingface"],
        "NO_PROXY": "*",
        "NO_COLOR": "1",
    }


class Processes:
    def __init__(self, folder: Path, environment: Mapping[str, str]) -> None:
        self._folder = folder
        self._environment = environment
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._family: set[psutil.Process] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # A second Ctrl-C must not leave half of them running.
        handlers = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
        try:
            self._note_family()
            for process in self._running.values():
                process.terminate()
            give_up = time.monotonic() + _GRACE_SECONDS
            for process in self._running.values():
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, give_up - time.monotonic()))
            self._note_family()
            for member in self._family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            psutil.wait_procs(self._family, _GRACE_SECONDS)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def start(self, name: str, module: str, *arguments: str) -> None:
        with self._log(name).open("ab") as log:
            self._running[name] = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                env=self._environment,
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C reaches only us, so the family is whole when it is listed
            )

    def finish(self, name: str) -> None:
        """Wait for a program that is meant to end."""
        if self._running[name].wait():
            raise LLMError(f"The {name} failed. Its log is {self._log(name)}")
        del self._running[name]

    def wait_for(self, condition: Callable[[], T | None], what: str, seconds: float = 600) -> T:
        """The first true value of `condition()`. Fails as soon as one of the programs ends."""
        give_up = time.monotonic() + seconds
        while not (value := condition()):
            self._note_family()
            for name, process in self._running.items():
                if process.poll() is not None:
                    raise LLMError(f"The {name} process ended. Its log is {self._log(name)}")
            if time.monotonic() > give_up:
                raise LLMError(f"Gave up waiting for {what}. The logs are in {self._folder}")
            time.sleep(_POLL_SECONDS)
        return value

    def _log(self, name: str) -> Path:
        return self._folder / f"{name}.log"

    def _note_family(self) -> None:
        """Tasks have process groups of their own, and cannot be found once their parent has died."""
        self._family = {member for member in self._family if member.is_running()}
        for process in self._running.values():
            if process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    leader = psutil.Process(process.pid)
                    self._family |= {leader, *leader.children(recursive=True)}
