import ssl
import time

import pytest
import trustme

from airflow_provider_llm._core.contract.errors import ServerError
from tests.backends.dripping import STARTS, Drip, assert_cut_off
from tests.raw_server import HTTP_SERVICES, AccessTo, RawServer, caller, reply

TIMEOUT = 0.3


@pytest.mark.parametrize("part", STARTS)
@pytest.mark.parametrize("service", HTTP_SERVICES)
def test_a_dripping_reply_is_cut_off(service, part):
    drip = Drip(STARTS[part])
    with RawServer(drip) as server:
        assert_cut_off(caller(service, AccessTo(server.url), timeout=TIMEOUT), server, drip)


def test_bedrocks_streamed_body_is_cut_off():
    drip = Drip(STARTS["body"])
    with RawServer(drip) as server:
        call = caller("bedrock", AccessTo(server.url), timeout=TIMEOUT, invocation_type="InvokeModel")
        assert_cut_off(call, server, drip)


@pytest.mark.parametrize("service", ["bedrock", "openai-compatible"])
def test_each_call_on_a_kept_tls_connection_has_its_own_time(service, tmp_path):
    authority, tls, certificate = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), str(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(certificate)
    drip, failed = Drip(STARTS["headers"]), [reply(500, {"message": "failed"})]
    with RawServer(failed, failed, drip, tls=tls) as server:
        call = caller(service, AccessTo(server.url, certificate), timeout=1)
        for _ in range(2):
            with pytest.raises(ServerError):
                call("several writes long " * 10_000)
            time.sleep(0.6)
        assert_cut_off(call, server, drip)
        assert server.connections == 1
