import json

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from airflow_provider_llm import GPUShapeSelectOperator
from airflow_provider_llm.gpu._selection import choose
from airflow_provider_llm.testing import OCIStandIn
from tests.gpu.models import DENSE, options


@pytest.fixture
def tenancy(monkeypatch):
    shapes = ["VM.Standard2.4", "VM.GPU3.1", "VM.GPU.A10.1", "VM.GPU.A10.2", "BM.GPU4.8", "BM.GPU.H100.8"]
    with OCIStandIn(shapes=shapes, limits={"ds-gpu-a10-count": 1, "ds-gpu4-count": 7}, page_size=2) as service:
        monkeypatch.setenv("AIRFLOW_CONN_TENANCY", json.dumps(service.connection))
        yield service


def select(**arguments):
    return GPUShapeSelectOperator(task_id="select", model=DENSE, **arguments)


def test_without_a_connection_the_whole_index_is_used():
    task, context = select(context_length="{{ params.tokens }}", concurrency=4), {"params": {"tokens": 32768}}
    task.render_template_fields(context)
    assert task.execute(context) == choose(DENSE, context_length=32768, concurrency=4)


def test_the_tenancys_pages_and_limits_decide(tenancy):
    assert list(options(select(conn_id="tenancy").execute({}))) == ["VM.GPU.A10.1", "BM.GPU.H100.8"]
    tenancy.limits.update({"ds-gpu-a10-count": 0, "ds-gpu4-count": 8})
    assert select(conn_id="tenancy", compartment_id=tenancy.compartment_id).execute({})["shape"] == "BM.GPU4.8"


def test_the_token_is_rendered_but_not_kept(monkeypatch):
    monkeypatch.setattr("airflow_provider_llm.gpu._selection.choose", lambda model, **arguments: arguments)
    task, context = select(token="{{ params.token }}"), {"params": {"token": "secret"}}
    task.render_template_fields(context)
    assert task.execute(context)["token"] == "secret"
    assert "secret" not in repr(vars(task))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight_bytes": 10**13}, "No shape fits"),
        ({"concurrency": "many"}, "concurrency"),
        ({"compartment_id": "ocid1.compartment.oc1..a"}, "needs a conn_id"),
    ],
)
def test_bad_input_is_not_retried(arguments, message):
    with pytest.raises(AirflowFailException, match=message):
        select(**arguments).execute({})
