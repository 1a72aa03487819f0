import inspect

import pytest

import airflow_provider_llm as package
from airflow_provider_llm._core.contract.declarations import Declared, declared

TASKS = [getattr(package, name) for name in package.__all__ if name.endswith(("Operator", "Sensor"))]


@pytest.mark.parametrize("kind", [kind for kind in TASKS if issubclass(kind, Declared)])
def test_every_annotated_attribute_is_found_with_its_sentence(kind):
    annotated = {name for base in kind.__mro__ if issubclass(base, Declared) for name in inspect.get_annotations(base)}
    assert declared(kind).keys() == annotated
    assert [name for name, argument in declared(kind).items() if not argument.meaning.endswith(".")] == []
