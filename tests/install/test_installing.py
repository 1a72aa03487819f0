"""What a user gets from an installer, outside the checkout."""

import json
import os
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from airflow_provider_llm._backends import SERVICES
from airflow_provider_llm.testing import OCIStandIn
from tests.install.environments import EXTRAS, ROOT, Environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

EXTRA_OF = {name: service.extra for name, service in SERVICES.items()} | {"bentoml": "bentoml"}  # for gRPC
MODELS = {"bedrock": "amazon.nova-lite-v1:0", "huggingface": "some/model", "oci": ""}
OPTIONS = {
    "bedrock": {"role_arn": "arn:aws:iam::111122223333:role/batch", "staging_uri": "s3://lake/staging/"},
    "bentoml": {"protocol": "grpc"},
}


def open_service(environment, service):
    options = OPTIONS.get(service, {})
    connection = {"host": os.environ["OPENAI_BASE_URL"], "password": "a key"}  # a port that takes no calls
    with ExitStack() as stack:
        if service == "oci":  # which looks its deployment up as it opens
            oci = stack.enter_context(OCIStandIn())
            options, connection = {"deployment": oci.add_deployment()}, oci.connection
        case = [f"{service}:{MODELS.get(service, 'ask')}", options, connection]
        return environment.run("python", Path(__file__).with_name("open_service.py"), json.dumps(case))


@pytest.fixture(scope="module")
def bare(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("bare"), wheel)


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_the_newest_airflow_keeps_its_version_and_runs_the_demo(installer, wheel, bare, tmp_path):
    environment = Environment(tmp_path, "apache-airflow", "pip")
    newest = environment.airflow_versions()
    assert Version(newest[0]) >= Version(version("apache-airflow"))
    assert bare.airflow_versions() == newest  # so an install that names no Airflow gets it too
    if installer == "uv":
        environment.install(f"{wheel}[{','.join(EXTRAS)}]")
    else:
        environment.run("pip", "install", "--no-compile", f"{wheel}[aws,local]")
    assert environment.airflow_versions() == newest
    environment.run("pip", "check")
    assert "24 sent, 0 reused" in environment.run("airflow-llm", "demo", "--home", tmp_path / "demo")


def test_the_demo_runs_from_a_git_url(tmp_path):
    environment = Environment(tmp_path, f"airflow-provider-llm[local] @ git+{ROOT.as_uri()}")
    assert "24 sent, 0 reused" in environment.run("airflow-llm", "demo", "--home", tmp_path / "demo")


@pytest.mark.parametrize("service", SERVICES)
def test_with_no_extra_a_service_works_or_names_its_extra(bare, service):
    extra = SERVICES[service].extra  # none for BentoML, since Airflow itself brings gRPC
    expected = f'Install "airflow-provider-llm[{extra}]"' if extra else "Where is my parcel?"
    assert expected in open_service(bare, service)


@pytest.mark.parametrize("extra", [extra for extra in EXTRAS if extra in EXTRA_OF.values()])
def test_an_extra_works_alone(extra, wheel, tmp_path):
    services = [service for service in SERVICES if EXTRA_OF[service] == extra]
    assert services
    environment = Environment(tmp_path, f"{wheel}[{extra}]")
    for service in services:
        assert "Where is my parcel?" in open_service(environment, service)


# Each needs no service. It leaves a table in `source`, and may name more arguments.
USES = {
    "sql": """
os.environ["AIRFLOW_CONN_DB"] = '{"conn_type": "duckdb", "host": "rows.duckdb"}'
source = Query("SELECT 'a' AS text", conn_id="db")
""",
    "delta": """
import deltalake, pyarrow
deltalake.write_deltalake(source := "rows", pyarrow.table({"text": ["a"]}))
""",
    "excel": """
import xlsxwriter
with xlsxwriter.Workbook(source := "rows.xlsx") as book:
    book.add_worksheet().write_column(0, 0, ["text", "a"])
""",
    "documents": """
with open(source := "a.html", "w") as page:
    page.write("<p>a</p>")
more = {"source_options": {"format": "documents", "split": {"max_chars": 100}}}
""",
    "predict": 'source, more = ["a"], {"output_type": Literal["a", "b"], "min_agreement": 0.95}',
}


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - EXTRA_OF.values() - {"testing", "demo", "demo-ui"}))
def test_an_extra_for_tables_works_alone(extra, wheel, tmp_path):
    code = f"""
import os
from typing import Literal
from airflow_provider_llm import Query, run_table
more = {{}}
{USES[extra]}
options = {{"base_url": os.environ["OPENAI_BASE_URL"]}}
job = dict(prompt="{{{{ row.text }}}}", model="openai-compatible:m", options=options)
print(run_table(source, **job, **more, work_dir="work", estimate_only=True).receipt["estimate"]["to_send"])
"""
    assert Environment(tmp_path, f"{wheel}[{extra}]").run("python", "-c", code).split()[-1] == "1"


def test_the_testing_extra_works_alone(wheel, tmp_path):
    code = """
from airflow_provider_llm import testing
for name in ("Anthropic", "Azure", "Bedrock", "Gemini", "OpenAI"):
    with getattr(testing, f"{name}StandIn")() as service:
        print(service.model.partition(":")[0])
"""
    printed = Environment(tmp_path, f"{wheel}[testing]").run("python", "-c", code)
    assert printed.split() == ["anthropic", "azure", "bedrock", "gemini", "openai"]


def test_all_extras_install_together_beside_common_ai(wheel, tmp_path):
    code = """
from airflow.providers.amazon.aws.operators.bedrock import BedrockBatchInferenceOperator
from airflow.sdk import task
print(task.llm_batch.__module__, task.llm_table.__module__)
"""
    neighbours = ("apache-airflow-providers-common-ai", "apache-airflow-providers-amazon")
    environment = Environment(tmp_path, f"{wheel}[{','.join(EXTRAS)}]", *neighbours)
    theirs, ours = environment.run("python", "-c", code).split()[-2:]
    assert theirs.startswith("airflow.providers.common.ai.")
    assert ours.startswith("airflow_provider_llm.")
    for service in ("bedrock", "local"):
        assert "Where is my parcel?" in open_service(environment, service)
