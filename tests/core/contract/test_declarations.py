import compileall
import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import airflow_provider_llm as package
from airflow_provider_llm._core.contract.declarations import Declared, declared

TASKS = [getattr(package, name) for name in package.__all__ if name.endswith(("Operator", "Sensor"))]


@pytest.mark.parametrize("kind", [kind for kind in TASKS if issubclass(kind, Declared)])
def test_every_annotated_attribute_is_found_with_its_sentence(kind):
    annotated = {name for base in kind.__mro__ if issubclass(base, Declared) for name in inspect.get_annotations(base)}
    assert declared(kind).keys() == annotated
    assert [name for name, argument in declared(kind).items() if not argument.meaning.endswith(".")] == []


@pytest.mark.slow
@pytest.mark.sweep
def test_an_install_with_only_compiled_files_has_its_arguments(tmp_path):
    copy = tmp_path / package.__name__
    shutil.copytree(Path(package.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    assert compileall.compile_dir(copy, legacy=True, quiet=1)
    for source in list(copy.rglob("*.py")):
        source.unlink()
    script = (
        "import airflow_provider_llm as package; from airflow_provider_llm import LLMTableOperator, run_table; "
        "print(package.__file__, run_table.__doc__, LLMTableOperator.template_fields)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert str(copy / "__init__.pyc") in done.stdout, done.stderr
    assert ":param max_tokens: The most tokens in one answer" in done.stdout
    assert str(package.LLMTableOperator.template_fields) in done.stdout
