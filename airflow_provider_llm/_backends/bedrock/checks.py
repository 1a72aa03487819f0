"""Tests the bucket and the role of Bedrock's batch jobs, without creating a job."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

from airflow_provider_llm._backends.bedrock.backend import Bedrock, _split, translated
from airflow_provider_llm._backends.findings import PROBE, CannotTell, Finding, finding
from airflow_provider_llm._core.contract.backend import Backend, Submission
from airflow_provider_llm._core.contract.errors import AccessError, LLMError
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.scratch import scratch_folder

_PRINCIPAL = "bedrock.amazonaws.com"
_IAM = Config(retries={"mode": "standard", "total_max_attempts": 1}, connect_timeout=10, read_timeout=30)


def check_batch_settings(backend: Backend) -> Iterator[Finding]:
    assert isinstance(backend, Bedrock)
    options = backend.options
    if not options.role_arn and not options.staging_uri:
        yield Finding("batch", "unchecked", 'There is no role_arn or staging_uri, so only mode="live" can work.')
        return
    yield finding("batch", partial(_settings, backend))
    if options.staging_uri:
        yield finding("bucket", partial(_bucket, backend))
    if options.role_arn:
        yield finding("role", partial(_role, backend, options.role_arn))
        yield Finding("role access", "unchecked", "Only a job shows that you may pass the role, and what it can reach.")


def _settings(backend: Bedrock) -> str:
    backend.check_batch()
    return "The options that jobs need are there and well formed."


def _bucket(backend: Bedrock) -> str:
    """Goes the way of a job's input, so that the KMS key and the bucket's owner are tested too."""
    probe = Submission(new_id(), "check", 0)
    with scratch_folder() as scratch:
        (scratch / "probe").write_bytes(PROBE)
        staged = backend.stage(probe, scratch / "probe")
    try:
        bucket, key = _split(f"{staged}/requests.jsonl")
        with translated():
            content = backend._client("s3").get_object(Bucket=bucket, Key=key)["Body"].read()
    finally:
        try:
            backend.clean_up(probe, staged, None)
        except LLMError as error:
            raise LLMError(f"The probe in {staged}/ could not be deleted: {error}") from None
    if content != PROBE:
        raise LLMError("The probe did not read back as it was written.")
    return f"Wrote, read and deleted a probe in {backend.options.staging_uri}/"


def _role(backend: Bedrock, arn: str) -> str:
    options = backend.options
    try:
        iam = backend.access.aws_client(
            backend.target.conn_id, "iam", region=options.region_name, verify=options.verify, config=_IAM
        )
        role = iam.get_role(RoleName=arn.rpartition("/")[2])["Role"]
    except (ClientError, BotoCoreError, ResponseParserError, KeyError) as error:
        code = error.response.get("Error", {}).get("Code") if isinstance(error, ClientError) else None
        if code == "NoSuchEntity":
            raise AccessError(f"This account has no role {arn}.") from None
        reason = code or type(error).__name__
        raise CannotTell(f"The role could not be read ({reason}). That takes iam:GetRole; jobs do not.") from None
    if role["Arn"] != arn:
        raise AccessError(f"This account's role of that name is {role['Arn']}, not {arn}.")
    if not any(map(_lets_bedrock_in, _as_list(role["AssumeRolePolicyDocument"].get("Statement")))):
        raise AccessError(f"The role's trust policy does not allow {_PRINCIPAL}.")
    return f"The role exists, and its trust policy allows {_PRINCIPAL}. Its conditions were not evaluated."


def _lets_bedrock_in(statement: dict[str, Any]) -> bool:
    principal = statement.get("Principal")
    services = _as_list(principal.get("Service") if isinstance(principal, dict) else principal)
    return statement.get("Effect") == "Allow" and (_PRINCIPAL in services or "*" in services)


def _as_list(value: Any) -> list[Any]:
    """IAM writes a list of one as the item alone."""
    return value if isinstance(value, list) else [value] if value else []
