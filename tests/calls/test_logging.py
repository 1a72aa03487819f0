"""A script keeps its own logging setup, though importing Airflow replaces it."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import logging, sys, warnings
from airflow_provider_llm import forget, purge, spend

logging.basicConfig(filename="log", filemode="w", level=logging.WARNING, format="mine: %(message)s")
forget("anna", {0}), purge("1d", {0}), spend({0})
logging.info("too low"), logging.warning("kept"), warnings.warn("shown")
print("airflow" in sys.modules)
"""


@pytest.mark.parametrize(
    ("given", "needs_airflow"),
    [('work_dir="work"', False), pytest.param("", True, marks=[pytest.mark.slow, pytest.mark.sweep])],
)
def test_maintenance_leaves_a_scripts_logging_alone(tmp_path, given, needs_airflow):
    (tmp_path / "work").mkdir()
    homes = {"AIRFLOW_LLM_HOME": str(tmp_path), "AIRFLOW_HOME": str(tmp_path / "airflow")}
    command = [sys.executable, "-c", SCRIPT.format(given)]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | homes, capture_output=True, text=True, check=True)
    assert (done.stdout, (tmp_path / "log").read_text()) == (f"{needs_airflow}\n", "mine: kept\n")
    assert "UserWarning: shown" in done.stderr
