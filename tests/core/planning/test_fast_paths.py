"""Each shortcut gives exactly what the general path gives."""

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_llm._backends import backends
from airflow_provider_llm._backends.environment import EnvironmentAccess
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.settings import Generation, Target
from airflow_provider_llm._core.planning.plan import PlanFiles, chunk_name
from airflow_provider_llm._core.planning.prompts import Prompter
from airflow_provider_llm._core.planning.requests import _RequestBuilder, make_plan
from airflow_provider_llm._core.sources import Batch, SourceOptions, open_source
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.tables import write_table
from tests.harness import Triage

TEXTS = st.text(max_size=6) | st.sampled_from(["", " ", "\x1c", "\u2003", "\0", '"\\', "{{ ds }}", "x" * 3_000])
PIECES = ["a", " ", "\n", "\r\n", "é", "{# c #}", "{{ row.text }}", "{{- row['Note'] -}}", "{{ row.n }}", "{{ ds }}"]
PIECES += ["{{ params.k }}", "{{ 1 }}", "{{ params.none }}", "{{ row.text | upper }}", "{{ row.score }}"]
TEMPLATES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join).filter(str.strip)
ROWS = st.fixed_dictionaries(
    {"text": st.none() | TEXTS, "note ": TEXTS, "n": st.none() | st.integers(-9, 9), "score": st.floats()}
)
SCHEMA = pa.schema([("text", pa.string()), ("note ", pa.large_string()), ("n", pa.int8()), ("score", pa.float64())])
CONTEXT = {"ds": "2026-01-01", "params": {"k": [1], "none": None}}


def backend_for(model, options=None, **generation):
    return backends(EnvironmentAccess()).get(Target.parse(model, None, options), Generation(**generation))


@settings(max_examples=400)
@given(prompt=TEMPLATES, system=st.none() | TEMPLATES, rows=st.lists(ROWS, min_size=1, max_size=5))
def test_rendering_by_column_plans_the_same_requests(tmp_path_factory, prompt, system, rows):
    def planned(in_bulk):
        prompter = Prompter(prompt, system, CONTEXT)
        if not in_bulk:
            prompter.in_bulk = lambda table: None
        backend = backend_for("bedrock:m", {"limits": {"max_bytes": 2_000}})
        builder = _RequestBuilder(0, prompter, backend, tmp_path_factory.mktemp("scratch") / "plan")
        table = pa.Table.from_pylist(rows, SCHEMA)
        requests = pa.concat_tables(builder.blocks(Batch(table, {})))
        for kind, stored in {"rows": table, "requests": requests}.items():
            write_table(builder.folder / chunk_name(kind, 0), stored)
        texts = PlanFiles(None, Location.local(builder.folder)).texts(0)
        return requests.drop_columns(["content", "pieces"]).to_pylist(), texts, builder.skipped, builder.errors

    assert planned(in_bulk=True) == planned(in_bulk=False)


@pytest.mark.parametrize("name", ["text", "a.b", "a", "Ü b", "list.element"])
def test_a_plan_holds_a_rows_text_once(tmp_path, name):
    others = {"a": [{"b": 1}] * 3, "a.b": [1, 2, 3], "list": [["x"]] * 3}
    source = open_source(
        pa.table(others | {name: ["x", " ", "z"]}), needed=(), scratch=tmp_path, options=SourceOptions()
    )
    files = make_plan(source, [(Prompter(f"Say {{{{ row['{name}'] }}}}."), backend_for("bedrock:m"))], tmp_path, 10)
    assert files.read("requests", 0)["content"].null_count == 3
    assert [request.content for request in files.select(pa.chunked_array([[0, 2]]))] == ["Say x.", "Say z."]


def test_a_plain_template_takes_the_shortcut():
    table = pa.table({"text": ["a", None], "n": [1, 2]})
    prompter = Prompter("{{ ds }}: {{ row.text }}{{ row.n }}", "Be {{ params.k }}.", CONTEXT)
    assert prompter.in_bulk(table)[:2] == ("Be [1].", ["2026-01-01: a1", None])


@pytest.mark.parametrize("model", ["bedrock:m", "openai:m", "azure:m", "anthropic:m", "gemini:m"])
@given(system=st.none() | TEXTS.filter(bool), text=TEXTS)
def test_a_splice_encodes_the_same_bytes(model, system, text):
    backend = backend_for(model, output_schema=Triage.model_json_schema(), request_params={"temperature": 0})
    splice, expected = backend.splice(system), backend.encode(Request("abcdef00001", system, text))
    assert splice.fill("abcdef00001", text) == expected


def test_a_format_that_checks_the_text_has_no_splice():
    assert backend_for("bedrock:meta.llama3-8b-instruct-v1:0", {"invocation_type": "InvokeModel"}).splice(None) is None
