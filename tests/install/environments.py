"""Fresh environments, and commands that run in them without sight of the checkout."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from tests.servers.support import require

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "airflow_provider_llm"
_SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = _SETTINGS["project"]["optional-dependencies"]
_NOT_INHERITED = ("PYTHON", "PYTEST", "UV_EXCLUDE_NEWER")


def declared(*extras):
    """What the package requires with these extras. An extra that names others has their requirements."""
    lines = [*_SETTINGS["project"]["dependencies"], *(line for extra in extras for line in EXTRAS[extra])]
    found = [Requirement(line) for line in lines]
    own = _SETTINGS["project"]["name"]
    named = {extra for each in found if each.name == own for extra in each.extras}.difference(extras)
    return declared(*extras, *named) if named else [each for each in found if each.name != own]


def run(*command, cwd, **variables):
    """Returns what the command printed."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    """It lies outside the checkout, so the project's `exclude-newer` hides no release from it."""

    def __init__(self, folder, *requirements):
        self._folder = folder
        self.python = folder / ".venv" / "bin" / "python"
        run(require("uv"), "venv", "--python", sys.executable, folder / ".venv", cwd=folder)
        self.install(*requirements)

    def install(self, *requirements):
        run(require("uv"), "pip", "install", "--python", self.python, *requirements, cwd=self._folder)

    def airflow_versions(self):
        code = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"
        return self.run(
            "python", "-c", code, "apache-airflow", "apache-airflow-core", "apache-airflow-task-sdk"
        ).split()

    def run(self, program, *arguments):
        home = str(self._folder / "airflow")
        return run(self._folder / ".venv" / "bin" / program, *arguments, cwd=self._folder, AIRFLOW_HOME=home)
