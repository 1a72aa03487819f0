"""mode="flex", through each vendor's SDK."""

import json
import math

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from airflow_provider_llm import testing
from airflow_provider_llm._backends import SERVICES as BACKENDS
from airflow_provider_llm._backends import open_backend
from airflow_provider_llm._core.contract.backend import Connection
from airflow_provider_llm._core.contract.errors import Busy, InputError, RowError
from airflow_provider_llm._core.contract.prices import CachePrices, Price, PriceList
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Generation, Target
from airflow_provider_llm._formats import gemini, openai
from tests.contract.conftest import SERVICES, vendors
from tests.harness import tickets
from tests.raw_server import AccessTo

WITH_FLEX = ("openai", "azure", "gemini", "vertex", "bedrock")
HELLO = [Request("1", None, "hello")]
every_vendor = pytest.mark.parametrize("stand_in", vendors(WITH_FLEX, by_default=WITH_FLEX), indirect=True)
one_vendor = pytest.mark.parametrize("stand_in", vendors(WITH_FLEX, by_default={"openai"}), indirect=True)


def flex_options(service):
    return {"location": "global"} if service.model.startswith("vertex") else {}


class AccessToStandIn(AccessTo):
    def __init__(self, service):
        super().__init__(service.url)
        self._connection = Connection(**service.connection)

    def connection(self, conn_id):
        return self._connection


def backend_of(service, flex=True, **options):
    target = Target.parse(service.model, "c", flex_options(service) | options)
    return open_backend(AccessToStandIn(service), target, Generation(flex=flex))


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in WITH_FLEX), ("bedrock", {"invocation_type": "InvokeModel"})]
)
def test_the_tier_is_asked_for_and_read_from_the_reply(name, options):
    with getattr(testing, SERVICES[name])(flex_shortage=1) as service:
        flex, standard = backend_of(service, **options), backend_of(service, flex=False, **options)
        assert (flex.identity(), flex.encode(HELLO[0])) == (standard.identity(), standard.encode(HELLO[0]))
        results = standard.send(HELLO)
        with pytest.raises(Busy):
            flex.send(HELLO)
        results += flex.send(HELLO) + standard.send(HELLO)
        service.flex = "standard"
        results += flex.send(HELLO)

        assert {result.text for result in results} == {"echo: hello"}
        assert [r.flex for r in results] == [call.flex for call in service.calls] == [False, True, False, False]
        assert (service.bill.live, service.bill.flex) == (4, 1)
        assert (flex.call_seconds, backend_of(service, timeout=30).call_seconds) == (900, 30)


@one_vendor
def test_the_modes_reuse_each_others_answers(bench):
    options = flex_options(bench.service)
    for mode, rows in (("flex", 3), ("batch", 13), ("live", 15), ("flex", 16)):
        bench.next_day()
        bench.run(tickets(rows), mode=mode, options=options)
        bench.assert_each_row_has_its_answer(tickets(rows))
    bench.assert_billed_once(tickets(16))
    assert (bench.service.bill.batch, bench.service.bill.live, bench.service.bill.flex) == (10, 6, 4)


@one_vendor
@pytest.mark.parametrize(("granted", "share"), [("served", 0.5), ("standard", 1)])
def test_the_receipt_has_the_price_of_the_tier_that_answered(bench, granted, share):
    bench.service.flex = granted
    prices = {"input": 2, "output": 4}
    receipt = bench.run(tickets(3), mode="flex", options=flex_options(bench.service), prices=prices)
    bill = bench.service.bill
    assert receipt["cost_usd"] == pytest.approx(share * (2 * bill.input_tokens + 4 * bill.output_tokens) / 1e6)


@one_vendor
def test_a_lack_of_capacity_is_waited_out(bench):
    bench.service.flex_shortage = 5
    bench.run(tickets(3), mode="flex", options=flex_options(bench.service))
    bench.assert_each_row_has_its_answer(tickets(3))
    assert (bench.service.operations["live"], bench.service.bill.total, bench.service.bill.flex) == (8, 3, 3)


@every_vendor
def test_a_model_without_the_tier_fails_the_task_and_no_row(bench):
    options, bench.service.flex = flex_options(bench.service), "refused"
    with pytest.raises(AirflowFailException, match='refuses mode="flex" for this model'):
        bench.run(tickets(3), mode="flex", options=options)
    bench.next_day()
    bench.run(tickets(3), mode="live", options=options)
    bench.assert_each_row_has_its_answer(tickets(3))


@pytest.mark.parametrize("message", ["Cannot read 'my flex plan'.", "The prompt is too long: 'which service tier?'"])
def test_a_refusal_that_quotes_the_row_stays_the_rows_own(message):
    refusal = testing.Reply(error=400, message=message)
    with testing.OpenAIStandIn(lambda call: refusal) as service, pytest.raises(RowError):
        backend_of(service).send(HELLO)


def test_a_shortage_leaves_the_standard_tier_alone():
    with testing.GeminiStandIn(flex_shortage=math.inf) as service:
        assert backend_of(service, flex=False).send(HELLO)[0].status == "ok"


def opened(model, options=None, **generation):
    return open_backend(None, Target.parse(model, None, options), Generation(flex=True, **generation))


@pytest.mark.parametrize("service", sorted(BACKENDS.keys() - set(WITH_FLEX)))
def test_a_service_without_the_tier_is_refused(service):
    with pytest.raises(InputError, match=f'{service} has no flex tier, so mode="flex"'):
        opened(f"{service}:model")


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        *((f"{name}:m", {"task": "embedding"}, "for the task 'embedding'") for name in ("openai", "gemini", "bedrock")),
        ("openai:m", {"request_params": {"service_tier": "priority"}}, "leave service_tier out"),
        ("gemini:m", {"request_params": {"serviceTier": "standard"}}, "leave serviceTier out"),
        ("bedrock:m", {"request_params": {"serviceTier": {"type": "default"}}}, "leave serviceTier out"),
        ("vertex:gemini-2.5-flash", {"options": {"location": "us-central1"}}, 'only in the location "global"'),
    ],
)
def test_settings_that_clash_with_the_tier_are_refused(model, arguments, message):
    with pytest.raises(InputError, match=message):
        opened(model, **arguments)


@pytest.mark.parametrize(("tier", "flex"), [("flex", True), ("default", False), (None, False)])
def test_a_body_names_its_tier(tier, flex):
    response = {"output": [], "status": "completed", "service_tier": tier}
    assert openai.parse_line(json.dumps({"response": {"body": response}}).encode()).flex is flex
    assert gemini.parse({"candidates": [{"finishReason": "STOP"}], "usageMetadata": {"serviceTier": tier}}).flex is flex


@pytest.mark.parametrize(
    ("service", "live", "flex", "cached", "bill"),
    [
        ("openai", True, False, 0, (6, 0)),
        ("openai", True, True, 0, (3, 0)),
        ("openai", False, False, 0, (3, 0)),
        ("openai", True, False, 10**6, (4.2, 1.8)),
        ("openai", True, True, 10**6, (2.1, 0.9)),
        ("gemini", True, True, 10**6, (2.2, 0.8)),  # the two discounts do not add up there
    ],
)
def test_a_flex_reply_has_the_batch_price(service, live, flex, cached, bill):
    prices = PriceList.of(Price.flat(2, 4).model_copy(update={"cache": CachePrices(read=0.1)}), 0.5, None)
    result = Result(status="ok", input_tokens=10**6, output_tokens=10**6, cache_read_tokens=cached, flex=flex)
    assert prices.bill(result, service, live=live) == pytest.approx(bill)
    assert prices.expected(live=live, flex=flex) == (prices.live if live and not flex else prices.batch)
    assert PriceList().bill(result, service, live=live) == (None, None)


@one_vendor
def test_after_batch_until_the_estimate_expects_the_standard_price(bench):
    job = {"mode": "flex", "options": flex_options(bench.service), "prices": {"input": 100, "output": 100}}
    early, late = (
        bench.run(tickets(5), estimate_only=True, batch_until=seconds, **job)["estimate"]["expected_cost_usd"]
        for seconds in (3_600, 0)
    )
    assert late == pytest.approx(2 * early)
