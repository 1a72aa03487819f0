"""Translates botocore's exceptions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from boto3.exceptions import S3UploadFailedError
from botocore import exceptions
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from airflow_provider_llm._backends.http import Rejected, passing_fault, quota, seconds_in
from airflow_provider_llm._core.contract.errors import AccessError, InputError, LLMError, TransientError, Unreachable
from airflow_provider_llm._formats.bedrock import account_refusal

_LAPSED = {"ExpiredToken", "ExpiredTokenException", "RequestExpired", "TokenRefreshRequired"}
_BUSY = {"ThrottlingException", "ServiceQuotaExceededException", "ModelNotReadyException", "SlowDown"}


@contextmanager
def translated(*, on_demand: bool = False) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        raise _from_reply(error, on_demand) from None
    except S3UploadFailedError as error:
        cause = error.__context__
        raise (
            _from_reply(cause, False) if isinstance(cause, exceptions.ClientError) else TransientError(str(error))
        ) from None
    except exceptions.ParamValidationError as error:
        # The rest of botocore's report quotes values, which may be row text.
        first_words = (line.split(", value:")[0] for line in str(error).splitlines())
        raise InputError(" ".join(first_words)) from None
    except (exceptions.NoCredentialsError, exceptions.NoRegionError, exceptions.ProfileNotFound) as error:
        raise AccessError(f"{error} Set it in the aws connection.") from None
    except (
        exceptions.EndpointConnectionError,
        exceptions.ConnectTimeoutError,
        exceptions.ProxyConnectionError,
    ) as error:
        raise Unreachable(str(error)) from None
    except exceptions.CredentialRetrievalError as error:
        raise Unreachable(str(error)) from None
    except exceptions.BotoCoreError as error:
        raise TransientError(str(error)) from None
    except (ResponseParserError, HTTPError) as error:  # its message may quote the reply
        raise TransientError(f"The call ended in {type(error).__name__}.") from None


def _from_reply(error: exceptions.ClientError, on_demand: bool) -> LLMError:
    code, reply = error.response.get("Error", {}).get("Code", ""), error.response.get("ResponseMetadata", {})
    status = reply.get("HTTPStatusCode", 500)
    message = f"{error.operation_name}: {code}: {error.response.get('Error', {}).get('Message', '')}"
    if code in _LAPSED:
        return Unreachable(message)
    if refusal := account_refusal(message):
        return AccessError(refusal)
    if code in _BUSY or status == 429 or (on_demand and status == 503) or "quota for number of concurrent" in message:
        return quota(message, seconds_in(reply.get("HTTPHeaders", {}).get("retry-after")))
    if code in ("RequestTimeout", "ModelTimeoutException"):
        return TransientError(message)
    if fault := passing_fault(status, message):
        return fault
    return Rejected(message, code, status) if status in (400, 409, 413) or code == "NoSuchKey" else AccessError(message)
