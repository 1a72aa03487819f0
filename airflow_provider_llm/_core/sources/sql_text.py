"""The little that is read of a query's text, and what may be said of a query that failed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from airflow_provider_llm._core.contract.errors import InputError, LLMError

_QUOTED = r"""('[^']*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?\*/)"""
# Faults in the query's text or the user's rights. The message of any other may quote a row.
_STATES_OF_THE_TEXT = ("42", "3D", "3F", "0A", "02")
_CLASSES_OF_THE_TEXT = {"ProgrammingError", "ParserException", "BinderException", "CatalogException"}
_MESSAGES_OF_THE_TEXT = re.compile(
    r"no such (table|column|function)|near \".*\": syntax error|incomplete input|ambiguous column|misuse of"
    r"|\((1052|1054|1142|1143|1305), |Invalid Input Error: (Values were not provided|Parameter argument|Prepared st)"
)
_MESSAGES_OF_A_VALUE = ("Conversion Error", "Out of Range Error", "Invalid Input Error")
OUT_OF_MEMORY = "Out of Memory Error"

# Codes are SQLSTATEs or their classes, and numbers after the name of the database whose numbers they are.
_LOCK_WAITS = re.compile(
    r"40001|40P01|55P03|mysql (1020|1205|1213|3058|3572)$|snowflake 625$|sqlite (5|6)$"
    r"|duckdb (IO Error.*Could not set lock|Transaction.*([Cc]onflict|another transaction))"
)
_PASSING = re.compile(
    # The connection, a rollback, resources, a cancel or a restart, the system, and a primary that became a replica.
    r"08|40000|40003|53|57|58000|58030|25006|25P0[34]|55006"
    r"|mysql (1021|1037|1038|1040|1041|1053|1114|1135|115[89]|116[01]|1180|1203|1206|1226|1290|1317|1412|1637|1836|1927"
    r"|1969|2002|2003|2006|2013|2055|3024|3101|4031)$"
    r"|snowflake (60[34]|630|25000[123]|251011|251012|254007|290(4(08|29)|5\d\d)|39011[124])$"
    r"|sqlite (7|9|10|13|15|17)$|duckdb (IO Error.*No space left|Connection Error|INTERRUPT|HTTP Error.*HTTP (429|5))"
)


def is_lock_wait(error: Exception) -> bool:
    """Whether a driver's error is a lock timeout, a deadlock or a write conflict."""
    return any(map(_LOCK_WAITS.match, _codes(error)))


def is_passing(error: Exception) -> bool:
    """Whether another try may succeed where a driver raised this."""
    return is_lock_wait(error) or any(map(_PASSING.match, _codes(error)))


def _state(error: Exception) -> str:
    state = str(getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or "")
    return state if re.fullmatch(r"\w{5}", state) else ""


def _codes(error: Exception) -> list[str]:
    driver, name, state = type(error).__module__.partition(".")[0].lstrip("_"), type(error).__name__, _state(error)
    number = getattr(error, "errno", None) or next(iter(error.args), None)
    if isinstance(error, ConnectionError | TimeoutError):
        return ["08006"]
    if driver == "sqlite3":
        return [f"sqlite {getattr(error, 'sqlite_errorcode', 0) & 0xFF}"]
    if driver == "duckdb":  # only these classes, since another's message may quote a row
        is_ours = name in ("TransactionException", "IOException", "ConnectionException", "InterruptException")
        return [f"duckdb {error}"] if is_ours or name == "HTTPException" else []
    if driver in ("mysql", "mysql_connector", "pymysql", "MySQLdb"):
        # Using a connection that was lost gives no number.
        is_lost = number in (0, -1) and name in ("InterfaceError", "OperationalError")
        return ["08003" if is_lost else state, f"mysql {number}"]
    if driver == "snowflake":
        is_lost = name in ("OperationalError", "RequestTimeoutError", "ServiceUnavailableError", "BadGatewayError")
        return ["08006" if is_lost and not state else state, f"snowflake {number}"]
    # With no word from the server, as when Postgres is gone.
    return [state or ("08006" if name in ("OperationalError", "InterfaceError") else "")]


def with_dollar_names(sql: str, parameters: Any) -> str:
    """SQLite and DuckDB spell `%(day)s` as `$day`."""
    if not isinstance(parameters, Mapping):
        return sql
    return re.sub(_QUOTED + r"|%\((\w+)\)s", lambda found: found[1] or f"${found[2]}", sql, flags=re.S)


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
    if message.startswith(OUT_OF_MEMORY):
        return LLMError(f"{origin} ran out of memory. Select fewer columns, or make the groups smaller.")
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
