"""`airflow-llm results`."""

from __future__ import annotations

import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, get_args

from airflow_provider_llm._cli.flags import CONN_ID_HELP, place
from airflow_provider_llm._cli.terminal import command_access
from airflow_provider_llm._core.contract.arguments import OutputFormat
from airflow_provider_llm._core.contract.errors import InputError, LLMError

if TYPE_CHECKING:
    from airflow_provider_llm._core.contract.results import Result
    from airflow_provider_llm._core.storage.locations import Location


log = logging.getLogger(__name__)

SERVICES = ("bedrock", "openai", "azure", "anthropic", "gemini", "vertex", "vllm")
_BEDROCK_MANIFEST = "manifest.json.out"  # `*.out` matches it along with the results


def register(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "Turn a service's batch result files into a table."
    exits = "Each line becomes a row. So does one that cannot be read, and then the exit code is 1."
    parser = add_parser("results", help=summary, description=f"{summary} {exits}")
    parser.set_defaults(execute=execute)
    add = parser.add_argument
    add("files", nargs="+", type=place, metavar="FILE", help="JSON lines, which may be gzipped: a path or URI")
    add("--service", required=True, choices=SERVICES, help="which service wrote them")
    add("--destination", required=True, type=place, metavar="PLACE", help="a folder, or a .csv or .xlsx file")
    add("--output-format", choices=get_args(OutputFormat), default="parquet", help="default: parquet")
    add("--conn-id", metavar="ID", help=f"for s3:// and gs:// URIs, {CONN_ID_HELP}")
    add("--json", action="store_true", help="print only the receipt on stdout")


def execute(arguments: Namespace) -> None:
    from airflow_provider_llm._cli.summary import summary
    from airflow_provider_llm._core.direct.foreign import write_results
    from airflow_provider_llm._core.job.inputs import destination_at
    from airflow_provider_llm._core.parsing.types import AnswerType
    from airflow_provider_llm._core.run.clock import Clock

    with command_access(arguments.conn_id) as access:
        destination = destination_at(arguments.destination, arguments.output_format, access)
        assert destination is not None
        files = _result_files(
            [access.location(name) for name in arguments.files], access.location(arguments.destination)
        )
        clock = Clock()
        destination.check(None, None)
        destination.reserve(None, clock)
        lines = _Lines(files, arguments.service)
        receipt, _ = write_results(lines, AnswerType(), destination, clock)
    if arguments.json:
        print(json.dumps({**receipt, "unreadable_lines": lines.unreadable}, indent=2))
    else:
        print(summary(receipt, leave_out=("Answers", "Cost")))
    if lines.unreadable:
        hint = f" Did {arguments.service} write these files?" if lines.unreadable == receipt["rows"] else ""
        raise LLMError(f"Unreadable lines, kept as error rows: {lines.unreadable:,}. {lines.first_fault}{hint}")


def _result_files(given: Sequence[Location], destination: Location) -> list[Location]:
    files = []
    for file in {str(file): file for file in given}.values():
        with _reading(file):
            is_file = file.fs.isfile(file.path)
        if not is_file:
            raise InputError(f"{file} is not a file that can be read. Name each result file.")
        if file.is_within(destination):
            raise InputError(f"The destination {destination} holds {file.name}. Choose another folder.")
        if file.name == _BEDROCK_MANIFEST:
            log.info(f"Left out {file}, which holds only a job's totals.")
        else:
            files.append(file)
    if not files:
        raise InputError("There is no result file among those named.")
    return files


@contextmanager
def _reading(file: Location) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file system and each compression has errors of its own
        raise LLMError(f"{file} cannot be read, so no table was written: {error}") from None


class _Lines:
    """The results in some files, with a count of those that could not be read."""

    def __init__(self, files: Sequence[Location], service: str) -> None:
        self._files = files
        self._service = service
        self.unreadable = 0
        self.first_fault: str | None = None

    def __iter__(self) -> Iterator[Result]:
        from airflow_provider_llm._core.contract.results import UNREADABLE_LINE
        from airflow_provider_llm._formats.result_files import read_result_file

        for file in self._files:
            with _reading(file):
                for result in read_result_file(file, self._service):
                    if result.error_code == UNREADABLE_LINE:
                        self.unreadable += 1
                        self.first_fault = self.first_fault or result.error
                    yield result
