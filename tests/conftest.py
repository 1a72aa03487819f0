import functools
import gc
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# A new environment holds no bytecode. Unless it is kept, each process that a test starts compiles Airflow again.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# The SDKs define millions of objects, which the collector would otherwise walk again and again.
gc.set_threshold(50_000, 20, 20)
# A shell starts background jobs with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Set before anything imports Airflow or an SDK, so that no test can reach a real account.
_AIRFLOW_HOME = tempfile.mkdtemp(prefix="llm-tests-")
for _name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
    os.environ.pop(_name, None)
os.environ.update(
    AIRFLOW_HOME=_AIRFLOW_HOME,
    AIRFLOW_LLM_HOME=os.path.join(_AIRFLOW_HOME, "calls"),
    AIRFLOW__CORE__LOAD_EXAMPLES="false",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    # The local model's threads fight with the other test worker for the cores.
    CANDLE_NUM_THREADS="1",
    RAYON_NUM_THREADS="1",
    OMP_NUM_THREADS="1",
)
# A client that loses its connection falls back on these, so they lead to a port of ours that takes no calls.
_DEAD_END = socket.socket()
_DEAD_END.bind(("127.0.0.1", 0))
if "LLM_LIVE_TESTS" not in os.environ:
    for _name in ("AWS_ENDPOINT_URL", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"):
        os.environ[_name] = f"http://127.0.0.1:{_DEAD_END.getsockname()[1]}"
    for _name in ("GOOGLE_VERTEX_BASE_URL", "STORAGE_EMULATOR_HOST"):
        os.environ[_name] = f"http://127.0.0.1:{_DEAD_END.getsockname()[1]}"
    # Google's libraries look for default credentials in gcloud's folder, and then ask the metadata server.
    for _name in ("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"):
        os.environ[_name] = f"127.0.0.1:{_DEAD_END.getsockname()[1]}"
    os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
    os.environ.update(NO_GCE_CHECK="true", CLOUDSDK_CONFIG=_AIRFLOW_HOME)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_unconfigure():
    shutil.rmtree(_AIRFLOW_HOME, ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def _parse_aws_models_once():
    """Each new botocore session would parse its service models again, which is most of a small test's time."""
    import botocore.session

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(botocore.session, "create_loader", functools.cache(botocore.session.create_loader))
        yield


@pytest.fixture(scope="session", autouse=True)
def _never_wait_for_the_disk():
    """A run makes dozens of fsyncs, which only a power cut could tell from none."""
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session")
def reference():
    """The folder of public sample files."""
    folder = os.environ.get("LLM_REFERENCE_DATA")
    if not folder:
        pytest.skip("LLM_REFERENCE_DATA is not set")
    return Path(folder)


@pytest.fixture
def bedrock(tmp_path, monkeypatch):
    from airflow_provider_llm.testing import BedrockStandIn
    from tests.harness import Bench

    with BedrockStandIn() as service:
        yield Bench(service, tmp_path, monkeypatch)


@pytest.fixture
def memory(tmp_path, monkeypatch):
    """For a test that needs no vendor's dialect."""
    from tests.harness import Bench
    from tests.memory_service import MemoryService

    return Bench(MemoryService(time.time).install(monkeypatch), tmp_path, monkeypatch)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The end-to-end tests share one Airflow, so they stay on one worker. As the largest group, they start first.
    for item in items:
        if "end_to_end" in item.path.parts:
            item.add_marker(pytest.mark.xdist_group("airflow"))
