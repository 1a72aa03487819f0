"""A dead process's temporary folders are removed, and a living one's never."""

import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import pytest

from airflow_provider_llm._core.storage.scratch import scratch_folder, sweep_scratch
from tests.harness import tickets

OWNER = """
import os, sys
from airflow_provider_llm import TableResult
from airflow_provider_llm._core.storage.scratch import scratch_folder
import pyarrow as pa
result = TableResult()
result._add(pa.table({"text": ["private"]}))
with scratch_folder() as scratch:
    (scratch / "rows").write_text("private")
    if "fork" in sys.argv:
        if not os.fork():
            sys.exit()  # leaves the block, and runs the finalizers
        os.wait()
    print("ready", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def temp(tmp_path, monkeypatch):
    (folder := tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@contextmanager
def owner(*arguments):
    command = [sys.executable, "-c", OWNER, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        yield process


def held(temp):
    return sorted(file.suffix or file.name for file in temp.glob("*/*"))


def test_a_run_removes_the_folders_of_a_killed_process_only(memory, temp):
    with owner() as process:
        memory.run(tickets(2))
        assert held(temp) == [".arrows", "rows"]
        process.send_signal(signal.SIGKILL)
        process.wait()
    assert held(temp) == [".arrows", "rows"]
    memory.run(tickets(2))
    assert not list(temp.iterdir())


def test_a_forked_child_that_ends_leaves_its_parents_folders(temp):
    with owner("fork"):
        sweep_scratch()
        assert held(temp) == [".arrows", "rows"]
    assert not list(temp.iterdir())


def test_a_sweep_between_creating_and_locking_does_no_harm(temp, monkeypatch):
    lock = fcntl.flock

    def sweep_first(*arguments):
        monkeypatch.setattr(fcntl, "flock", lock)
        sweep_scratch()
        lock(*arguments)

    monkeypatch.setattr(fcntl, "flock", sweep_first)
    with scratch_folder() as scratch:
        sweep_scratch()
        assert scratch.is_dir()
        assert scratch.with_suffix(".lock").exists()
    assert not list(temp.iterdir())


@pytest.mark.parametrize("name", ["airflow-llm-examples", "airflow-llm-work"])
def test_a_folder_that_a_person_named_like_ours_stays(temp, name):
    (folder := temp / name).mkdir(mode=0o700)
    os.utime(folder, (time.time() - 30 * 86_400,) * 2)
    sweep_scratch()
    assert folder.exists()
