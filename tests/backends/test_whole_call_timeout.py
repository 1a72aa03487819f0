import ssl
import time

import pytest
import trustme

from airflow_provider_llm._core.contract.errors import LLMError, TransientError
from airflow_provider_llm._core.direct import single
from tests.backends.dripping import STARTS, Drip, ask, assert_cut_off
from tests.raw_server import HTTP_SERVICES, AccessTo, RawServer, connected, reply

TIMEOUT = 0.2


@pytest.mark.parametrize("part", STARTS)
@pytest.mark.parametrize("service", HTTP_SERVICES)
def test_a_dripping_reply_is_cut_off(service, part):
    drip = Drip(STARTS[part])
    with RawServer(drip) as server:
        assert_cut_off(connected(service, AccessTo(server.url), timeout=TIMEOUT), drip)


def test_bedrocks_streamed_body_is_cut_off():
    drip = Drip(STARTS["body"])
    with RawServer(drip) as server:
        backend = connected("bedrock", AccessTo(server.url), timeout=TIMEOUT, invocation_type="InvokeModel")
        assert_cut_off(backend, drip)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("service", ["bedrock", "openai-compatible"])
def test_each_call_on_a_kept_tls_connection_has_its_own_time(service, tmp_path):
    authority, tls, certificate = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), str(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(certificate)
    drip, failed = Drip(STARTS["headers"]), [reply(500, {"message": "failed"})]

    def texts():
        for _ in range(2):
            yield "several writes long " * 10_000
            time.sleep(0.6)
        yield "hello"

    with RawServer(failed, failed, drip, tls=tls) as server:
        results = ask(connected(service, AccessTo(server.url, certificate), timeout=1), texts())
        assert [result.error_code for result in results] == ["server_error", "server_error", "no_reply"]
        assert ("timed out after" in results[2].error, drip.ran_out, server.connections) == (True, False, 1)
        drip.stopped = True


@pytest.mark.parametrize("service", HTTP_SERVICES)
def test_a_silent_server_is_hung_up_on(service):
    def silence():
        time.sleep(2 * TIMEOUT)
        yield from Drip(STARTS["headers"])

    with RawServer(silence()) as server:
        [result] = ask(connected(service, AccessTo(server.url), timeout=TIMEOUT))
        assert result.error_code == "no_reply"
        assert server.hung_up.wait(20)


def test_a_hooks_single_call_is_cut_off():
    with RawServer(drip := Drip(STARTS["body"])) as server:
        with pytest.raises(LLMError, match="timed out after"):
            single.call(connected("openai", AccessTo(server.url), timeout=TIMEOUT), None, "hello", None)
        assert not drip.ran_out
        drip.stopped = True


def test_a_probe_is_cut_off():
    with RawServer(drip := Drip(STARTS["headers"])) as server:
        with pytest.raises(TransientError, match="timed out after"):
            connected("openai-compatible", AccessTo(server.url)).request("POST", server.url, timeout=TIMEOUT)
        assert not drip.ran_out
        drip.stopped = True
