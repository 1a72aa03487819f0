import anthropic
import openai
import pytest

from airflow_provider_llm._backends.http import httpx_packages, transport_error
from airflow_provider_llm._backends.vendor_api import sdk_errors
from airflow_provider_llm._core.contract.errors import TransientError, Unreachable


@pytest.mark.parametrize("sdk", [openai, anthropic])
@pytest.mark.parametrize("http", httpx_packages())
def test_only_a_call_that_never_left_is_known_to_have_had_no_effect(sdk, http):
    class Refused(http.ConnectError):
        pass

    never_left = [http.ConnectError, http.ConnectTimeout, http.PoolTimeout, http.ProxyError, Refused]
    for kind in [*never_left, http.ReadError, http.ReadTimeout, http.WriteError, http.RemoteProtocolError]:
        with pytest.raises(TransientError) as raised, sdk_errors(sdk, None, False):
            raise kind("broken")
        assert raised.type is (Unreachable if kind in never_left else TransientError)


def test_an_unrelated_error_is_not_mistaken_for_its_namesake():
    class TransportError(Exception):
        pass

    class ConnectError(Exception):
        pass

    with pytest.raises(TransportError), sdk_errors(openai, None, False):
        raise TransportError
    assert type(transport_error(ConnectError())) is TransientError
