"""`airflow-llm run`."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from airflow_provider_llm._cli.flags import add_declared, names
from airflow_provider_llm._cli.terminal import command_access, plain_console
from airflow_provider_llm._core.contract.arguments import CallArguments
from airflow_provider_llm._core.contract.declarations import with_defaults
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.sql import SQLTable, table_spelled


def register(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "Ask a model about each row of a table, and write the table back with the answers."
    parser = add_parser("run", help=summary, description=summary)
    parser.set_defaults(execute=execute)
    add_declared(parser, CallArguments)
    parser.add_argument("--json", action="store_true", help="Print only the receipt on stdout.")

    group = parser.add_argument_group("SQL tables", "SOURCE and --destination may be sql://CONN_ID/TABLE.")
    group.add_argument("--key", type=names, metavar="A,B", help="The columns that identify a row.")
    group.add_argument(
        "--delete-missing", action="store_true", help="Delete the destination's rows that the source no longer has."
    )


def execute(arguments: Namespace) -> None:
    from airflow_provider_llm._calls.runtime import CallRuntime
    from airflow_provider_llm._cli.summary import summary
    from airflow_provider_llm._core.contract.spec import TableSpec
    from airflow_provider_llm._core.groups.program import execute as execute_job

    if not arguments.destination and not arguments.estimate_only:
        raise InputError("--destination is missing: name the folder that the table is written to.")
    given = vars(arguments) | _sql_tables(arguments)
    job, console = TableSpec.of(with_defaults(CallArguments, given)), plain_console(stderr=True)
    with command_access(arguments.conn_id, console) as access:
        receipt, error = execute_job(job, CallRuntime(job, access, console))
    print(json.dumps(receipt, indent=2) if arguments.json else summary(receipt))
    if error:
        raise error


def _sql_tables(arguments: Namespace) -> dict[str, Any]:
    """The source and the destination, where they are spelt sql://CONN_ID/TABLE."""
    tables = {}
    for role in ("source", "destination"):
        if spelled := table_spelled(getattr(arguments, role) or ""):
            conn_id, name = spelled
            if not (conn_id and name) or "@" in conn_id:  # the text is not quoted, since it may hold a password
                raise InputError(f"The {role} must read sql://CONN_ID/TABLE, with the id of an Airflow connection.")
            if not arguments.key:
                raise InputError(f"--key is missing: name the columns that identify a row of {name}.")
            deletes = role == "destination" and arguments.delete_missing
            tables[role] = SQLTable(name, conn_id=conn_id, key=arguments.key, delete_missing=deletes)
    if arguments.key is not None and not tables:
        raise InputError("--key needs a SOURCE or a --destination that reads sql://CONN_ID/TABLE.")
    if arguments.delete_missing and "destination" not in tables:
        raise InputError("--delete-missing needs --destination sql://CONN_ID/TABLE.")
    return tables
