"""`airflow-llm check --trial` against the stand-ins."""

import json
import re

import pytest

from airflow_provider_llm import testing
from airflow_provider_llm._backends.openai import OpenAI
from airflow_provider_llm._cli.main import main
from airflow_provider_llm._cli.trial import Leg, secrets_in, verdict, without_secrets
from airflow_provider_llm._core.contract.backend import Connection
from airflow_provider_llm.testing._calls import default_reply
from tests.contract.conftest import SERVICES, SWEEP, one_vendor, vendors

LEGS = ["on demand, plain", "on demand, typed", "batch, plain", "batch, typed"]
only_openai = pytest.mark.parametrize("stand_in", ["openai"], indirect=True)


@pytest.fixture
def trial(bench, capsys):
    def run(*more, model=None):
        options = json.dumps({**bench.service.options, **({} if model else {"limits": {"min_records": 10}})})
        where = ["--conn-id", bench.conn_id, "--options", options, "--work-dir", str(bench.work_dir)]
        code = main(["check", "--trial", "--model", model or bench.service.model, *where, *more])
        out, err = capsys.readouterr()
        return code, json.loads(out) if out and "--json" in more else out, err

    return run


def outcomes(report):
    return {each["check"]: each["outcome"] for each in report["checks"] if "," in each["check"]}


@one_vendor
def test_a_slow_trial_is_collected_later_and_nothing_is_bought_twice(bench, trial, tmp_path):
    service, file = bench.service, tmp_path / "exchanges.json"
    service.hold()
    code, report, said = trial("--yes", "--json", "--wait", "0", "--prices", '{"input": 10, "output": 10}')
    assert (code, report["trial"]["pending"]) == (0, LEGS[2:])
    most = float(re.search(r"sends 26 requests.* at most \$([\d.]+)\.", said)[1])
    service.release()
    for _ in range(2):  # with no --yes, since nothing is left to agree to
        code, report, _ = trial("--json", "--prices", '{"input": 10, "output": 10}', "--save-exchanges", str(file))
        assert (code, outcomes(report)) == (0, dict.fromkeys([*LEGS, "batch, found again"], "ok"))
        assert (service.bill.live, service.bill.batch, len(service.jobs)) == (6, 20, 2)
    assert 0 < report["trial"]["cost_usd"] <= most
    assert service.stored_files() == []
    assert not any("zx_" in call.prompt or "JSON" in call.prompt for call in service.calls)
    saved = file.read_text()
    assert {"send", "create", "find", "results"} <= {entry["call"] for entry in json.loads(saved)["exchanges"]}
    assert "K10000" in saved
    assert not any(secret in saved for secret in filter(None, [service.connection.get("password")]))


@pytest.mark.parametrize("stand_in", vendors(SERVICES, by_default={"gemini"}), indirect=True)
def test_a_batch_that_ignores_the_schema_fails(bench, trial):
    bench.service.respond = lambda call: "Sure thing." if call.batch else default_reply(call)
    code, out, err = trial("--yes")
    assert code == 1
    assert re.search(r"failed +batch, typed .* the schema in batch: 10 of 10 answers miss it, as 'Sure thing.'", out)
    assert "These checks failed: batch, typed." in err


@only_openai
def test_nothing_is_bought_without_consent(bench, trial, monkeypatch):
    code, _, said = trial()
    assert (code, "It costs at most $" in said, "Pass --yes" in said) == (2, True, True)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda: "")
    assert trial()[0] == 2
    assert (bench.service.bill.total, bench.service.jobs, bench.service.stored_files()) == (0, [], [])


@only_openai
def test_a_service_with_no_batch_api_or_price_gets_the_on_demand_half(bench, trial, monkeypatch):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda: "y")
    code, report, said = trial("--json", "--max-tokens", "100", model="openai-compatible:house-model")
    assert re.search(
        r"6 requests, with about \d+ input tokens and at most 600 output tokens. Its cost is unknown", said
    )
    assert (code, outcomes(report), report["trial"]["cost_usd"]) == (0, dict.fromkeys(LEGS[:2], "ok"), None)


@pytest.mark.parametrize("stand_in", [pytest.param("openai", marks=SWEEP)], indirect=True)
def test_a_job_that_cannot_be_found_again_fails_and_is_not_made_twice(bench, trial, monkeypatch):
    monkeypatch.setattr(OpenAI, "find", lambda self, submission: None)
    code, report, _ = trial("--yes", "--json")
    assert (code, report["failed"], len(bench.service.jobs)) == (1, ["batch, found again"], 2)


@pytest.mark.parametrize("stand_in", [pytest.param("openai", marks=SWEEP)], indirect=True)
def test_a_job_that_failed_is_tried_again_only_with_new_consent(bench, trial):
    bench.service.end_next("failed", message="Something is wrong.")
    assert trial("--yes", "--json")[1]["failed"] == ["batch, plain"]
    code, _, said = trial()
    assert (code, "sends 10 requests" in said) == (2, True)
    assert (trial("--yes")[0], bench.service.bill.total) == (0, 26)


@only_openai
def test_a_key_that_the_service_quotes_is_not_saved(bench, trial, tmp_path):
    key, file = "dummy-0123456789", tmp_path / "exchanges.json"
    bench.connect(bench.service.connection | {"password": key})
    bench.service.respond = lambda call: testing.Reply(f"Your key is {key}.")
    trial("--yes", "--save-exchanges", str(file), model="openai-compatible:house-model")
    assert "Your key is ***." in file.read_text()
    assert not any(key in each.read_text() for each in (file, *bench.work_dir.glob("trials/*/exchanges/*")))


@pytest.mark.parametrize(
    "text",
    [
        "the key hunter2",
        "header hunter2-in-extra",
        "from hunter3-in-environment",
        "https://files.example/results?sig=hunter4",
        "https://me:hunter4@example/",
        "Bearer hunter4hunter4",
        "sk-hunter4hunter4",
        "x-amz-security-token:hunter4/+=",
    ],
)
def test_secrets_are_masked_wherever_they_stand(text):
    connection = Connection(password="hunter2", extra={"headers": {"X-Own": "Own hunter2-in-extra"}})
    secrets = secrets_in(connection, {"AWS_SESSION_TOKEN": "hunter3-in-environment", "LANG": "ordinary"})
    masked = without_secrets({"reply": [{"text": text}], "other": "ordinary"}, secrets)
    assert ("hunter" in str(masked), "-in-" in str(masked), masked["other"]) == (False, False, "ordinary")


def test_answers_that_reach_the_wrong_rows_fail():
    rows = [{"code": a, "answer": b, "answer_status": "ok"} for a, b in [("K10000", "K10001"), ("K10001", "K10000")]]
    found = verdict(Leg(True, False, 2), rows, schema_in_prompt=False)
    assert found[1:] == ("failed", "2 of 2 rows got the answer to another row.")


def test_the_options_of_a_trial_need_one(capsys):
    assert main(["check", "--model", "openai:gpt-4o-mini", "--wait", "0"]) == 2
    assert "--wait goes with --trial" in capsys.readouterr().err
