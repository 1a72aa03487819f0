"""Times, dollars and names as people type and template them."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.settings import Policy, checked
from airflow_provider_llm._core.contract.spec import check_arguments
from airflow_provider_llm._core.contract.words import dollars


@pytest.mark.parametrize(
    "text",
    [
        "2027-07-01T04:00Z",
        "2027-07-01t04:00z",
        "2027-07-01 04:00:00 UTC",
        "20270701T060000+0200",
        "2027-07-01 06:00 Europe/Paris",
        "2027-07-01T00:00[America/New_York]",
    ],
)
def test_spellings_of_one_time(text):
    assert checked(Policy, {"batch_until": text}).batch_until == datetime(2027, 7, 1, 4, tzinfo=UTC)


@pytest.mark.parametrize("value", [7200, "7200", "7200.0", "PT2H", timedelta(hours=2)])
def test_spellings_of_one_duration(value):
    assert checked(Policy, {"batch_until": value}).batch_until == timedelta(hours=2)


@pytest.mark.parametrize(
    "value",
    [
        *("20270102", 20270102, "1798900000", "0600", "5:00:00", True, float("nan")),
        *("2027-07-01 06:00 Europe/Nowhere", "2027-07-01 06:00 CST", "2027-07-01 06:00+05:00 Europe/Paris"),
    ],
)
def test_a_date_or_a_time_of_day_is_not_taken_for_seconds(value):
    with pytest.raises(InputError, match="must be a time with a zone"):
        checked(Policy, {"batch_until": value})


def test_a_time_that_occurs_twice_is_the_same_setting_on_the_next_try():
    policy = checked(Policy, {"batch_until": datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))})
    assert Policy.model_validate_json(policy.model_dump_json()) == policy
    assert policy.batch_until == datetime(2027, 10, 31, 1, 30, tzinfo=UTC)


def test_a_budget_may_be_named_by_a_number():
    assert checked(Policy, {"budget": {"name": 2027, "usd": "5"}}).budget.name == "2027"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": {"name": "None", "usd": 5}}, "Name the budget"),
        ({"budget": {"name": "support", "usd": True}}, "budget.usd: must be a number"),
        ({"max_cost_usd": True}, "max_cost_usd: must be a number"),
    ],
)
def test_a_cap_that_is_not_what_it_seems_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        check_arguments(arguments)


@given(st.floats(1e-7, 1e6))
def test_an_amount_that_must_be_enough_is_rounded_up(amount):
    assert amount * (1 - 1e-7) <= float(dollars(amount, up=True)[1:].replace(",", "")) <= amount * 1.1
    assert dollars(0.07, up=True) == "$0.070"
