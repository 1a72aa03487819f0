"""Packs, checks, repair, a fallback, caps and `batch_until` in one job, over two nights."""

import json
import time
from datetime import timedelta
from typing import Annotated

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator

from airflow_provider_llm import run_table, spend
from airflow_provider_llm.testing import Reply
from tests.memory_service import MemoryService

pytestmark = [pytest.mark.slow, pytest.mark.sweep]

PRICES = {"input": 1, "output": 5}
ROWS = st.lists(st.tuples(st.sampled_from(["easy", "mend", "hard", "refuse"]), st.integers(0, 30)), max_size=60)


def quotes_the_row(answer, info):
    if answer != info.context["row"]["text"].upper():
        raise ValueError("Copy the text.")
    return answer


def small(text, feedback):
    return text.upper() if text.startswith("easy") or (text.startswith("mend") and feedback) else "wrong"


def model(answer, refuses):
    def respond(call):
        is_pack = "answers" in (call.schema or {}).get("properties", ())
        if refuses and "refuse" in call.prompt:
            return Reply(finish="refusal")
        if not is_pack:
            return answer(call.prompt, call.feedback)
        entries = [{"id": item["id"], "answer": answer(item["input"], None)} for item in json.loads(call.prompt)]
        return json.dumps({"answers": entries[::-1]})

    return respond


@settings(
    max_examples=25, phases=[Phase.generate], deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
@given(
    nights=st.tuples(ROWS, ROWS),
    mode=st.sampled_from(["auto", "batch", "live"]),
    size=st.sampled_from([1, 4, 20]),
    cap=st.sampled_from([{}, {"max_cost_usd": 0.03}, {"budget": {"name": "team", "usd": 0.05}}]),
    late=st.booleans(),
)
def test_every_row_is_right_and_every_dollar_is_counted(tmp_path_factory, monkeypatch, nights, mode, size, cap, late):
    first = MemoryService(time.time, model(small, refuses=True)).install(monkeypatch, "small")
    second = MemoryService(time.time, model(lambda text, _: text.upper(), refuses=False)).install(monkeypatch, "large")
    work_dir, timing = tmp_path_factory.mktemp("work"), {}
    if late and mode == "auto":
        first.hold()
        timing = {"batch_until": timedelta(seconds=0.2)}

    def night(rows):
        texts = ["easy 0", *(f"{kind} {number}" for kind, number in rows)]
        result = run_table(
            [{"text": text} for text in texts],
            prompt="{{ row.text }}",
            output_type=Annotated[str, AfterValidator(quotes_the_row)],
            model=first.model,
            prices=PRICES,
            fallback=[{"model": second.model, "prices": PRICES}],
            mode=mode,
            rows_per_request=size,
            max_tokens=200,
            poll_interval=0.02,
            work_dir=work_dir,
            **cap | timing,
        )
        assert result.to_arrow()["answer"].to_pylist() == [text.upper() for text in texts]
        return result.receipt["cost_usd"]

    paid = night(nights[0]) + night(nights[0][5:] + nights[1])
    requests = first.bill.total + second.bill.total
    assert night((nights[0] + nights[1])[::-1]) == 0
    assert first.bill.total + second.bill.total == requests
    full = sum(service.bill.input_tokens + 5 * service.bill.output_tokens for service in (first, second)) / 1e6
    assert full / 2 - 1e-9 <= paid <= full + 1e-9
    if mode == "live":
        assert paid == pytest.approx(full)
    assert spend(work_dir=work_dir)["total"]["cost_usd"] == pytest.approx(paid)
