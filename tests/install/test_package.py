import ast
import sys
import zipfile
from importlib.metadata import packages_distributions

from packaging.utils import canonicalize_name

from tests.install.environments import EXTRAS, PACKAGE, ROOT, declared

# Namespaces that several distributions share.
SHARED = {
    "airflow.providers.amazon": "apache-airflow-providers-amazon",
    "airflow.providers.common.compat": "apache-airflow-providers-common-compat",
    "airflow.providers.common.sql": "apache-airflow-providers-common-sql",
    "airflow.providers": "an unknown provider",
    "airflow": "apache-airflow",
    "google.auth": "google-auth",
    "google.oauth2": "google-auth",
    "google.genai": "google-genai",
    "google.protobuf": "protobuf",
}
# Imported only for a caller that has them already: a provider of theirs, a notebook, a frame.
BROUGHT_BY_THE_CALLER = ("openlineage.", "airflow.providers.openlineage.", "snowflake.", "IPython.", "pandas", "polars")
BROUGHT_BY_THE_CALLER += ("airflow.providers.databricks.",)
# Imported for us: by moto's server, and by Airflow for the demo's warehouse.
IMPORTED_BY_OTHERS = {"flask", "flask-cors", "apache-airflow-providers-sqlite"}


def imported_names():
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_wheel_holds_the_licence_and_every_file_of_the_package(wheel):
    files = [file for file in PACKAGE.rglob("*") if file.is_file() and "__pycache__" not in file.parts]
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        (licence,) = (archive.read(name) for name in names if name.endswith(".dist-info/licenses/LICENSE"))
    assert licence == (ROOT / "LICENSE").read_bytes()
    assert "airflow_provider_llm/py.typed" in names
    examples = {f"airflow_provider_llm/_demo/examples/{file.name}" for file in ROOT.glob("dags_examples/*.py")}
    assert {str(file.relative_to(ROOT)) for file in files} | examples <= names
    assert [name for name in names if not name.startswith("airflow_provider_llm") or name.endswith(".pyc")] == []


def test_what_is_imported_is_what_is_declared():
    installed = packages_distributions()
    needed = set(IMPORTED_BY_OTHERS)
    for name in imported_names():
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names or top == PACKAGE.name or name.startswith(BROUGHT_BY_THE_CALLER):
            continue
        shared = next((owner for prefix, owner in SHARED.items() if f"{name}.".startswith(f"{prefix}.")), None)
        needed.add(shared or canonicalize_name(installed[top][0]))
    assert needed == {canonicalize_name(requirement.name) for requirement in declared(*EXTRAS)}


def test_no_requirement_is_capped():
    """A cap on anything that Airflow uses would make an installer replace a later Airflow."""
    assert [found.name for found in declared(*EXTRAS) if any(bound.operator != ">=" for bound in found.specifier)] == []


def test_every_requirement_has_a_floor():
    assert [found.name for found in declared(*EXTRAS) if ">=" not in str(found.specifier)] == []
