"""The tutorial, followed as a reader would: its files are saved and its commands are run in one shell."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.sweep]

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()


def rows_sent(file):
    rows = list(csv.DictReader(file.read_text().splitlines()))
    assert [row["id"] for row in rows] == [str(number + 1) for number in range(len(rows))]
    assert {row["answer__category"] for row in rows} == {"billing", "technical", "delivery"}
    return [row["id"] for row in rows if row["answer_reused"] == "false"]


def test_the_tutorial_ends_in_a_dag_that_sends_only_new_tickets(tmp_path):
    pytest.importorskip("mistralrs")
    (tmp_path / "dags").mkdir()
    for name, code in re.findall(r"```python\n# (\S+\.py)\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).write_text(code)
    install, *steps, serve = re.findall(r"```bash\n(.*?)```", PAGE, re.DOTALL)
    assert "pip install" in install
    assert serve == "airflow standalone\n"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])

    done = subprocess.run(
        ["bash", "-ec", "".join(steps)], cwd=tmp_path, env=environment, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "3 sent, 0 reused" in done.stdout
    assert "examples (best)" in done.stdout
    assert (tmp_path / "report/report.html").exists()
    assert rows_sent(tmp_path / "triaged/2026-01-01.csv") == ["13", "14"]
    assert rows_sent(tmp_path / "triaged/2026-01-02.csv") == ["15"]
