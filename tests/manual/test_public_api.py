"""A program written against a release keeps working in every later one."""

import json
import subprocess
import sys

from tests.frozen.public_api import SNAPSHOT, public_api


def test_no_public_name_or_argument_has_gone_or_changed():
    now = public_api()
    for name, frozen in json.loads(SNAPSHOT.read_text()).items():
        assert name in now
        assert {key: now[name].get(key) for key in frozen} == frozen, name
        assert not [key for key in now[name].keys() - frozen.keys() if now[name][key].endswith("required")], name


def test_nothing_is_public_without_being_frozen():
    assert public_api() == json.loads(SNAPSHOT.read_text())


def test_building_tasks_loads_no_table_library_or_sdk():
    code = """
import sys, airflow.sdk
before = set(sys.modules)
import airflow_provider_llm as package
for name in package.__all__:
    if name.endswith(("Operator", "Sensor", "Hook", "TaskGroup")):
        getattr(package, name)
package.LLMTableOperator(task_id="t", source="a", prompt="b", destination="c")
heavy = {"pyarrow", "duckdb", "boto3", "openai", "anthropic", "oci", "genai_prices", "mistralrs"}
assert not heavy & (set(sys.modules) - before), heavy & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
