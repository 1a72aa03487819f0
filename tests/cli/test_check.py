import json
from urllib.parse import quote

import pytest
from werkzeug import Response

from airflow_provider_llm import testing
from airflow_provider_llm._cli.main import main
from airflow_provider_llm._demo import services
from airflow_provider_llm.testing._server import Server

ROLE = "arn:aws:iam::111122223333:role/batch"


@pytest.fixture
def service(monkeypatch):
    with testing.BedrockStandIn() as service:
        monkeypatch.setenv("AWS_ENDPOINT_URL", service.url)
        yield service
        assert (service.bill.total, service.operations["create"], service.operations["live"]) == (0, 0, 0)


@pytest.fixture
def serve():
    servers = []

    def start(handle):
        servers.append(Server("127.0.0.1", 0, handle))
        return servers[-1].url

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def check(capsys):
    def run(model, options, *more):
        code = main(["check", "--model", model, "--options", json.dumps(options), "--json", *more])
        outcomes = {each["check"]: each["outcome"] for each in json.loads(capsys.readouterr().out)["checks"]}
        assert code == ("failed" in outcomes.values())
        return outcomes

    return run


def role_reply(arn, principal):
    policy = quote(json.dumps({"Statement": {"Effect": "Allow", "Principal": {"Service": principal}}}))
    role = f"<Role><Arn>{arn}</Arn><AssumeRolePolicyDocument>{policy}</AssumeRolePolicyDocument></Role>"
    return Response(f"<GetRoleResponse><GetRoleResult>{role}</GetRoleResult></GetRoleResponse>")


def error_reply(status, code):
    return Response(f"<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>", status)


def test_good_settings_pass_and_leave_no_probe(service, check, tmp_path):
    outcomes = check(service.model, service.options, "--work-dir", str(tmp_path))
    assert outcomes == {
        **dict.fromkeys(("connection", "batch", "bucket", "work_dir"), "ok"),
        **dict.fromkeys(("model", "role", "role access"), "unchecked"),
    }
    assert [service.operations[name] for name in ("upload", "download", "delete")] == [1, 1, 1]
    assert (service.stored_files(), list(tmp_path.iterdir())) == ([], [])


@pytest.mark.parametrize(
    ("operation", "name"), [("list", "connection"), ("upload", "bucket"), ("download", "bucket"), ("delete", "bucket")]
)
def test_a_missing_permission_fails_its_own_check(service, check, operation, name):
    service.fail_next(operation, "denied")
    outcomes = check(service.model, service.options)
    assert [each for each, outcome in outcomes.items() if outcome == "failed"] == [name]
    assert len(service.stored_files()) == (operation == "delete")


def test_half_the_batch_settings_and_a_blocked_folder_fail(service, check, tmp_path):
    (tmp_path / "file").touch()
    outcomes = check(service.model, {"role_arn": ROLE}, "--destination", str(tmp_path / "file" / "out"))
    assert (outcomes["batch"], outcomes["destination"]) == ("failed", "failed")


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (role_reply(ROLE, "bedrock.amazonaws.com"), "ok"),
        (role_reply(ROLE, ["ec2.amazonaws.com"]), "failed"),
        (role_reply(ROLE.replace("1111", "9999"), "bedrock.amazonaws.com"), "failed"),
        (error_reply(404, "NoSuchEntity"), "failed"),
        (error_reply(403, "AccessDenied"), "unchecked"),
    ],
)
def test_the_role_must_exist_and_trust_bedrock(service, check, serve, monkeypatch, reply, outcome):
    monkeypatch.setenv("AWS_ENDPOINT_URL_IAM", serve(lambda request: reply))
    assert check(service.model, service.options)["role"] == outcome


@pytest.mark.parametrize("kind", ["OpenAIStandIn", "AnthropicStandIn", "GeminiStandIn"])
def test_a_key_and_a_model_are_tested_for_free(kind, check, monkeypatch):
    with getattr(testing, kind)() as vendor:
        monkeypatch.setenv("AIRFLOW_CONN_GOOD", json.dumps(vendor.connection))
        monkeypatch.setenv("AIRFLOW_CONN_BAD", json.dumps(vendor.connection | {"password": "wrong-key"}))
        assert check(vendor.model, {}, "--conn-id", "good") == {"connection": "ok", "model": "ok"}
        assert check(vendor.model + "-no-such", {}, "--conn-id", "good")["model"] == "failed"
        assert check(vendor.model, {}, "--conn-id", "bad") == {"connection": "failed", "model": "unchecked"}
        assert (vendor.bill.total, vendor.jobs) == (0, [])


def test_own_servers(check, serve):
    listing = {"base_url": serve(lambda request: Response('{"data": [{"id": "qwen"}]}'))}
    assert check("openai-compatible:qwen", listing) == {"connection": "ok", "model": "ok"}
    assert check("openai-compatible:llama", listing) == {"connection": "ok", "model": "unchecked"}
    assert check("bentoml:triage", {"base_url": serve(services.bentoml)}) == {"connection": "ok", "model": "ok"}


def test_a_hugging_face_endpoint_is_not_woken(check, serve):
    calls = []
    assert set(check("huggingface:", {"base_url": serve(calls.append)}).values()) == {"unchecked"}
    assert calls == []


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_servers_control_characters_are_escaped(serve, capsys, form):
    options = json.dumps({"base_url": serve(lambda request: Response("down\x1b[2J\x9b", 500))})
    assert main(["check", "--model", "openai-compatible:qwen", "--options", options, *form]) == 1
    output = "".join(capsys.readouterr())
    assert "[2J" in output
    assert output.replace("\n", "").isprintable()
