import json

import pytest

from airflow_provider_llm._core.parsing.packs import answers_in


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([0, 1], None),
        ([0, 2], None),
        ([0, 1, 1, 2], None),
        ([0, 1, 3], ["1", None, "3"]),
        ([1, 2, 4], ["1", "2", None]),
    ],
)
def test_ids_that_may_count_from_zero_give_no_row_its_neighbours_answer(ids, expected):
    reply = json.dumps({"answers": [{"id": id_, "answer": str(id_)} for id_ in ids]})
    assert answers_in(reply, 3, typed=False) == expected
