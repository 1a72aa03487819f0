import json
import subprocess
import sys

import pytest

from airflow_provider_llm._backends import backends
from airflow_provider_llm._backends.environment import EnvironmentAccess
from airflow_provider_llm._cli.main import main
from airflow_provider_llm._core.contract.settings import Target
from airflow_provider_llm._core.direct import single
from airflow_provider_llm.testing import BedrockStandIn, OpenAIStandIn

BEDROCK = ["--service", "bedrock"]


@pytest.fixture
def service(monkeypatch):
    with BedrockStandIn(min_records=1, page_size=2) as service:
        monkeypatch.setenv("AWS_ENDPOINT_URL", service.url)
        service.hold()
        yield service
        assert service.bill.total == 0


def create(service, *names):
    options = service.options | {"limits": {"min_records": 1}}
    backend = backends(EnvironmentAccess()).batch(Target.parse(service.model, None, options))
    return [single.create(backend, ["hello"], None, name, None).id for name in names]


def listed(capsys, *arguments):
    assert main(["jobs", "list", *BEDROCK, "--json", *arguments]) == 0
    return [job["id"] for job in json.loads(capsys.readouterr().out)]


def test_jobs_are_listed_newest_first_and_filtered(service, capsys):
    first, second, third = create(service, "north", "south", "north")
    assert listed(capsys) == [third, second, first]
    assert listed(capsys, "--name-contains", "north") == [third, first]
    assert listed(capsys, "--status", "completed") == []
    assert listed(capsys, "--created-before", "2020-01-01") == []
    assert main(["jobs", "list", *BEDROCK, "--limit", "1"]) == 0
    out, err = capsys.readouterr()
    assert [line.split()[0] for line in out.splitlines()] == ["ID", third]
    assert "More jobs match" in err


def test_one_bad_id_does_not_keep_the_others_from_being_cancelled(service, capsys):
    ended, running, spared = create(service, "a", "b", "c")
    service.cancel(ended)
    assert main(["jobs", "cancel", *BEDROCK, "--json", running[:-12] + "x" * 12, ended, running]) == 1
    outcomes = [each["outcome"] for each in json.loads(capsys.readouterr().out)]
    assert outcomes == ["failed", "already_ended", "requested"]
    assert service.operations["cancel"] == 1
    assert listed(capsys, "--status", "in_progress") == [spared]


def test_a_refusal_is_an_error_and_not_an_empty_list(service, capsys):
    service.fail_next("list", "denied")
    assert main(["jobs", "list", *BEDROCK, "--json"]) == 1
    out, err = capsys.readouterr()
    assert (out, "AccessDenied" in err) == ("", True)


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_control_characters_in_a_name_are_escaped(service, capsys, form):
    create(service, "plain")
    service.jobs[0].request["jobName"] = "red\x1b[31m\x9b\x7f\u202e"
    assert main(["jobs", "list", *BEDROCK, *form]) == 0
    out = capsys.readouterr().out
    assert "[31m" in out
    assert out.replace("\n", "").isprintable()


def test_a_connection_supplies_the_credentials(monkeypatch, capsys):
    with OpenAIStandIn() as openai:
        monkeypatch.setenv("AIRFLOW_CONN_MINE", json.dumps(openai.connection))
        assert main(["jobs", "list", "--service", "openai", "--conn-id", "mine", "--json"]) == 0
        assert (json.loads(capsys.readouterr().out), openai.operations["list"]) == ([], 1)


def test_airflow_is_not_imported_without_a_connection(service, tmp_path):
    (tmp_path / "empty.jsonl").touch()
    commands = [
        ["jobs", "list", *BEDROCK],
        ["check", "--model", service.model, "--options", json.dumps(service.options)],
        ["results", "empty.jsonl", *BEDROCK, "--destination", "out"],
    ]
    program = (
        "import sys; from airflow_provider_llm._cli.main import main; "
        f"print([main(each) for each in {commands!r}], 'airflow' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("[0, 0, 0] False\n"), done.stderr
