"""The little that is read of a query's text, and what may be said of a query that failed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from airflow_provider_llm._core.contract.errors import InputError, LLMError

_QUOTED = r"""('[^']*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?\*/)"""
_QUERY = re.compile(r"\s*(select|with|from|table|values)\b", re.I)
# Faults in the query's text or the user's rights. The message of any other may quote a row.
_STATES_OF_THE_TEXT = ("42", "3D", "3F", "0A", "02")
_CLASSES_OF_THE_TEXT = {"ProgrammingError", "ParserException", "BinderException", "CatalogException"}
_MESSAGES_OF_THE_TEXT = re.compile(
    r"no such (table|column|function)|near \".*\": syntax error|incomplete input|ambiguous column|misuse of"
    r"|\((1052|1054|1142|1143|1305), |Invalid Input Error: (Values were not provided|Parameter argument|Prepared st)"
    r"|400 .* at \[\d+:\d+\]|404 .*Not found: |403 .*Access Denied: "  # BigQuery
)
_MESSAGES_OF_A_VALUE = ("Conversion Error", "Out of Range Error", "Invalid Input Error")
OUT_OF_MEMORY = "Out of Memory Error"

# A code is an SQLSTATE or its class, or else a database's name and its own number or message.
_LOCK_WAITS = re.compile(
    r"40001|40P01|55P03|mysql (1020|1205|1213|1614|3058|3101|3572)$|snowflake 625$|sqlite (5|6)$"
    r"|duckdb (IO Error.*Could not set lock|Transaction.*([Cc]onflict|another transaction|commit.*duplicate key))"
)
_PASSING = re.compile(
    # The connection, a rollback, resources, a cancel or a restart, the system, and a primary that became a replica.
    r"08|4000[03]|53|57|580[03]0|25006|25P0[34]|55006"
    r"|mysql (1021|103[78]|104[017]|1053|1114|1135|115[24-9]|116[01]|118[04]|120[36]|1226|1290|1317|1412|1637|1836"
    r"|1927|1969|200[2368]|2013|2055|3024|4031)$"
    r"|snowflake (60[34]|630|25000[1235]|25101[12]|2520(07|10|13)|290(408|429|5\d\d)|39011[1-4])$"
    r"|sqlite (7|9|10|13|15|17)$"
    r"|duckdb (Out of Memory|IO Error.*No space left|Connection Error|INTERRUPT)"
)
# The message of any other may quote a row.
_DUCKDB_FAULTS = re.compile(r"(Transaction|IO|Connection|Interrupt|OutOfMemory)Exception")
_SNOWFLAKE_FAULTS = re.compile(
    r"(Operational|InternalServer|ServiceUnavailable|BadGateway|(Gateway|Request)Timeout|OtherHTTPRetryable"
    r"|RequestExceedMaxRetry)Error|TooManyRequests"
)


def is_lock_wait(error: Exception) -> bool:
    """Whether a driver's error, or ours in its place, is a lock timeout, a deadlock or a write conflict."""
    return any(map(_LOCK_WAITS.match, _codes(error)))


def is_passing(error: Exception) -> bool:
    """Whether another try may succeed after a driver's error, or ours in its place."""
    return is_lock_wait(error) or any(map(_PASSING.match, _codes(error)))


def _state(error: BaseException) -> str:
    state = str(getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or "")
    if type(error).__name__ == "ServerOperationError":  # Databricks has it only in the message, after any value
        state = "".join(re.findall(r"SQLSTATE: (\w{5})", str(error))[-1:])
    return state if re.fullmatch(r"\w{5}", state) else ""


def _codes(error: BaseException) -> list[str]:
    if isinstance(error, LLMError):
        return _codes(error.__context__) if type(error) is LLMError and error.__context__ else []
    driver, name, state = type(error).__module__.partition(".")[0].lstrip("_"), type(error).__name__, _state(error)
    number = getattr(error, "errno", None) or next(iter(error.args), None)
    # With no word from the server, or on a connection that was lost before.
    is_lost = name in ("OperationalError", "InterfaceError") and not state
    if driver == "sqlite3":
        return [f"sqlite {getattr(error, 'sqlite_errorcode', 0) & 0xFF}"]
    if driver == "duckdb":
        return [f"duckdb {error}"] if _DUCKDB_FAULTS.match(name) else []
    if driver in ("mysql", "mysql_connector", "pymysql", "MySQLdb"):  # whose SQLSTATEs say too little
        return ["08003" if is_lost and number in (0, -1) else f"mysql {number}"]
    if driver == "snowflake":
        codes = ["08006" if _SNOWFLAKE_FAULTS.match(name) else state, f"snowflake {number}"]
        return [] if name == "NonRetryableTlsError" else codes
    return ["08006" if is_lost or isinstance(error, ConnectionError | TimeoutError) else state]


def with_dollar_names(sql: str, parameters: Any) -> str:
    """SQLite and DuckDB spell `%(day)s` as `$day`."""
    if not isinstance(parameters, Mapping):
        return sql
    return re.sub(_QUOTED + r"|%\((\w+)\)s", lambda found: found[1] or f"${found[2]}", sql, flags=re.S)


def without_semicolon(sql: str) -> str:
    """The one at its end, which only comments follow."""
    return re.sub(_QUOTED + r"|;(?=(?:\s|;|--[^\n]*+|/\*.*?\*/)*\Z)", lambda found: found[1] or "", sql, flags=re.S)


def has_order(sql: str) -> bool:
    """Anywhere but in a window or an aggregate. An order around a subquery's would override it."""
    text = re.sub(_QUOTED, " ", sql, flags=re.S)
    calls = 1
    while calls:  # from the innermost brackets outwards
        text, calls = re.subn(r"\(([^()]*)\)", lambda found: f" {found[1]} " if _QUERY.match(found[1]) else " ", text)
    return bool(re.search(r"\border\s+by\b", text, re.I))


def without_parameters(sql: str) -> str:
    return re.sub(_QUOTED + r"|\?\d*|(?<!\w)[:@$]\w+", lambda found: found[1] or "NULL", sql, flags=re.S)


@contextmanager
def explained(origin: str, parameters: Any, secrets: tuple[str, ...] = ()) -> Iterator[None]:
    try:
        yield
    except LLMError:
        raise
    except Exception as error:  # drivers share no base class
        values = parameters.values() if isinstance(parameters, Mapping) else parameters or ()
        hidden = [*secrets, *(value for value in values if isinstance(value, str) and len(value) > 3)]
        raise _failure(origin, error, hidden) from None


def _failure(origin: str, error: Exception, hidden: list[str]) -> LLMError:
    name, message, state = type(error).__name__, str(error), _state(error)
    if message.startswith(OUT_OF_MEMORY):
        return LLMError(f"{origin} ran out of memory. Select fewer columns, or make the groups smaller.")
    if is_passing(error):
        cause = "waited too long for a lock" if is_lock_wait(error) else "was cut off by the database"
        return LLMError(f"{origin} {cause}, with {name}{f' (SQLSTATE {state})' if state else ''}. Try again.")
    if (
        state.startswith(_STATES_OF_THE_TEXT)
        if state
        else name in _CLASSES_OF_THE_TEXT or _MESSAGES_OF_THE_TEXT.match(message)
    ):
        for text in hidden:
            message = message.replace(text, "***")
        return InputError(f"{origin} cannot be run: {' '.join(message.partition('LINE ')[0].split())[:500]}")
    if name == "PermissionException":
        return InputError(f"{origin} may read only the tables that it is given, and no file or address. Add it there.")
    if isinstance(error, KeyError | IndexError | TypeError):
        return InputError(f"{origin} has placeholders that do not match its parameters. Write a percent sign as %%.")
    cause = next((start for start in _MESSAGES_OF_A_VALUE if message.startswith(start)), name)
    kind = InputError if state.startswith("22") or cause != name else LLMError
    return kind(
        f"{origin} failed with {cause}{f' (SQLSTATE {state})' if state else ''}. "
        "The database's message may quote a row, so run the query directly to see it."
    )
