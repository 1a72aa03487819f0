"""The bentoml service against small servers that misbehave. tests/servers has the real ones."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
import pytest
import trustme

from airflow_provider_llm import LLMEndpointHook, LLMError
from airflow_provider_llm._backends.bentoml import grpc as messages
from airflow_provider_llm._backends.bentoml.backend import Quarantine
from airflow_provider_llm._core.contract.errors import RowError
from airflow_provider_llm._core.contract.requests import Request
from tests.harness import Bench, Triage, tickets
from tests.servers.support import free_port

KEY = "a-long-secret-key"
TEXT, JSON = "text/plain", "application/json"


def arguments(*required, **properties):
    return {"type": "object", "required": required, "properties": {k: {"type": v} for k, v in properties.items()}}


# What each method takes, its schema, and what it gives.
METHODS = {
    "shout": (TEXT, {"type": "string"}, TEXT),
    "triage": (JSON, arguments("text", text="string", priority="integer"), JSON),
    "compare": (JSON, arguments("left", "right", left="string", right="string"), JSON),
    "reverse": (JSON, arguments("texts", texts="array"), JSON),
    "weigh": ("multipart/form-data", arguments("file", file="string"), TEXT),
    "draw": (TEXT, {"type": "string"}, "image/png"),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        service = self.server.service
        if self.path == f"{service.gateway}/schema.json":
            self.path = "/schema.json"
        else:
            self.path = self.path.removeprefix(service.gateway + service.prefix).replace("schema.json", "nothing")
        if self.headers["authorization"] != f"Bearer {KEY}":
            self.reply(401, {"error": f"{self.headers['authorization']} is wrong"})
        elif self.path == "/readyz":
            service.probes += 1
            self.reply(503 if service.probes <= service.unready else 200, "")
        elif self.path == "/docs.json":
            self.reply(200, {"paths": {f"/{name}": operation(name) for name in service.methods}})
        elif self.path == "/schema.json":
            self.reply(200, {"routes": [{"name": name, "batchable": name == "reverse"} for name in service.methods]})
        else:
            self.reply(404, "Not Found")

    def do_POST(self):
        service, name = self.server.service, self.path.rpartition("/")[2]
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        value = json.loads(body) if METHODS[name][0] == JSON else body
        service.calls.append(value)
        if "redeploy" in body:
            service.methods = ["triage"]
        if "missing" in body or name not in service.methods:
            self.reply(404, "Not Found")
        elif "poison" in body:
            self.reply(400, [{"error": "not allowed"}])
        elif name == "reverse":
            self.reply(200, [text[::-1] for text in value["texts"] if text != "dropped"])
        else:
            self.reply(200, body.upper() if name == "shout" else {"category": "billing", "urgent": True})

    def reply(self, status, value):
        body = (value if isinstance(value, str) else json.dumps(value)).encode()
        self.send_response(status)
        self.send_header("content-type", TEXT if isinstance(value, str) else JSON)
        self.send_header("content-length", len(body))
        self.send_header("x-route", self.path)
        self.send_header("set-cookie", f"{self.command}=1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        """Keeps the test output quiet."""


def operation(name):
    takes, schema, gives = METHODS[name]
    body, reply = {"content": {takes: {"schema": schema}}}, {"content": {gives: {}}}
    return {"post": {"x-bentoml-name": name, "requestBody": body, "responses": {"200": reply}}}


def connection(port, scheme="http", **changes):
    return {"conn_type": "http", "host": f"{scheme}://127.0.0.1:{port}", "password": KEY} | changes


@pytest.fixture
def bento(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.service = SimpleNamespace(model="bentoml:shout", options={}, methods=list(METHODS), calls=[])
        server.service.connection = connection(server.server_port)
        server.service.gateway = server.service.prefix = ""
        server.service.probes = server.service.unready = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield Bench(server.service, tmp_path, monkeypatch)
        server.shutdown()


def invoke(bench, given, method="shout", options=None, **arguments):
    hook = LLMEndpointHook(f"bentoml:{method}", conn_id=bench.conn_id, options=bench.service.options | (options or {}))
    return hook.invoke(given, **arguments)


def test_text_travels_raw_and_is_reused_whether_or_not_the_only_method_is_named(bento):
    bento.service.methods = ["shout"]
    rows = [{"text": 'say "é"'}, {"text": "{}"}]
    bento.run(rows, model="bentoml:")
    bento.next_day()
    assert bento.run(rows)["reused"] == 2
    assert bento.column("answer") == ['SAY "É"', "{}"]
    assert sorted(bento.service.calls) == ['say "é"', "{}"]


@pytest.mark.parametrize(("gateway", "prefix"), [("", "/v1"), ("/bento", ""), ("/bento", "/api/v1")])
def test_a_batchable_method_is_known_under_a_path_prefix(bento, gateway, prefix):
    service = bento.service
    service.gateway, service.prefix = gateway, prefix
    bento.connect(service.connection | {"host": service.connection["host"] + gateway + prefix})
    bento.run([{"text": "ab"}, {"text": "cd"}], model="bentoml:reverse")
    assert (bento.column("answer"), service.calls) == (["ba", "dc"], [{"texts": ["ab", "cd"]}])


def test_columns_map_to_arguments_and_the_reply_is_typed(bento):
    rows = [{"a": "x", "b": "y"}, {"a": "x", "b": None}]
    bento.run(rows, model="bentoml:compare", prompt=None, inputs={"left": "a", "right": "b"}, output_type=Triage)
    assert bento.service.calls == [{"left": "x", "right": "y"}]
    assert bento.column("answer") == [{"category": "billing", "urgent": True}, None]
    assert bento.column("answer_status") == ["ok", "skipped"]


def test_a_prompt_fills_the_required_argument_that_request_params_leave(bento):
    invoke(bento, "x", "compare", request_params={"left": "y"})
    assert bento.service.calls == [{"left": "y", "right": "x"}]


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("whisper", {}, "no method 'whisper'. Its methods are: compare, draw, reverse, shout, triage, weigh"),
        ("", {}, "Name a method.*compare, draw"),
        ("compare", {}, r"no single argument.*left \(required\), right \(required\)"),
        ("compare", {"prompt": None, "inputs": {"left": "text"}}, "needs right"),
        ("triage", {"request_params": {"priorty": 1}}, r"no argument priorty.*text \(required\), priority"),
        ("shout", {"request_params": {"loud": True}}, "takes one value"),
        ("shout", {"system": "Be brief."}, "no system text"),
        ("weigh", {}, "takes a file"),
        ("draw", {}, "returns image/png"),
    ],
)
def test_what_no_row_can_pass_fails_before_any_request(bento, method, changes, message):
    with pytest.raises(Exception, match=message):
        bento.run(tickets(2), model=f"bentoml:{method}", **changes)
    assert bento.service.calls == []


def test_a_rejected_row_in_a_batch_fails_alone_and_once_a_run(bento):
    rows = [*tickets(5), {"id": 5, "text": "poison"}, *tickets(2, start=6)]
    settings = {"model": "bentoml:reverse", "options": {"rows_per_call": 4}, "max_failed_fraction": 1, "concurrency": 1}
    bento.run(rows, **settings)
    bento.next_day()
    bento.run(rows, **settings)
    calls = [call["texts"] for call in bento.service.calls]
    assert bento.column("answer") == [None if row["id"] == 5 else row["text"][::-1] for row in rows]
    assert bento.column("answer_error")[5] == "HTTP 400: not allowed"
    assert (max(map(len, calls)), calls.count(["poison"])) == (4, 2)  # a free error, so each run tries once
    assert sorted(text for call in calls if "poison" not in call for text in call) == [
        row["text"] for row in rows if row["id"] != 5
    ]


def test_a_short_reply_gives_no_row_the_answer_of_another(bento):
    bento.run([{"text": "dropped"}, {"text": "kept"}], model="bentoml:reverse", max_failed_fraction=1, max_rounds=1)
    assert bento.column("answer_status") == ["error", "error"]


def test_a_row_that_failed_in_company_is_tried_again_alone():
    quarantine, merged, sent = Quarantine(), threading.Barrier(2), []

    def send(requests):
        sent.append(requests[0].id)
        if sent.count(requests[0].id) == 1:
            merged.wait(10)
        elif requests[0].id == "good":
            return ["answer"]
        raise RowError("not allowed")

    with ThreadPoolExecutor() as pool:
        good, bad = (pool.submit(quarantine.send, send, [Request(name, None, "")]) for name in ("good", "bad"))
    assert good.result() == ["answer"]
    assert isinstance(bad.exception(), RowError)


def test_not_found_is_the_rows_fault_only_while_the_method_exists(bento):
    bento.run([{"text": "missing"}, {"text": "a"}], max_failed_fraction=1)
    assert bento.column("answer_status") == ["error", "ok"]
    bento.next_day()
    with pytest.raises(Exception, match="HTTP 404"):
        bento.run([{"text": "redeploy"}], max_failed_fraction=1)


def test_a_single_call_waits_for_readiness_and_reports_its_own_reply(bento):
    bento.service.unready = 2
    response = invoke(bento, "a")
    assert (response.answer, response.status_code, bento.service.probes) == ("A", 200, 3)
    assert (response.headers["x-route"], response.cookies) == ("/shout", {"POST": "1"})


def test_the_wait_for_readiness_is_bounded(bento):
    bento.service.unready = 1_000
    with pytest.raises(LLMError, match=r"not ready after 0\.1 s"):
        invoke(bento, "a", options={"ready_timeout": 0.1})
    assert bento.service.calls == []


def test_a_refused_key_is_neither_waited_on_nor_quoted(bento):
    bento.connect(bento.service.connection | {"password": "another-long-key"})
    with pytest.raises(LLMError, match=r"HTTP 401: Bearer \*\*\* is wrong"):
        invoke(bento, "a")


def test_a_wrong_url_is_named(bento):
    bento.connect(bento.service.connection | {"schema": "elsewhere"})
    with pytest.raises(LLMError, match="lists no BentoML methods"):
        invoke(bento, "a")


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_service_that_is_down_is_not_waited_on(bento, protocol):
    bento.connect(connection(free_port()))
    with pytest.raises(LLMError, match="cannot be reached"):
        invoke(bento, "a", options={"protocol": protocol})


@pytest.fixture
def grpc_bento(tmp_path, monkeypatch):
    """Serves `shout` over TLS. A text that names a status code meets it on its first call."""
    service = SimpleNamespace(model="bentoml:shout", options={"protocol": "grpc"}, calls=[], metadata={})
    text = {"descriptor_id": "bentoml.io.Text"}
    listing = messages.ServiceMetadata(apis=[{"name": "shout", "input": text, "output": text}]).SerializeToString()

    def call(request, context):
        given = messages.Request.FromString(request).text.value
        service.calls.append(given)
        service.metadata = dict(context.invocation_metadata())
        if given.strip("_") in grpc.StatusCode.__members__ and service.calls.count(given) == 1:
            context.abort(grpc.StatusCode[given.strip("_")], "declined")
        context.set_trailing_metadata([("x-worker", "7")])
        return messages.Response(text={"value": given.upper()}).SerializeToString()

    def check(request, context):
        return messages.Health(status=next(service.health)).SerializeToString()

    service.health = itertools.repeat(messages.SERVING)
    handler = grpc.unary_unary_rpc_method_handler
    methods = {"Call": handler(call), "ServiceMetadata": handler(lambda *_: listing)}
    handlers = [grpc.method_handlers_generic_handler("bentoml.grpc.v1.BentoService", methods)]
    health = {"Check": handler(check)}
    handlers.append(grpc.method_handlers_generic_handler("grpc.health.v1.Health", health))
    server, authority = grpc.server(ThreadPoolExecutor(2), handlers), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    service.connection = connection(port, "https", extra={"verify": str(tmp_path / "ca.pem"), "X-Team": "support"})
    server.start()
    yield Bench(service, tmp_path, monkeypatch)
    server.stop(0).wait()


@pytest.mark.parametrize(
    ("changes", "authorization"), [({}, f"Bearer {KEY}"), ({"login": "a", "password": "b"}, "Basic YTpi")]
)
def test_grpc_takes_tls_and_credentials_from_the_connection(grpc_bento, changes, authorization):
    grpc_bento.connect(grpc_bento.service.connection | changes)
    response, sent = invoke(grpc_bento, "é"), grpc_bento.service.metadata
    assert (response.answer, response.headers["x-worker"]) == ("É", "7")
    assert (sent["authorization"], sent["x-team"]) == (authorization, "support")


def test_grpc_sends_nothing_to_a_server_that_it_cannot_verify(grpc_bento):
    grpc_bento.connect(grpc_bento.service.connection | {"extra": {}})
    with pytest.raises(LLMError, match="cannot be reached"):
        invoke(grpc_bento, "a")
    assert grpc_bento.service.calls == []


def test_grpc_status_codes_decide_what_is_sent_again(grpc_bento):
    calls = {"INVALID_ARGUMENT": 1, "RESOURCE_EXHAUSTED": 2, "UNAVAILABLE": 2, "INTERNAL": 2, "fine": 1}
    grpc_bento.run([{"text": text} for text in calls], max_failed_fraction=1)
    assert grpc_bento.column("answer_error") == ["gRPC INVALID_ARGUMENT: declined", None, None, None, None]
    assert {text: grpc_bento.service.calls.count(text) for text in calls} == calls


def test_grpc_waits_for_health_but_not_for_a_broken_check(grpc_bento):
    grpc_bento.service.health = iter([0, messages.SERVING])
    assert invoke(grpc_bento, "a").answer == "A"
    with pytest.raises(LLMError, match="health check is broken"):
        invoke(grpc_bento, "b")


def test_grpc_refusing_the_key_fails_the_task(grpc_bento):
    with pytest.raises(Exception, match="gRPC UNAUTHENTICATED"):
        # Padded, since the error never repeats a row's text.
        grpc_bento.run([{"text": "_UNAUTHENTICATED_"}], max_failed_fraction=1)
