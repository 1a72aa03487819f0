"""Throwaway databases. Each of the fixtures `postgres`, `mysql`, `sqlite`, `duckdb` and `snowflake` is an empty one
behind an Airflow connection, and `db` is each of them in turn. `mariadb` is one too, for the slow tests alone."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest

from tests.servers.support import free_port, require, serving

_INSTALLED = Path("/var/tmp/airflow-llm-tests")  # by .ci/run, where a user other than root can read them
_NUMBERS = count()
HEAVY = [pytest.mark.slow, pytest.mark.sweep]
PASSWORD = "dummy-secret"


def heavy(test):
    return pytest.mark.slow(pytest.mark.sweep(test))


@dataclass
class Db:
    conn_id: str
    fields: dict  # of the Airflow connection

    def connect(self):
        from airflow_provider_llm._airflow.access import AirflowAccess

        return AirflowAccess().database(self.conn_id).connect()

    def run(self, *statements, parameters=None):
        """Commits the statements, and returns the rows of the last."""
        with self.connect() as connection:
            cursor = connection.cursor()
            for statement in statements:
                cursor.execute(statement, *([parameters] if parameters else []))
            rows = [tuple(row) for row in cursor.fetchall()] if cursor.description else []
            connection.commit()
        return rows


def _named(monkeypatch, conn_id, **fields):
    monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps({"conn_type": conn_id, **fields}))
    return Db(conn_id, {"conn_type": conn_id, **fields})


def _program(name, *folders):
    return require(shutil.which(name, path=os.pathsep.join(map(str, folders))) or name)


@contextmanager
def _data_folder():
    with tempfile.TemporaryDirectory(prefix="llm-db-") as folder:
        yield Path(folder)


@contextmanager
def running_postgres():
    """Yields the fields of a connection to a new server."""
    import psycopg
    from tenacity import Retrying, stop_after_delay, wait_fixed

    initdb = _program("initdb", _INSTALLED / "postgres" / "bin", *Path("/usr/lib/postgresql").glob("*/bin")).resolve()
    as_nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups"  # Postgres refuses to run as root
    user = as_nobody.split() if os.getuid() == 0 else []
    port = free_port()
    with _data_folder() as data:
        if user:
            os.chown(data, 65534, 65534)
        options = ["-U", "tester", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run([*user, initdb, "-D", data, *options], check=True, stdout=subprocess.DEVNULL, cwd=data)
        server = [*user, initdb.with_name("postgres"), "-D", data, "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        with serving(server, f"tcp://127.0.0.1:{port}"):
            patiently = Retrying(stop=stop_after_delay(60), wait=wait_fixed(0.1), reraise=True)
            patiently(psycopg.connect, host="127.0.0.1", port=port, user="tester", dbname="postgres").close()
            yield {"host": "127.0.0.1", "port": port, "login": "tester", "password": PASSWORD, "schema": "postgres"}


@pytest.fixture(scope="session")
def postgres_server():
    with running_postgres() as fields:
        yield fields


@pytest.fixture(scope="session")
def mysql_server():
    port = free_port()
    with _data_folder() as data:
        mysqld = [_program("mysqld", _INSTALLED / "mysql" / "bin"), "--no-defaults", f"--datadir={data}/data"]
        mysqld += ["--user=root"] if os.getuid() == 0 else []
        mysqld += ["--innodb-flush-log-at-trx-commit=0", "--innodb-doublewrite=OFF", "--performance-schema=OFF"]
        subprocess.run([*mysqld, "--initialize-insecure"], check=True, capture_output=True)
        options = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={data}/s", "--mysqlx=OFF", "--skip-log-bin"]
        with serving([*mysqld, *options], f"tcp://127.0.0.1:{port}"):
            yield {"host": "127.0.0.1", "port": port, "login": "root", "extra": {"client": "mysql-connector-python"}}


@pytest.fixture(scope="session")
def mariadb_server():
    port = free_port()
    with _data_folder() as data:
        common = ["--no-defaults", f"--datadir={data}/data", *(["--user=root"] if os.getuid() == 0 else [])]
        mariadbd = _program("mariadbd", "/usr/sbin")
        install = [require("mariadb-install-db"), *common, "--auth-root-authentication-method=normal"]
        subprocess.run([*install, "--skip-name-resolve"], check=True, capture_output=True)
        options = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={data}/s", "--character-set-server=utf8mb4"]
        with serving([mariadbd, *common, *options], f"tcp://127.0.0.1:{port}"):
            yield {"host": "127.0.0.1", "port": port, "login": "root", "extra": {"client": "mysql-connector-python"}}


@pytest.fixture
def postgres(postgres_server, monkeypatch):
    name = f"test{next(_NUMBERS)}"
    with _named(monkeypatch, "postgres", **postgres_server).connect() as connection:
        connection.autocommit = True
        connection.cursor().execute(f"CREATE DATABASE {name}")
    return _named(monkeypatch, "postgres", **{**postgres_server, "schema": name})


def _mysql_database(server, monkeypatch):
    name = f"test{next(_NUMBERS)}"
    _named(monkeypatch, "mysql", **server).run(f"CREATE DATABASE {name}")
    return _named(monkeypatch, "mysql", **server, schema=name)


@pytest.fixture
def mysql(mysql_server, monkeypatch):
    return _mysql_database(mysql_server, monkeypatch)


@pytest.fixture
def mariadb(mariadb_server, monkeypatch):
    return _mysql_database(mariadb_server, monkeypatch)


@pytest.fixture
def sqlite(tmp_path, monkeypatch):
    return _named(monkeypatch, "sqlite", host=str(tmp_path / "test.sqlite"))


@pytest.fixture
def duckdb(tmp_path, monkeypatch):
    return _named(monkeypatch, "duckdb", host=str(tmp_path / "test.duckdb"))


@pytest.fixture
def snowflake(monkeypatch):
    import fakesnow

    # Should the patch ever miss, the connector finds only a port of ours that takes no calls.
    extra = {"account": "test", "database": "test", "host": "127.0.0.1", "port": free_port()}
    with fakesnow.patch():
        yield _named(monkeypatch, "snowflake", login="tester", password=PASSWORD, schema="public", extra=extra)


@pytest.fixture(
    params=["sqlite", "duckdb", *(pytest.param(name, marks=HEAVY) for name in ("postgres", "mysql", "snowflake"))]
)
def db(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def night(request, memory):
    """On SQLite, unless `nights.on` names other databases."""
    from tests.core.sql.nights import Night

    return Night(memory, request.getfixturevalue(getattr(request, "param", "sqlite")))
