"""Parts of the suite, run again on older Airflows and on the oldest libraries that we allow."""

import sys

import pytest

from tests.install.environments import EXTRAS, ROOT, Environment, declared, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

# What each needs with or without this package: 3.1 to defer a task, and 3.2 to serve its API.
AIRFLOWS = {"3.1.8": ["cryptography<51"], "3.2.2": ["fastapi<0.137"], "3.3.2": []}
END_TO_END = [
    "test_examples.py::test_the_table_example_defers_and_gives_each_row_its_own_answer",
    "test_examples.py::test_the_steps_example_writes_the_table_and_cancels_nothing",
    "test_tables.py::test_airflow_lists_the_provider",
    "test_tables.py::test_row_text_reaches_the_model_unchanged_and_is_not_shown",
    "test_tables.py::test_a_task_group_maps_over_parts_and_merges_also_when_all_is_reused",
]
# These start Airflow or a model, or need the development packages.
NOT_CORE = [
    *("end_to_end", "install", "cluster", "servers", "manual", "core/sql"),
    *("cli/test_demo.py", "cli/test_demo_ui.py", "backends/test_local_model.py"),
]
IMPORT_EVERY_NAME = """
from airflow_provider_llm import *
from airflow_provider_llm.gpu import *
import airflow_provider_llm._ui.app
import airflow
print(airflow.__version__)
"""


@pytest.mark.parametrize("version", AIRFLOWS)
def test_an_older_airflow_keeps_its_version_and_runs_the_examples(version, wheel, tmp_path):
    environment = Environment(tmp_path, f"apache-airflow=={version}", *AIRFLOWS[version])
    before, python = environment.airflow_versions(), environment.python
    environment.install(f"{wheel}[aws,openai]")
    assert environment.airflow_versions() == before
    assert environment.run("python", "-c", IMPORT_EVERY_NAME).split()[-1] == version

    tests = [f"tests/end_to_end/{test}" for test in END_TO_END]
    assert f"{len(tests)} passed" in run(sys.executable, "-m", "pytest", *tests, cwd=ROOT, LLM_AIRFLOW_PYTHON=python)


def test_the_core_tests_pass_with_every_requirement_at_its_floor(tmp_path):
    floors = [
        f"{requirement.name}[{','.join(requirement.extras)}]=={bound.version}"
        for requirement in declared(*EXTRAS)
        for bound in requirement.specifier
        if bound.operator == ">="
    ]
    tools = ["hypothesis", "pytest-timeout", "pytest-xdist", "trustme", "pandas", "polars", "ipykernel", "playwright"]
    tools += ["gcp-storage-emulator", "apache-airflow-providers-sqlite"]
    python = Environment(tmp_path, "--editable", str(ROOT), *floors, *tools).python
    assert all((ROOT / "tests" / name).exists() for name in NOT_CORE)
    ignored = [f"--ignore=tests/{name}" for name in NOT_CORE]
    assert " passed" in run(python, "-m", "pytest", "-n", "2", *ignored, cwd=ROOT)
