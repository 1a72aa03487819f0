"""Parses the command line and turns errors into one line and an exit code."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Sequence

from airflow_provider_llm import __version__
from airflow_provider_llm._cli import check, demo, evaluate, forget, jobs, purge, results, run, shapes, spend
from airflow_provider_llm._cli.terminal import printable
from airflow_provider_llm._core.contract.errors import InputError, LLMError

COMMANDS = (demo, run, evaluate, check, jobs, results, shapes, spend, purge, forget)
FAILED, BAD_INPUT, STOPPED = 1, 2, 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="airflow-llm", description="Run language models over whole tables.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.register(commands.add_parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments.execute(arguments)
    except KeyboardInterrupt as stop:
        resumable = arguments.execute in (run.execute, evaluate.execute, demo.execute)
        advice = " Saved answers are kept: run the same command to go on." if resumable else ""
        return _exit_with(STOPPED, f"Stopped.{advice} {stop}")
    except (LLMError, OSError) as error:
        return _exit_with(BAD_INPUT if isinstance(error, InputError) else FAILED, f"error: {error}")
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
    return 0


def _exit_with(code: int, message: str) -> int:
    print(printable(message).strip(), file=sys.stderr)
    return code
