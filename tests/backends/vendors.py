"""Each vendor's stand-in, as a fixture."""

from contextlib import ExitStack

import pytest

from airflow_provider_llm import testing
from tests.contract.conftest import SERVICES, SmallJobs


@pytest.fixture
def vendor(tmp_path, monkeypatch):
    with ExitStack() as stack:
        yield lambda name: SmallJobs(stack.enter_context(getattr(testing, SERVICES[name])()), tmp_path, monkeypatch)
