"""The SQL of a night. It holds quoted names and never a row's value.

`t` is the table, `s` the staged rows, and `d` what was decided about each of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from airflow_provider_llm._core.output.sql import state as states
from airflow_provider_llm._core.output.sql.changes import Action, Value
from airflow_provider_llm._core.output.sql.columns import Column, Kind
from airflow_provider_llm._core.output.sql.dialects import SIGNATURE, Dialect
from airflow_provider_llm._core.output.sql.layout import Role, TableLayout, TargetColumn, column_named
from airflow_provider_llm._core.planning.plan import Reading

STAGE, DECISIONS = "AIRFLOW_LLM_STAGE", "AIRFLOW_LLM_DECISIONS"
STAGE_NUMBERS = ("N", "DOC")
# A flag for each retired column follows these, and then the texts.
DECISION_NUMBERS = ("M", "N", "ACT", "VAL", "ORIGIN", "WAS")
DECISION_TEXTS = {
    "NEW_STATUS": "_status",
    "NEW_ERROR": "_error",
    "NEW_STATE": "_state",
    "OLD_STATUS": "_status",
    "OLD_STATE": "_state",
}
_STAGED = f"{STAGE} AS s, {DECISIONS} AS d"
_TEXTUAL = (Kind.TEXT, Kind.JSON, Kind.OTHER, Kind.NULL)
_BIG = 2**62  # a literal that every database takes for 64 bits


@dataclass(frozen=True)
class Statements:
    table: str  # quoted
    layout: TableLayout
    dialect: Dialect
    quote: Callable[[str], str]

    @property
    def staged(self) -> list[TargetColumn]:
        return self.layout.having(Role.KEY, Role.SOURCE, Role.VALUE, Role.ORIGIN)

    def staged_name(self, target: TargetColumn) -> str:
        return f"C{self.layout.targets.index(target)}"

    def extend_table(self) -> list[str]:
        new = [f"{self._name(target)} {target.column.declared}" for target in self.layout.targets if target.is_new]
        if self.layout.existing:
            return [f"ALTER TABLE {self.table} {self.dialect.add_column} {column}" for column in new]
        columns = _listed([*new, f"{self.dialect.primary_key} ({_listed(map(self._name, self._keys))})"])
        return [f"CREATE TABLE IF NOT EXISTS {self.table} ({columns}) {self.dialect.table_options}", *self.sign()]

    def sign(self) -> list[str]:
        return [self.dialect.comment.format(table=self.table, text=SIGNATURE)] if self.dialect.comment else []

    def create_stage(self, targets: Sequence[TargetColumn]) -> str:
        """With the table's own types and collations, so that the database compares like with like."""
        if not self.layout.existing:
            columns = (f"{self.staged_name(target)} {target.column.declared}" for target in targets)
            return f"CREATE TEMPORARY TABLE {STAGE} (N BIGINT PRIMARY KEY, DOC BIGINT, {_listed(columns)})"
        like = {self.staged_name(t): "CAST(NULL AS TEXT)" if self._parsed(t) else self._old(t) for t in targets}
        return self._create_like(STAGE, STAGE_NUMBERS, like, _listed(map(self._indexed, self._keys)))

    def create_decisions(self) -> str:
        like = {name: self._old(self.layout.added(suffix)) for name, suffix in DECISION_TEXTS.items()}
        return self._create_like(DECISIONS, self.decision_numbers, like, "N")

    @property
    def decision_numbers(self) -> list[str]:
        return [*DECISION_NUMBERS, *(f"R{place}" for place in range(len(self.layout.retired)))]

    def analyze(self, stage: str = STAGE) -> list[str]:
        keys = _listed(["N", *(map(self.staged_name, self._keys) if stage == STAGE else ["ACT"])])
        return [self.dialect.analyze.format(stage=stage, keys=keys)] if self.dialect.analyze else []

    def count_repeated_keys(self) -> str:
        keys = _listed(map(self.staged_name, self._keys))
        rows = f"SELECT {keys} FROM {STAGE}"
        if self.layout.existing:  # SQLite's staging table has no collations, and takes them from the first half
            named = _listed(f"{self._old(key)} AS {self.staged_name(key)}" for key in self._keys)
            rows = f"SELECT {named} FROM {self.table} AS t WHERE 1 = 0 UNION ALL {rows}"
        return f"SELECT COUNT(*) FROM (SELECT {keys} FROM ({rows}) AS k GROUP BY {keys} HAVING COUNT(*) > 1) AS r"

    def count_confused_keys(self) -> str:
        """Those that the table's collation takes for the key of another row, which would be overwritten."""
        differs = self._differ(self._keys)
        return f"SELECT COUNT(*) FROM {STAGE} AS s JOIN {self.table} AS t ON {self._match} WHERE {differs}"

    def any_row(self, condition: str) -> str:
        return f"SELECT COUNT(*) FROM (SELECT 1 AS one FROM {self.table} AS t WHERE {condition} LIMIT 1) AS r"

    def is_filled(self, column: Column) -> str:
        return f"t.{self.quote(column.name)} IS NOT NULL"

    @property
    def is_stated(self) -> str:
        state = self._text("_state")
        return f"(SUBSTR({state}, 1, 2) = '{states.FORMAT}' OR {state} = '{states.ADOPTED}')"

    @property
    def is_unstated(self) -> str:
        """Whether the row has an answer of ours from before rows had a state."""
        if not all(map(self.layout.found, ("_reused", "_model", "_error"))):
            return "1 = 0"
        reused, model, error = (f"{self._found(suffix)} IS NOT NULL" for suffix in ("_reused", "_model", "_error"))
        start = f"COALESCE(SUBSTR({self._text('_state')}, 1, 2), '')"
        return f"({start} <> '{states.FORMAT}' AND {reused} AND ({model} OR {error}))"

    @property
    def status_kind(self) -> str:
        """0 for none, 2 for a reviewed row and 1 for any other."""
        status = self._text("_status")
        return f"CASE WHEN {status} IS NULL THEN 0 WHEN LOWER(TRIM({status})) = '{states.REVIEWED}' THEN 2 ELSE 1 END"

    def scan(self) -> str:
        facts = (self._text("_state"), _flag(self.is_unstated), self.status_kind)
        return f"SELECT {_numbered([*map(self._old, self._keys), *facts])} FROM {self.table} AS t"

    def differences(self, listing: str, is_time: bool, reading: Reading) -> str:
        """`listing` and `scan` side by side, without the pairs that are plainly unchanged. A flag follows each side.

        The listing is a query in this database, whose columns are the key's and then the version: F0, F1 and so on.
        """
        count, at = len(self._keys), {name: start + 1 for name, start in states.STARTS.items()}
        own, stored = ([f"{side}.F{n}" for n in range(count + more)] for side, more in (("s", 1), ("t", 3)))
        entry = f"split_part(t.F{count}, ';{reading.writer},', 2)"
        # OFFSET keeps the entry from being cut out again for each of its uses.
        table = f"SELECT t.*, {entry} AS e, 1 AS there FROM ({self.scan()}) AS t OFFSET 0"
        version = (self.dialect.microseconds or "" if is_time else "{}").format(own[-1])
        same = [
            f"{stored[-1]} > 0",
            f"starts_with(t.e, '{states.ANSWERED}')",
            f"substr(t.e, {at['run']}, {len(reading.run)}) <> '{reading.run}'",
            f"substr(t.e, {at['settings']}, {states.DIGEST}) = '{reading.settings}'",
            f"starts_with(substr(t.e, {at['version']}), '{reading.query}' || CAST({version} AS text) || ';')",
        ]
        match = " AND ".join(f"s.F{n} = t.F{n}" for n in range(count))
        return (
            f"SELECT {_numbered([*own, 's.there', *stored, 't.there'])} "
            f"FROM (SELECT s.*, 1 AS there FROM ({listing}) AS s) AS s FULL JOIN ({table}) AS t ON {match} "
            f"WHERE NOT COALESCE({' AND '.join(same)}, false)"
        )

    def look_up(self, version_column: str | None = None) -> str:
        """The stage's numbers, and then the fields of `Found`."""
        sources = [target for target in self.layout.having(Role.SOURCE) if not target.is_new]
        facts = (
            *(self._text(suffix) for suffix in ("_state", "_status", "_error")),
            _flag(self.is_unstated),
            f"CASE WHEN {self.is_unstated} THEN {self._text('_raw')} END",
            _flag(self._differ(sources) or "1 = 0"),
            self._version(version_column) or "NULL",
        )
        return f"SELECT {_numbered(['s.N', 's.DOC', *facts])} FROM {STAGE} AS s JOIN {self.table} AS t ON {self._match}"

    def update(self, action: Action, version_column: str | None) -> str:
        layout, at = self.layout, self.layout.added("_at")
        values = {target.column: self._decided(target) for target in layout.having(Role.VERDICT)}
        for target in layout.having(Role.VALUE, Role.ORIGIN):
            new, old = self._new(target), self._old(target)
            is_set = f"d.VAL = {Value.SET:d}" if target.role is Role.VALUE else "d.ORIGIN = 1"
            fills = f"WHEN d.VAL = {Value.FILL:d} AND {old} IS NULL THEN {new}" * (
                target.role is Role.VALUE or target is at
            )
            values[target.column] = f"CASE WHEN {is_set} THEN {new} {fills} ELSE {old} END"
        for place, column in enumerate(layout.retired):
            values[column] = f"CASE WHEN d.R{place} = 1 THEN NULL ELSE t.{self.quote(column.name)} END"
        values |= {
            column: f"t.{self.quote(column.name)}"
            for column in layout.existing
            if column.moves and action is Action.UPDATE and column not in values
        }
        if action is Action.UPDATE_ALL:
            values |= {target.column: self._new(target) for target in layout.having(Role.SOURCE)}
        version = self._version(version_column)
        unmoved = f" AND (d.WAS IS NULL OR d.WAS = {version})" if version else ""
        return self._update(values, self._as_found(action) + unmoved)

    def follow_version(self, version_column: str | None, query: str) -> str | None:
        """Record the version that a trigger gave the row in our own update. `query` is a digest."""
        if not (version := self._version(version_column)):
            return None
        state = self.layout.added("_state")
        moved = f"REPLACE(d.NEW_STATE, ',{query}' || d.WAS || ';', ',{query}' || {version} || ';')"
        match = f"d.N = s.N AND {self._match} AND d.WAS <> {version} AND {self._old(state)} = d.NEW_STATE"
        return self._update({state.column: moved}, match)

    def insert(self) -> str:
        targets = self.layout.targets
        values = (self._decided(target) if target.role is Role.VERDICT else self._new(target) for target in targets)
        return (
            f"INSERT INTO {self.table} ({_listed(map(self._name, targets))}) {self.dialect.insert_options} "
            f"SELECT {_listed(values)} FROM {STAGE} AS s JOIN {DECISIONS} AS d ON d.N = s.N "
            f"LEFT JOIN {self.table} AS t ON {self._match} "
            f"WHERE d.ACT = {Action.INSERT:d} AND {self._old(self._keys[0])} IS NULL"
        )

    def delete(self) -> str:
        identity = _listed([*map(self._old, self._keys), f"COALESCE({self._found('_state')}, '')"])
        match = self._as_found(Action.DELETE)
        return self.dialect.delete.format(table=self.table, staged=_STAGED, match=match, identity=identity)

    def delete_doubles(self) -> str:
        """Of two rows that two writers inserted under one key, the one that was read first."""
        state, ours = self._name(self.layout.added("_state")), f"'{states.FORMAT}{states.OURS}'"
        twins = " AND ".join(f"u.{self._name(key)} = {self._old(key)}" for key in self._keys)
        match = f"{self._match} AND {twins} AND t.{state} < u.{state}"
        match += "".join(f" AND SUBSTR({row}.{state}, 1, 3) = {ours}" for row in "tu")
        return self.dialect.delete.format(table=self.table, staged=f"{STAGE} AS s, {self.table} AS u", match=match)

    def _update(self, values: dict[Column, str], match: str) -> str:
        changes = (f"{self.dialect.updated_column.format(self.quote(c.name))} = {value}" for c, value in values.items())
        return self.dialect.update.format(table=self.table, staged=_STAGED, match=match, changes=_listed(changes))

    def _as_found(self, action: Action) -> str:
        """The rows for that action, unless someone has written to them since it was decided."""
        moved = (self._differs(self._found(suffix), f"d.OLD{suffix.upper()}", True) for suffix in ("_state", "_status"))
        return f"d.N = s.N AND d.ACT = {action:d} AND {self._match} AND NOT ({' OR '.join(moved)})"

    def _create_like(self, stage: str, numbers: Sequence[str], like: dict[str, str], indexed: str) -> str:
        """Through an outer join, since MySQL would copy NOT NULL too."""
        columns = _listed(f"{value} AS {name}" for name, value in (dict.fromkeys(numbers, "n.big") | like).items())
        tables = f"(SELECT 1 AS one) AS o LEFT JOIN (SELECT {_BIG} AS big) AS n ON 1 = 0"
        tables += f" LEFT JOIN {self.table} AS t ON 1 = 0"
        options = self.dialect.stage_options.format(number=numbers[0], keys=indexed)
        return f"CREATE TEMPORARY TABLE {stage} {options} AS SELECT {columns} FROM {tables} WHERE 1 = 0"

    @property
    def _keys(self) -> list[TargetColumn]:
        return self.layout.having(Role.KEY)

    @property
    def _match(self) -> str:
        return " AND ".join(f"{self._old(key)} = {self._new(key)}" for key in self._keys)

    def _differ(self, targets: Sequence[TargetColumn]) -> str:
        return " OR ".join(self._differs(self._old(t), self._new(t), t.column.kind in _TEXTUAL) for t in targets)

    def _differs(self, one: str, other: str, is_text: bool) -> str:
        form = self.dialect.exact_text if is_text else "{}"
        return f"({self.dialect.differs.format(form.format(one), form.format(other))})"

    def _version(self, name: str | None) -> str | None:
        column = column_named(name, self.layout.existing) if name else None
        if column and self.dialect.microseconds and column.kind in (Kind.TIMESTAMP, Kind.INSTANT):
            return self.dialect.microseconds.format(f"t.{self.quote(column.name)}")
        return None

    def _found(self, suffix: str) -> str:
        column = self.layout.found(suffix)
        return f"t.{self.quote(column.name)}" if column else "NULL"

    def _text(self, suffix: str) -> str:
        return self.dialect.as_text.format(self._found(suffix))

    def _name(self, target: TargetColumn) -> str:
        return self.quote(target.column.name)

    def _old(self, target: TargetColumn) -> str:
        return f"t.{self._name(target)}"

    def _new(self, target: TargetColumn) -> str:
        return (self._parsed(target) or "{}").format(f"s.{self.staged_name(target)}")

    def _decided(self, target: TargetColumn) -> str:
        return f"d.NEW{target.field.name.removeprefix(self.layout.answer).upper()}"

    def _parsed(self, target: TargetColumn) -> str | None:
        return self.dialect.from_text.get(target.column.kind)

    def _indexed(self, key: TargetColumn) -> str:
        """MySQL indexes only the start of a long text."""
        long = (key.column.length or key.column.max_bytes or 0) > 100
        return self.staged_name(key) + ("(100)" if long else "")


def _flag(condition: str) -> str:
    return f"CASE WHEN {condition} THEN 1 ELSE 0 END"


def _numbered(values: Iterable[str]) -> str:
    return _listed(f"{value} AS F{place}" for place, value in enumerate(values))


def _listed(items: Iterable[str]) -> str:
    return ", ".join(items)
