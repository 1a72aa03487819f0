import json

import pytest

from airflow_provider_llm._backends import open_backend
from airflow_provider_llm._backends.environment import EnvironmentAccess
from airflow_provider_llm._backends.vertex.account import GoogleAccount
from airflow_provider_llm._cli.main import main
from airflow_provider_llm._core.contract.backend import Connection
from airflow_provider_llm._core.contract.errors import AccessError, InputError, Unreachable
from airflow_provider_llm._core.contract.settings import Generation, Target
from airflow_provider_llm._core.direct.single import create
from tests.harness import tickets
from tests.raw_server import RawServer, reply


def account(**extra):
    return GoogleAccount(Connection(extra=extra))


@pytest.mark.parametrize("prefix", ["", "extra__google_cloud_platform__"])
def test_each_form_of_a_key_gives_a_token_and_a_project(key, key_file, prefix):
    for field, value in [("keyfile_dict", key), ("keyfile_dict", json.dumps(key)), ("key_path", key_file)]:
        found = account(**{prefix + "key_secret_name": "", prefix + field: value})
        assert (found.headers()["authorization"], found.project) == ("Bearer testing", "the-keys-project")
    assert account(**{prefix + "key_path": key_file, prefix + "project": "another"}).project == "another"


@pytest.mark.parametrize("chain", ["a@x, b@x", ["a@x", "b@x"]])
def test_the_last_of_a_chain_is_impersonated(key, chain):
    credentials = account(keyfile_dict=key, impersonation_chain=chain, quota_project_id="payer").credentials
    assert (credentials.service_account_email, credentials._delegates) == ("b@x", ["a@x"])
    assert credentials.quota_project_id == "payer"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"key_secret_name": "key"}, "key_secret_name is not supported"),
        ({"key_path": "a.json", "keyfile_dict": "{}"}, "both key_path and keyfile_dict"),
        ({"key_path": "no-such.json"}, "key_path gives no key"),
        ({"keyfile_dict": '{"private_key": "SECRET'}, "keyfile_dict gives no key"),
        ({"keyfile_dict": {"type": "SECRET"}}, "keyfile_dict gives no key"),
        ({"keyfile_dict": ["SECRET"]}, "keyfile_dict gives no key"),
    ],
)
def test_a_connection_that_cannot_be_used_says_why_and_quotes_no_key(extra, message):
    with pytest.raises(InputError, match=message) as failure:
        account(**extra).headers()
    assert "SECRET" not in str(failure.value)


def test_a_refused_key_is_final_and_a_token_server_that_is_down_is_not(key):
    with RawServer([reply(400, {"error": "invalid_grant", "error_description": "Invalid JWT Signature."})]) as server:
        extra = {"keyfile_dict": key | {"token_uri": server.url}}
        with pytest.raises(AccessError, match="invalid_grant"):
            account(**extra).headers()
    with pytest.raises(Unreachable):
        account(**extra).headers()


def test_a_task_runs_on_a_connection_with_a_key(bench, key):
    extra = {"keyfile_dict": json.dumps(key), "gcs.endpoint": bench.service.url}
    bench.connect({"conn_type": "google_cloud_platform", "host": bench.service.url, "extra": extra})
    bench.run(tickets(3), mode="batch")
    bench.assert_each_row_has_its_answer(tickets(3))


@pytest.mark.usefixtures("default_credentials")
def test_the_commands_run_on_default_credentials(bench, capsys):
    options = ["--options", json.dumps(bench.service.options), "--json"]
    bench.service.hold()
    backend = open_backend(
        EnvironmentAccess(), Target.parse(bench.service.model, None, bench.service.options), Generation()
    )

    job = create(backend, ["hello"], None, "greeting", None)
    assert main(["check", "--model", bench.service.model, *options]) == 0
    capsys.readouterr()
    assert main(["jobs", "list", "--service", "vertex", *options]) == 0
    assert [each["id"] for each in json.loads(capsys.readouterr().out)] == [job.id]
    assert main(["jobs", "cancel", job.id, "--service", "vertex"]) == 0  # the id holds its location
    assert bench.service.jobs[0].state == "cancelled"


def test_the_project_and_location_choose_the_host_but_no_key(monkeypatch):
    monkeypatch.delenv("GOOGLE_VERTEX_BASE_URL")
    access = EnvironmentAccess()
    access.connection = lambda conn_id: Connection(password="dummy")
    hosts = {"global": "aiplatform", "eu": "aiplatform.eu.rep", "europe-west4": "europe-west4-aiplatform"}
    for (location, host), spelling in zip(hosts.items(), ["", "google/", "publishers/google/models/"], strict=True):
        target = Target.parse(f"vertex:{spelling}gemini-2.5-flash", None, {"location": location, "project": location})
        backend = open_backend(access, target, Generation())
        assert backend.url == f"https://{host}.googleapis.com"
        assert backend.identity() == {"endpoint": "aiplatform.googleapis.com", "model": "gemini-2.5-flash"}
        assert backend.list_price()
