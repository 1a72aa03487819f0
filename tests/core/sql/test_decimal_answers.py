import json
from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, Field

from tests.core.sql.nights import on

Money = Annotated[Decimal, Field(max_digits=24, decimal_places=2)]
LONG = "12345678901234567890.12"


class Bill(BaseModel):
    total: Money
    parts: list[Money]


class Unstated(BaseModel):
    total: Decimal
    parts: list[Decimal]


def totals(night, output_type):
    night.replies = dict.fromkeys("ab", f'{{"total": {LONG}, "parts": [{LONG}]}}')
    night.run(prompt="{{ row.text }}", output_type=output_type)
    rows = night.read("answer__total, answer__parts")
    return [
        str(value)
        for total, parts in rows
        for value in (total, *(json.loads(parts) if isinstance(parts, str) else parts))
    ]


@on("sqlite", "duckdb", "postgres", "mysql")
def test_every_digit_reaches_the_table(night):
    night.fill("a")
    assert totals(night, Bill) == [LONG] * 2


@on("sqlite", "duckdb", "postgres", "mysql")
def test_a_text_column_takes_decimals(night):
    night.fill("a")
    totals(night, Unstated)
    night.add(2, "b")
    assert totals(night, Bill) == [LONG] * 4
