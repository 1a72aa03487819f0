"""Reads and writes of a prompt cache are priced as each vendor bills them, and the budget allows for writes."""

import pytest
from genai_prices import Usage, calc_price

from airflow_provider_llm import LLMError, run_table
from airflow_provider_llm._cli.summary import summary
from airflow_provider_llm._core.contract.prices import PriceList, list_price
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Prices, checked
from tests.harness import tickets
from tests.memory_service import MemoryBackend

MILLION = 1_000_000


def bill(service, listed=None, own=None, *, live=True, **cached):
    """Of a million input tokens."""
    tariff = PriceList.of(listed and list_price(*listed), 0.5, own and Prices(**own))
    tariff = PriceList.model_validate_json(tariff.model_dump_json())
    counts = {f"cache_{name}_tokens": count for name, count in cached.items()}
    result = Result(status="ok", input_tokens=MILLION, output_tokens=0, **counts)
    return tariff.price(live=live).bill(result, tariff.caching(service, live=live))


@pytest.mark.parametrize(
    ("service", "provider", "model"),
    [
        ("anthropic", "anthropic", "claude-haiku-4-5"),
        ("anthropic", "anthropic", "claude-sonnet-4-5"),  # dearer above 200,000 tokens
        ("bedrock", "aws", "amazon.nova-lite-v1:0"),
        ("openai", "openai", "gpt-4o-mini"),
        ("openai", "openai", "gpt-4-turbo"),  # lists no cache price
        ("gemini", "google", "gemini-2.5-flash"),
    ],
)
def test_on_demand_costs_agree_with_the_price_table(service, provider, model):
    usage = Usage(input_tokens=MILLION, cache_read_tokens=600_000, cache_write_tokens=300_000)
    cost, saved = bill(service, (provider, model), read=600_000, write=300_000)
    assert cost == pytest.approx(float(calc_price(usage, model, provider_id=provider).total_price))
    assert cost + saved == pytest.approx(bill(service, (provider, model))[0])


HAIKU, FLASH = ("anthropic", "claude-haiku-4-5"), ("google", "gemini-2.5-flash")


@pytest.mark.parametrize(
    ("service", "listed", "cached", "on_demand", "in_batch"),
    [
        ("anthropic", HAIKU, {"read": MILLION}, 0.1, 0.05),
        ("anthropic", HAIKU, {"write": MILLION}, 1.25, 0.625),
        ("anthropic", HAIKU, {"write": MILLION, "write_1h": MILLION // 2}, 1.625, 0.8125),
        ("anthropic", None, {"read": MILLION}, 0.1, 0.05),
        ("anthropic", None, {"read": 5 * MILLION}, 0.1, 0.05),  # more than was sent
        ("openai", ("openai", "gpt-5-mini"), {"read": MILLION}, 0.1, 0.05),
        ("openai", None, {"write": MILLION}, 1.25, 0.625),
        ("azure", ("azure", "gpt-4o-mini"), {"read": MILLION}, 0.5, 0.5),
        ("gemini", FLASH, {"read": MILLION}, 0.1, 0.1),
        ("vertex", FLASH, {"read": MILLION}, 0.1, 0.1),
        ("openai-compatible", None, {"read": MILLION}, 1.0, 0.5),
    ],
)
def test_own_prices_keep_the_vendors_proportions(service, listed, cached, on_demand, in_batch):
    costs = [bill(service, listed, {"input": 1}, live=live, **cached)[0] for live in (True, False)]
    assert costs == pytest.approx([on_demand, in_batch])


def test_own_cache_prices_come_first():
    own = {"input": 2, "cache_read": 0.5, "cache_write": 3}
    assert bill("anthropic", HAIKU, own, read=MILLION // 2, write=MILLION // 2) == pytest.approx((1.75, 0.25))
    with pytest.raises(LLMError, match="need an input price"):
        checked(Prices, {"input": 0, "cache_read": 1})


@pytest.fixture
def writing(memory, monkeypatch):
    """Every reply counts 12 input tokens and 20,000 cache writes."""
    reply = {"status": "ok", "text": "fine", "input_tokens": 20_012, "output_tokens": 0, "cache_write_tokens": 20_000}
    monkeypatch.setattr(MemoryBackend, "send", lambda self, requests: [Result(**reply) for _ in requests])
    return memory


def test_the_receipt_shows_what_the_cache_cost(writing):
    receipt = writing.run(tickets(3), mode="live", prices={"input": 1})
    assert (receipt["input_tokens"], receipt["cache_write_tokens"], receipt["cache_read_tokens"]) == (60_036, 60_000, 0)
    assert (receipt["cost_usd"], receipt["cache_saved_usd"]) == pytest.approx((0.075036, -0.015))
    assert "0 tokens read, 60,000 written, which cost $0.015 more than it saved" in summary(receipt)
    writing.next_day()
    again = writing.run(tickets(3), mode="live", prices={"input": 1})
    assert (again["cache_write_tokens"], again["cache_saved_usd"]) == (0, 0)


@pytest.mark.parametrize(
    ("model", "arguments", "dearest"),
    [
        ("openai:gpt-5.6", {}, 1.25),
        ("openai:not-listed-yet", {}, 1.25),
        ("openai:gpt-4o-mini", {}, 1),
        ("anthropic:claude-haiku-4-5", {}, 1),
        ("anthropic:claude-haiku-4-5", {"request_params": {"cache_control": {"type": "ephemeral", "ttl": "1h"}}}, 2),
    ],
)
def test_the_bound_allows_for_the_writes_that_can_happen(model, arguments, dearest, tmp_path, monkeypatch):
    for name in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{name}_API_KEY", "dummy")
        monkeypatch.setenv(f"{name}_BASE_URL", "http://127.0.0.1:1")
    rows = [{"text": "short"}, {"text": "x" * 100_000}]
    common = {"prompt": "{{ row.text }}", "mode": "live", "prices": {"input": 10}, "work_dir": tmp_path}
    estimate = run_table(rows, model=model, estimate_only=True, **common, **arguments).receipt["estimate"]
    assert dearest <= estimate["max_cost_usd"] < dearest * 1.02
