"""The arguments of `airflow-llm demo`."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

from airflow_provider_llm._calls.access import home_folder
from airflow_provider_llm._core.contract.errors import InputError

_DEFAULT_PORT = 8080


def register(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "Sort 24 support tickets with a small local model, through real Airflow."
    with_ui = "With --ui, start Airflow with the example DAGs and stand-ins for their services, until Ctrl-C."
    parser = add_parser("demo", help=summary, description=f"{summary} {with_ui}")
    parser.add_argument("--home", type=Path, metavar="DIR", help="its Airflow home (default: ~/.airflow-llm/demo)")
    parser.add_argument("--ui", action="store_true", help="serve Airflow's UI on 127.0.0.1; needs no account")
    parser.add_argument("--port", type=_port, help=f"the UI's port (default: {_DEFAULT_PORT})")
    parser.set_defaults(execute=execute)


def _port(given: str) -> int:
    if not given.isdecimal() or not 1 <= int(given) <= 65_535:
        raise ArgumentTypeError("must be a number from 1 to 65535")
    return int(given)


def execute(arguments: Namespace) -> None:
    home = (arguments.home or home_folder() / "demo").expanduser().absolute()
    if arguments.ui:
        from airflow_provider_llm._cli.demo_ui import run_ui_demo

        run_ui_demo(home, arguments.port or _DEFAULT_PORT)
    elif arguments.port:
        raise InputError("--port needs --ui.")
    else:
        from airflow_provider_llm._cli.demo import run_demo

        run_demo(home)
