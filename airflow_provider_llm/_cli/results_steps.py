"""What `airflow-llm results` does and shows."""

from __future__ import annotations

import json
import logging
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from airflow_provider_llm._cli.access import command_access
from airflow_provider_llm._cli.summary import summary
from airflow_provider_llm._core.contract.errors import InputError, LLMError
from airflow_provider_llm._core.contract.results import UNREADABLE_LINE, Result
from airflow_provider_llm._core.direct.foreign import write_results
from airflow_provider_llm._core.job.inputs import destination_at
from airflow_provider_llm._core.parsing.types import AnswerType
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._formats.result_files import read_result_file

log = logging.getLogger(__name__)

_BEDROCK_MANIFEST = "manifest.json.out"  # `*.out` matches it along with the results


class _Lines:
    """The results in some files, with a count of those that could not be read."""

    def __init__(self, files: Sequence[Location], service: str) -> None:
        self._files = files
        self._service = service
        self.unreadable = 0
        self.first_fault: str | None = None

    def __iter__(self) -> Iterator[Result]:
        for file in self._files:
            with _reading(file):
                for result in read_result_file(file, self._service):
                    if result.error_code == UNREADABLE_LINE:
                        self.unreadable += 1
                        self.first_fault = self.first_fault or result.error
                    yield result


def convert_results(arguments: Namespace) -> None:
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
