import json
from types import SimpleNamespace

import oci
import pytest
from airflow.sdk._shared.secrets_masker import SecretsMasker
from airflow.sdk._shared.secrets_masker.secrets_masker import DEFAULT_SENSITIVE_FIELDS
from cryptography.hazmat.primitives import serialization

from airflow_provider_llm import LLMError, OCIDataScienceHook
from airflow_provider_llm._core.contract.backend import Connection
from airflow_provider_llm._oci.auth import AUTH_TYPES, signer_for
from airflow_provider_llm._provider import get_provider_info
from airflow_provider_llm.testing import OCIStandIn

FACTORIES = {
    "instance_principal": "InstancePrincipalsSecurityTokenSigner",
    "resource_principal": "get_resource_principals_signer",
    "workload_identity": "get_oke_workload_identity_resource_principal_signer",
}


@pytest.fixture(scope="module")
def service():
    with OCIStandIn(limits={"ds-gpu-a10-count": 3}) as running:
        yield running


@pytest.fixture
def hook(service, monkeypatch):
    def connect(password=None, **extra):
        connection = service.connection | {"password": password, "extra": service.connection["extra"] | extra}
        monkeypatch.setenv("AIRFLOW_CONN_OCI_AUTH", json.dumps(connection))
        return OCIDataScienceHook("oci_auth")

    return connect


def locked(pem):
    key = serialization.load_pem_private_key(pem.encode(), None)
    encryption = serialization.BestAvailableEncryption(b"open sesame")
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption).decode()


@pytest.mark.parametrize("line_break", ["\n", " ", "", "\\n"])
def test_a_pasted_key_signs_whatever_became_of_its_line_breaks(service, hook, line_break):
    key = service.config["key_content"].replace("\n", line_break)
    assert hook(private_key_content=key).test_connection() == (True, "OCI offers 11 deployment shapes.")


def test_a_key_file_opens_with_its_passphrase_only(service, hook, tmp_path):
    (tmp_path / "key").write_text(locked(service.config["key_content"]))
    extra = {"private_key_content": None, "key_file": str(tmp_path / "key")}
    assert hook("open sesame", **extra).test_connection()[0]
    works, message = hook("wrong words", **extra).test_connection()
    assert not works
    assert "passphrase" in message
    assert "wrong words" not in message


def test_a_config_file_profile_signs(service, hook, tmp_path):
    config = service.config
    (tmp_path / "key").write_text(config.pop("key_content"))
    lines = [f"{name}={value}" for name, value in (config | {"key_file": tmp_path / "key"}).items()]
    (tmp_path / "config").write_text("\n".join(["[NIGHT]", *lines]))
    extra = {"auth_type": "config_file", "config_file": str(tmp_path / "config"), "private_key_content": None}
    assert hook(profile="NIGHT", **extra).test_connection()[0]
    assert "ProfileNotFound" in hook(profile="DAY", **extra).test_connection()[1]


@pytest.mark.parametrize("auth_type", FACTORIES)
def test_each_principal_uses_its_own_factory(monkeypatch, auth_type):
    for name in FACTORIES.values():
        monkeypatch.setattr(oci.auth.signers, name, lambda name=name: SimpleNamespace(by=name, region="uk-london-1"))
    config, signer = signer_for(Connection(extra={"auth_type": auth_type}))
    assert (config, signer.by) == ({"region": "uk-london-1"}, FACTORIES[auth_type])


def test_a_principal_that_fails_does_not_leak_its_message(monkeypatch):
    def refuse():
        raise ValueError("token hunter2")

    monkeypatch.setattr(oci.auth.signers, FACTORIES["resource_principal"], refuse)
    with pytest.raises(LLMError, match=r"^No resource_principal credentials were issued \(ValueError\)"):
        signer_for(Connection(extra={"auth_type": "resource_principal"}))


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ({"auth_type": "magic"}, "auth_type must be one of"),
        ({"fingerprint": "hunter2"}, "fingerprint is malformed"),
        ({"private_key_content": None}, "private_key_content or key_file is missing"),
        ({"private_key_content": "hunter2"}, "PEM"),
        ({"private_key_content": None, "key_file": "hunter2"}, "key_file cannot be read"),
        ({"fingerprint": ":".join(["00"] * 16)}, "401 NotAuthenticated"),
    ],
)
def test_a_bad_connection_is_explained_without_its_values(hook, extra, expected):
    works, message = hook(**extra).test_connection()
    assert not works
    assert expected in message
    assert "hunter2" not in message


def test_the_form_offers_every_way_and_airflow_masks_its_key():
    [declared] = get_provider_info()["connection-types"]
    fields = declared["conn-fields"]
    assert declared["connection-type"] == OCIDataScienceHook.conn_type
    assert tuple(fields["auth_type"]["schema"]["enum"]) == AUTH_TYPES
    masker = SecretsMasker()
    masker.sensitive_variables_fields = list(DEFAULT_SENSITIVE_FIELDS)
    shown = masker.redact(dict.fromkeys(fields, "some value"))
    assert [name for name, value in shown.items() if value == "***"] == ["private_key_content"]


def test_the_hook_reads_every_page_of_shapes_and_the_limits(service, hook):
    shapes = hook().list_shapes()
    assert [shape["name"] for shape in shapes] == service.shapes
    assert {"name": "VM.GPU.A10.1", "core_count": 15, "memory_gb": 240, "series": "NVIDIA_GPU"} in shapes
    assert hook().list_shapes(compute_target=True) == shapes
    assert (hook().remaining_limit("ds-gpu-a10-count"), hook().remaining_limit("no-such-limit")) == (3, None)


def test_the_hook_switches_and_deletes_a_deployment(service, hook):
    api, id_ = hook(), service.add_deployment()
    states = []
    for change in (api.deactivate_deployment, api.activate_deployment, api.delete_deployment):
        change({"id": id_})
        states.append(api.get_deployment(id_)["lifecycleState"])
    assert states == ["INACTIVE", "ACTIVE", "DELETED"]
    assert [each["id"] for each in api.list_deployments()] == [id_]
