"""Writes the sample of tables in each database.

Run it with `python -m pytest -m "" -p tests.core.sql.conftest tests/frozen/make_tables.py`.
A released sample is never changed.
"""

import json
import shutil
from pathlib import Path

from airflow_provider_llm._core.storage.versions import FORMAT_VERSION
from tests.core.sql.nights import LASTING, everywhere
from tests.harness import Triage

SAMPLE = Path(__file__).parent / f"v{FORMAT_VERSION}_tables"
# For each destination, the table that its task reads.
SOURCES = {"triage": "tickets", "notes": "notes"}
DEFINITIONS = {
    "sqlite": "SELECT sql FROM sqlite_master WHERE name = '{0}'",
    "duckdb": "SELECT sql FROM duckdb_tables() WHERE table_name = '{0}'",
    "mysql": "SHOW CREATE TABLE {0}",
    "postgres": "SELECT 'CREATE TABLE {0} (' || string_agg(attname || ' ' || format_type(atttypid, atttypmod), ', ' "
    "ORDER BY attnum) || ', ' || (SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = '{0}'::regclass "
    "AND contype = 'p') || ')' FROM pg_attribute WHERE attrelid = '{0}'::regclass AND attnum > 0",
}


def respond(call):
    return LASTING if call.prompt == "bad" else json.dumps({"category": "billing", "urgent": call.prompt == "a"})


def run(night, into, **changes):
    source = night.query(f"SELECT id, text, price, updated_at FROM {SOURCES[into]}")
    job = {"source": source, "task_id": into, "output_type": Triage, "max_failed_fraction": 1}
    return night.run(into=into, **job | changes)


def literal(value):
    if value is None or isinstance(value, int | float):
        return "NULL" if value is None else repr(value)
    return "'{}'".format(str(value).replace("'", "''"))


def dump(night, table):
    if night.dialect == "snowflake":
        columns = ", ".join(f"{name} {kind}" for name, kind, *_ in night.sql(f"DESCRIBE TABLE {table}"))
        yield f"CREATE TABLE {table} ({columns}, PRIMARY KEY (ID))"
    else:
        yield " ".join(night.sql(DEFINITIONS[night.dialect].format(table))[0][-1].split()).rstrip(";")
    for row in night.read("*", table):
        yield f"INSERT INTO {table} VALUES ({', '.join(map(literal, row))})"


@everywhere
def test_make(night):
    night.service.respond = respond
    price = "NUMERIC" if night.dialect in ("postgres", "sqlite") else "DECIMAL(10, 2)"
    rows = ", ".join(f"({id_}, '{text}', 12.5, {night.now()})" for id_, text in enumerate(["a", "b", "c", "bad"], 1))
    for into, source in SOURCES.items():
        columns = f"id INTEGER PRIMARY KEY, text VARCHAR(200), price {price}, updated_at TIMESTAMP"
        night.sql(f"CREATE TABLE {source} ({columns})", f"INSERT INTO {source} VALUES {rows}")
        assert run(night, into)["counts"]["ok"] == 3
    shutil.copytree(night.bench.work_dir, SAMPLE / night.dialect / "work")
    statements = [f"{line};\n" for table in ("tickets", *SOURCES) for line in dump(night, table)]
    (SAMPLE / night.dialect / "tables.sql").write_text("".join(statements))
