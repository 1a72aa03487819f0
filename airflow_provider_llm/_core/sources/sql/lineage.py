"""Whether a query reads a given table, found out without running the query."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.contract.sql import Database
from airflow_provider_llm._core.sources.sql.statement import explained, is_passing, with_dollar_names, without_semicolon

_QUOTED = r'"(?:[^"]|"")*"|`(?:[^`]|``)*`'
_STRING, _ESCAPED_STRING = r"'(?:[^']|'')*'", r"'(?:[^'\\]|\\.|'')*'"
# What is passed over, and a part of a name.
_LEXICONS = {
    "mysql": (rf"{_ESCAPED_STRING}|(?:--(?=\s)|#)[^\n]*|/\*M?!\d*", rf'"(?:[^"\\]|\\.|"")*"|{_QUOTED}|[\w$]+'),
    "snowflake": (rf"{_ESCAPED_STRING}|\$\$.*?\$\$|(?:--|//)[^\n]*", rf"{_QUOTED}|[\w$]+"),
    "sqlite": (r"--[^\n]*", rf"{_QUOTED}|{_STRING}|\[[^\]]*\]|[\w$]+"),
}
_ENDS_OF_FROM = {"SELECT", "WHERE", "GROUP", "ORDER", "LIMIT", "INTO", ";"}
_STARTS = ("", "(", "AS", ";")


class Reads(Enum):
    NO = auto()
    ALSO = auto()  # that table and others
    ONLY = auto()
    UNKNOWN = auto()


class _Hidden(Enum):
    HERE = auto()  # may be any table of this server
    ANYWHERE = auto()  # or of another


# The names that a server goes by, and tables of it.
_Found = tuple[Set[Any], Set[Any]]


def reads_table(source: Database, sql: str, parameters: Any, destination: Database, table: str) -> Reads:
    if source.dialect != destination.dialect:
        return Reads.NO
    if source.dialect not in _FINDERS:
        return Reads.UNKNOWN
    written = _find(destination, f"SELECT * FROM {destination.quote_table(table)}", None, table)
    return _verdict(_find(source, without_semicolon(sql), parameters), written) if written[1] else Reads.NO


def _verdict(source: _Found, destination: _Found) -> Reads:
    (here, read), (there, written) = source, destination
    if here & there and read & written - set(_Hidden):
        return Reads.ONLY if read <= written - {_Hidden.HERE} else Reads.ALSO
    hidden = set(_Hidden) if here & there else {_Hidden.ANYWHERE}
    return Reads.UNKNOWN if hidden & (read | written) else Reads.NO


def _find(database: Database, sql: str, parameters: Any, table: str | None = None) -> _Found:
    """With `table`, the query is ours and reads only that table, which need not exist."""
    with database.connect() as connection:
        session = _Explainer(database, connection, sql, parameters, table)
        with session.explained():
            try:
                return _FINDERS[database.dialect](session)
            except Exception as error:  # drivers share no base class
                if isinstance(error, LLMError) or is_passing(error):
                    raise
                return set(), {_Hidden.ANYWHERE}  # the catalog is closed to this user, or is a look-alike's


class _Explainer:
    def __init__(self, database: Database, connection: Any, sql: str, parameters: Any, table: str | None) -> None:
        self.database, self.connection, self.cursor = database, connection, connection.cursor()
        self.sql, self.parameters, self.table = sql, parameters, table

    def explained(self) -> Any:
        return explained(f"The query on {self.database.conn_id!r}", self.parameters, self.database.secrets)

    def rows(self, sql: str, parameters: Any = None) -> list[tuple[Any, ...]]:
        self.cursor.execute(sql, *([parameters] if parameters else []))
        rows = self.cursor.fetchall() if self.cursor.description else []
        return [tuple(row.values() if isinstance(row, dict) else row) for row in rows]

    def offered(self, sql: str) -> list[dict[str, Any]]:
        """Rows by their columns' names. There are none if the database lacks the thing, or the user a privilege."""
        try:
            rows = self.rows(sql)
        except Exception as error:
            if is_passing(error):
                raise
            return []
        names = [column[0].lower() for column in self.cursor.description]
        return [dict(zip(names, row, strict=True)) for row in rows]

    def plan(self, explain: str) -> list[tuple[Any, ...]]:
        sql = with_dollar_names(self.sql, self.parameters) if self.database.placeholder == "?" else self.sql
        with self.explained():
            return [] if self.table else self.rows(f"{explain} {sql}", self.parameters)

    def follow(self, home: tuple[str, ...], look_up: Callable[[Name, tuple[str, ...]], Iterable[Any]]) -> set[Any]:
        """`look_up` is given a name and its full form. It gives tables, or the text of a view or a function."""
        found: set[Any] = set()
        seen, texts = set(), [(self.sql, home)]
        for text, place in texts:
            for name in _names_in(text, self.database.dialect):
                full = (*place[: max(len(place) + 1 - len(name.parts), 0)], *name.parts)
                if (name, full) not in seen and len(full) == len(home) + 1:
                    seen.add((name, full))
                    items = set(look_up(name, full))
                    texts += [(item, full[:-1]) for item in items if isinstance(item, str)]
                    found |= {item for item in items if not isinstance(item, str)}
                    if name.is_table and not items and not name.is_call and not self.table:
                        found.add(_Hidden.HERE)
        return found


# Planning locks each table that the query names, even one that the plan does without. From those, and from the
# functions that were not inlined, this goes on to partitions, and to what views and functions are made of.
_POSTGRES = r"""
WITH RECURSIVE found(class, id) AS (
    SELECT 'pg_class'::regclass::oid, unnest(%(tables)s::oid[])
    UNION SELECT 'pg_proc'::regclass::oid, oid FROM pg_proc WHERE lower(proname) = ANY(%(calls)s::text[])
        OR (lower(proname) = ANY(%(named)s::text[]) AND NOT proretset)
    UNION SELECT next.* FROM found, LATERAL (
        SELECT class, inhrelid FROM pg_inherits WHERE class = 'pg_class'::regclass AND inhparent = id
        UNION SELECT refclassid, refobjid FROM pg_depend WHERE classid = 'pg_proc'::regclass AND classid = class
            AND objid = id
        UNION SELECT refclassid, refobjid FROM pg_rewrite r JOIN pg_depend ON classid = r.tableoid AND objid = r.oid
            WHERE class = 'pg_class'::regclass AND ev_class = id AND ev_type = '1'
        UNION SELECT class, called.oid FROM pg_proc p, regexp_matches(lower(p.prosrc), '(\w+)"?\s*\(', 'g') word,
            pg_proc called WHERE class = p.tableoid AND p.oid = id AND id >= 16384 AND called.proname = word[1]::name
    ) next
)
SELECT oid::bigint, CASE relkind WHEN 'f' THEN 'ANYWHERE' END FROM found JOIN pg_class ON class = tableoid AND oid = id
WHERE relkind IN ('r', 'p', 'f') AND id >= 16384
UNION SELECT NULL, CASE WHEN proname ~ '^dblink' THEN 'ANYWHERE' ELSE 'HERE' END
FROM found JOIN pg_proc p ON class = p.tableoid AND p.oid = id JOIN pg_language l ON l.oid = prolang
WHERE proname ~ '^(dblink|crosstab|connectby|ts_stat)|_to_xml' OR (id >= 16384 AND lanname NOT IN ('c', 'internal')
    AND (lanname NOT IN ('sql', 'plpgsql') OR prosrc ~* '\m(from|table|execute|update|merge)\M'))"""


def _postgres(session: _Explainer) -> _Found:
    session.connection.autocommit = False
    session.rows("SET TRANSACTION READ ONLY")
    plan = "\n".join(line for (line,) in session.plan("EXPLAIN (VERBOSE, COSTS OFF)"))
    if session.table:
        tables = session.rows("SELECT to_regclass(%s)::oid", [session.database.quote_table(session.table)])
    else:
        tables = session.rows("SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND relation >= 16384")
    calls, named = (re.findall(r'(\w+)"?\s*\(', text.lower()) for text in (plan, session.sql))
    rows = session.rows(_POSTGRES, {"tables": [oid for (oid,) in tables if oid], "calls": calls, "named": named})
    [(*database, started, is_replica)] = session.rows(
        "SELECT system_identifier, current_database(), extract(epoch FROM pg_postmaster_start_time()),"
        " pg_is_in_recovery() FROM pg_control_system()"
    )
    # A server that was restored from another's backup has its identifier too, but follows nobody.
    servers = {(*database, started), *([(*database, "replica")] if is_replica or session.table else [])}
    return servers, {oid for oid, _ in rows if oid} | {_Hidden[hidden] for _, hidden in rows if hidden}


def _mysql(session: _Explainer) -> _Found:
    def look_up(name: Name, full: tuple[str, ...]) -> Iterator[Any]:
        where = "FROM information_schema.{0}s WHERE {1}_schema = %s AND {1}_name = %s".format
        if name.is_call:
            for (text,) in session.rows(f"SELECT routine_definition {where('routine', 'routine')}", full):
                yield text or _Hidden.HERE
            return
        for *table, engine in session.rows(f"SELECT table_schema, table_name, engine {where('table', 'table')}", full):
            if engine is None:
                [(text,)] = session.rows(f"SELECT view_definition {where('view', 'table')}", full)
                yield text or _Hidden.HERE
            else:
                yield tuple(table)
                yield from [_Hidden.ANYWHERE] * (engine.upper() in ("FEDERATED", "MRG_MYISAM", "SPIDER", "CONNECT"))

    session.rows("START TRANSACTION READ ONLY")
    session.plan("EXPLAIN")
    [(schema, read_only, *address)] = session.rows("SELECT DATABASE(), @@read_only, @@hostname, @@port, @@datadir")
    ids = dict(session.rows("SHOW GLOBAL VARIABLES WHERE variable_name IN ('server_uuid', 'gtid_executed')"))
    servers = {ids.get("server_uuid") or tuple(address)}  # MariaDB has no such id
    if not session.table:
        servers |= set(re.findall(r"[\w-]{36}", ids.get("gtid_executed", ""))) if read_only else set()
        servers |= {status.get("source_uuid") for status in session.offered("SHOW REPLICA STATUS")}
    return servers, session.follow((schema or "",), look_up)


_SNOWFLAKE_ROW_MAKERS = ("FLATTEN", "GENERATOR", "SPLIT_TO_TABLE", "STRTOK_SPLIT_TO_TABLE", "VALUES")


def _snowflake(session: _Explainer) -> _Found:
    def look_up(name: Name, full: tuple[str, ...]) -> Iterator[Any]:
        if name.is_call:
            if full[2] in functions or (name.is_table and full[2] not in _SNOWFLAKE_ROW_MAKERS):
                yield _Hidden.HERE
            return
        pattern, schema = re.sub(r"\W", "_", full[2]), ".".join(map(session.database.quote, full[:2]))
        like = f"LIKE '{pattern}' IN SCHEMA {schema}"
        for table in session.offered(f"SHOW OBJECTS {like}"):
            if table["name"] == full[2] and table["kind"] == "TABLE":
                yield _Hidden.HERE if table.get("is_dynamic") == "Y" else full
        for view in session.offered(f"SHOW VIEWS {like}"):
            if view["name"] == full[2]:
                yield view["text"] or _Hidden.HERE

    with session.explained():
        if not session.table:
            session.cursor.describe(session.sql, session.parameters or None)
    account = session.offered("SELECT CURRENT_REGION(), CURRENT_ACCOUNT()")  # a stand-in has no account
    functions = {f["name"] for f in session.offered("SHOW USER FUNCTIONS IN ACCOUNT") if f["language"] == "SQL"}
    [home] = session.rows("SELECT CURRENT_DATABASE(), CURRENT_SCHEMA()")
    return {str(account)}, session.follow(home, look_up)


def _sqlite(session: _Explainer) -> _Found:
    # SQLite's authorizer is not told of a table that is joined with USING and gives no other column.
    def look_up(name: Name, full: tuple[str, ...]) -> Iterator[Any]:
        sql = "SELECT type, name, sql FROM sqlite_master WHERE type IN ('table', 'view') AND name = ? COLLATE NOCASE"
        for kind, stored, text in session.rows(sql, full[1:]) if name.is_table else ():
            yield text if kind == "view" else (stored,)
            yield from [_Hidden.HERE] * bool(re.match(r"(?is)CREATE VIRTUAL.*\bcontent\s*=", text))

    session.plan("EXPLAIN")
    return {_file(session.rows("PRAGMA database_list")[0][2])}, session.follow(("main",), look_up)


def _duckdb(session: _Explainer) -> _Found:
    import duckdb

    if any(session.sql.encode()[start] == ord(";") for start, _ in duckdb.tokenize(session.sql)[:-1]):
        return set(), {_Hidden.ANYWHERE}  # EXPLAIN would run the later statements
    session.rows("SET explain_output = 'all'")
    try:
        explain = "EXPLAIN (FORMAT JSON)"
        plans = session.rows(f"{explain} {session.sql}") if session.table else session.plan(explain)
    except (duckdb.CatalogException, duckdb.BinderException):
        return set(), set()
    files = session.rows("SELECT database_name, path FROM duckdb_databases() WHERE path IS NOT NULL")
    nodes, tables = json.loads(dict(plans)["logical_plan"]), set()  # as it is before anything is pruned
    for node in nodes:
        nodes += node["children"]
        if name := node["extra_info"].get("Table", "").replace('"', ""):
            homes = [(_file(path), name[len(db) :]) for db, path in files if name.startswith(f"{db}.")]
            tables.add(homes[0] if homes else name)
        elif not node["children"] and node["name"].startswith(("READ_", "PARQUET_")):
            tables.add(node["name"])
    return {"local"}, tables


def _file(path: str) -> object:
    """The same through any link. A database in memory is like no other."""
    return (os.stat(path).st_dev, os.stat(path).st_ino) if os.path.exists(path) else path or object()


_FINDERS = {"postgresql": _postgres, "mysql": _mysql, "snowflake": _snowflake, "sqlite": _sqlite, "duckdb": _duckdb}


@dataclass(frozen=True)
class Name:
    parts: tuple[str, ...]
    is_table: bool  # it stands where a table would
    is_call: bool


@dataclass
class _Level:
    """What is known inside one pair of parentheses."""

    ctes: set[str] = field(default_factory=set)
    in_from: bool = False
    selects: bool = False  # otherwise FROM is as in EXTRACT(day FROM at)
    in_with: bool = False
    recursive: bool = False
    defining: str = ""  # a CTE hides a table only after its own body


def _names_in(sql: str, dialect: str) -> Iterator[Name]:
    """Leaves out columns, aliases and CTEs."""
    skipped, part = _LEXICONS[dialect]
    pattern = rf"{skipped}|/\*.*?\*/|((?:{part})(?:\s*\.\.?\s*(?:{part}))*|\S)"
    tokens = ["", *filter(None, re.findall(pattern, sql, re.S)), ""]
    levels, table_next = [_Level()], False
    for before, token, after in zip(map(str.upper, tokens), tokens[1:], tokens[2:], strict=False):
        level, word, is_table, table_next = levels[-1], token.upper(), table_next, False
        if word == "(":
            levels.append(_Level(set(level.ctes), in_from=is_table))
            table_next = is_table
        elif word == ")" and len(levels) > 1:
            levels.pop()
            if levels[-1].in_with and after.upper() != "AS":
                levels[-1].ctes.add(levels[-1].defining)
        elif before in (":", "@"):  # a field or a variable may be spelled like a keyword
            continue
        elif (word in _ENDS_OF_FROM and before != "FOR") or (word in ("WITH", "VALUES") and before in _STARTS):
            level.in_from, level.in_with = False, word == "WITH"
            level.selects |= word == "SELECT"
        elif word == "RECURSIVE" and level.in_with:
            level.recursive = True
        elif (word == "FROM" and level.selects and before != "DISTINCT") or (word == "TABLE" and not is_table):
            level.in_from = table_next = True
        elif word in (",", "JOIN", "STRAIGHT_JOIN"):
            table_next = level.in_from and before != "FOR"
        elif word in ("LATERAL", "TABLE", "{", "OJ") and is_table:
            table_next = True
        elif re.match(part, token) and not token.isdigit():
            parts = tuple(_stored(one, dialect) for one in re.findall(part, token.replace("..", ".PUBLIC.")))
            if level.in_with and before in ("WITH", "RECURSIVE", ","):
                level.defining = parts[0].upper()
                level.ctes |= {level.defining} if level.recursive or dialect == "sqlite" else set()
            elif len(parts) > 1 or (parts[0].upper() not in level.ctes and word != "DUAL"):
                is_call = after == "(" or before == "CALL"
                if (is_table := is_table or (before == "IN" and dialect == "sqlite")) or is_call:
                    yield Name(parts, is_table, is_call)
        elif is_table and not token.isdigit():  # such as a name that is given as a parameter
            yield Name((token,), is_table=True, is_call=False)


def _stored(part: str, dialect: str) -> str:
    if part[0] in "\"`'[":
        return part[1:-1].replace(part[-1] * 2, part[-1])
    return part.upper() if dialect == "snowflake" else part
