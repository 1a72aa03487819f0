"""Each service takes the schemas of values that have no fields."""

import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated

import pytest
from pydantic import Field

from tests.backends.vendors import SERVICES, vendor  # noqa: F401
from tests.harness import read_output

pytestmark = [pytest.mark.slow, pytest.mark.sweep]


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


@dataclass
class Line:
    price: Annotated[Decimal, Field(max_digits=6, decimal_places=2)]


CASES = [
    (bool, True, True),
    (int | None, None, None),
    (date, "2026-01-02", date(2026, 1, 2)),
    (Colour, "red", "red"),
    (Decimal, "1.50", "1.50"),
    (list[Line], [{"price": 1.5}], [{"price": Decimal("1.50")}]),
]


@pytest.mark.parametrize("name", SERVICES)
def test_a_value_comes_back_as_a_plain_column(vendor, name):  # noqa: F811
    bench = vendor(name)
    for kind, reply, value in CASES:
        bench.service.respond = lambda call, reply=reply: json.dumps({"answer": reply})
        bench.run([{"text": "a"}], output_type=kind, mode="live")
        [row] = read_output(bench.destination).to_pylist()
        assert (row["answer_status"], row["answer"]) == ("ok", value)
