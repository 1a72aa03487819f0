import csv
import os
import subprocess
import sys

import pytest

from airflow_provider_llm._cli.main import main
from airflow_provider_llm._demo import triage
from tests.harness import read_output

pytest.importorskip("mistralrs")


@pytest.mark.slow
@pytest.mark.sweep
def test_the_demo_answers_through_its_own_airflow_and_then_reuses(tmp_path):
    home, theirs = tmp_path / "demo home", tmp_path / "theirs"
    environment = os.environ | {
        "PATH": os.defpath,
        "AIRFLOW_HOME": str(theirs),
        "AIRFLOW_CONFIG": str(theirs / "airflow.cfg"),
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{theirs}/airflow.db",
    }

    def demo():
        command = [sys.executable, "-m", "airflow_provider_llm._cli", "demo", "--home", home]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    first = demo()
    rows = read_output(home / "output").to_pylist()
    lines = [" ".join(line.split()) for line in first.splitlines()]
    assert all(f"{row['text']} {row['answer']['category']} ok" in lines for row in rows)
    assert sum(row["answer"]["category"] == row["expected"] for row in rows) >= 16  # chance is 8
    assert "24 sent, 0 reused" in first
    assert str(home / "output") in first

    second = demo()
    assert "0 sent, 24 reused" in second
    assert "Every answer was reused" in second
    assert not theirs.exists()


def test_no_example_in_the_prompt_is_a_ticket():
    tickets = {row["text"] for row in csv.DictReader(triage.TICKETS.read_text().splitlines())}
    assert len(tickets) == 24
    assert tickets.isdisjoint(text for text, _ in triage.EXAMPLES)


def test_a_missing_extra_is_named_before_airflow_starts(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    assert main(["demo", "--home", str(tmp_path / "home")]) == 2
    assert "airflow-provider-llm[demo]" in capsys.readouterr().err
    assert not (tmp_path / "home").exists()


def test_the_home_of_another_airflow_is_left_alone(tmp_path, capsys):
    (tmp_path / "airflow.cfg").touch()
    assert main(["demo", "--home", str(tmp_path)]) == 2
    assert "another Airflow" in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["airflow.cfg"]
