"""What `airflow-llm demo` does and shows."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from airflow_provider_llm._cli.summary import summary
from airflow_provider_llm._cli.terminal import plain_console
from airflow_provider_llm._cli.text import printable
from airflow_provider_llm._core.contract.errors import InputError, LLMError
from airflow_provider_llm._core.sources.files.manifests import MANIFEST
from airflow_provider_llm._demo import triage

# The lines of the task's log that are worth showing: progress, and the reason for a failure.
_NEWS = re.compile(r"On demand: .*? requests done|Loading \S+/\S+|Airflow(?:Fail)?Exception: .*")

_MARKER = ".airflow-llm-demo"
_USER_SETTINGS = ("AIRFLOW__", "AIRFLOW_CONFIG", "AIRFLOW_HOME", "_AIRFLOW")
_SECONDS_TO_SAVE = 8


def run_demo(home: Path) -> None:
    if missing := [name for name in ("mistralrs", "huggingface_hub") if find_spec(name) is None]:
        raise InputError(f'{missing[0]} is not installed. Install "airflow-provider-llm[local]".')
    airflow = DemoAirflow(home, dags=Path(triage.__file__).with_name("dags"))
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


class DemoAirflow:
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
