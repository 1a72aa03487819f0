"""`airflow-llm check`."""

from __future__ import annotations

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable

from airflow_provider_llm._cli.flags import CONN_ID_HELP, json_object, place
from airflow_provider_llm._cli.terminal import aligned, command_access, printable
from airflow_provider_llm._core.contract.errors import InputError, LLMError
from airflow_provider_llm._core.contract.words import counted, dollars

_WAIT_SECONDS = 120
_TRIAL_OPTIONS = ("yes", "wait", "max_tokens", "prices", "save_exchanges")


def register(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "Test a connection, bucket and role, or with --trial a whole small job."
    exits = "Each check is ok, failed or unchecked. The exit code is 1 if any failed."
    free = "Without --trial, no model is called and no job is made."
    parser = add_parser("check", help=summary, description=f"{summary} {free} {exits}")
    parser.set_defaults(execute=execute)
    add = parser.add_argument
    add("--model", required=True, metavar="SERVICE:MODEL", help="as in the task")
    add("--conn-id", metavar="ID", help=CONN_ID_HELP)
    add("--options", type=json_object, metavar="JSON", help="the task's options, such as role_arn and staging_uri")
    add("--work-dir", type=place, metavar="FOLDER", help="also write, read and delete a probe here")
    add("--destination", type=place, metavar="FOLDER", help="and here")
    add("--json", action="store_true", help="print the checks as JSON")
    add = parser.add_argument_group("trial").add_argument
    add("--trial", action="store_true", help="also buy a few answers, on demand and in batch; asks first")
    add("--yes", action="store_true", help="agree to the cost without being asked")
    add("--wait", type=_seconds, metavar="SECONDS", help=f"how long to wait for the jobs (default: {_WAIT_SECONDS})")
    add("--max-tokens", type=int, metavar="N", help="as in the task")
    add("--prices", type=json_object, metavar="JSON", help="as in the task")
    add("--save-exchanges", type=place, metavar="FILE", help="write the requests and replies here, with no secrets")


def _seconds(given: str) -> int:
    if not given.isdecimal():
        raise ArgumentTypeError("must be a whole number of seconds")
    return int(given)


def execute(arguments: Namespace) -> None:
    from airflow_provider_llm._backends import backends
    from airflow_provider_llm._backends.checks import check_folder, check_service
    from airflow_provider_llm._backends.findings import Finding
    from airflow_provider_llm._core.contract.settings import Target

    for name in () if arguments.trial else _TRIAL_OPTIONS:
        if (value := getattr(arguments, name)) is not None and value is not False:
            raise InputError(f"--{name.replace('_', '-')} goes with --trial.")
    target = Target.parse(arguments.model, arguments.conn_id, arguments.options)
    if target.service == "bentoml":  # a task waits ten minutes for it to be ready
        target = target.model_copy(update={"options": {"ready_timeout": 0, **target.options}})
    with command_access(arguments.conn_id) as access:
        given = {"work_dir": arguments.work_dir, "destination": arguments.destination}
        folders = {name: access.location(uri) for name, uri in given.items() if uri}
        backend, figures = backends(access).get(target), {}
        findings = list(check_service(backend))
        findings += [check_folder(name, folder) for name, folder in folders.items()]
        if arguments.trial and any(f.outcome == "failed" and f.check in ("connection", "work_dir") for f in findings):
            findings.append(Finding("trial", "unchecked", "It needs a connection and a work_dir that work."))
        elif arguments.trial:
            from airflow_provider_llm._cli.trial import Trial

            trial = Trial(backend, arguments, access)
            findings += trial.run(_WAIT_SECONDS if arguments.wait is None else arguments.wait)
            figures = trial.figures()
            if arguments.save_exchanges:
                trial.save_exchanges(arguments.save_exchanges, findings)
    failed = [each.check for each in findings if each.outcome == "failed"]
    if arguments.json:
        report = {"failed": failed, "checks": [each._asdict() for each in findings]}
        print(json.dumps(report | ({"trial": figures} if figures else {}), indent=2))
    else:
        print(aligned([(each.outcome, each.check, each.detail) for each in findings]))
        if figures:
            cost = "an unknown amount" if figures["cost_usd"] is None else dollars(figures["cost_usd"])
            spent = f"The trial has cost {cost} for {counted(figures['requests'], 'request')}"
            way_on = "Its records are in" if figures["pending"] else "To buy a new one, delete"
            print(f"\n{spent}. {way_on} {printable(figures['folder'])}")
    if failed:
        raise LLMError(f"These checks failed: {', '.join(failed)}.")
