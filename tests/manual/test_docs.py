"""The code in the manual runs, and its links lead somewhere.

Every block is executed. Tasks on Bedrock and OpenAI then run against stand-ins; for the other services their
arguments are checked. The README and the notebook are run whole here, the page on testing in tests/end_to_end,
the tutorial in test_tutorial.py and the recipes in test_recipes.py.
"""

import ast
import inspect
import json
import re
from pathlib import Path
from unittest import mock

import pytest
from airflow.sdk import DAG, task

import airflow_provider_llm as package
from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._airflow.runtime import describe
from airflow_provider_llm._backends import backends
from airflow_provider_llm._core.job.inputs import settings_of
from airflow_provider_llm.testing import BedrockStandIn, OpenAIStandIn
from tests.backends.prepared import prepared_file
from tests.core.sql.conftest import sqlite  # noqa: F401
from tests.harness import TaskInstance, Triage, run_task, tickets
from tests.manual.pages import ROOT, blocks, section

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_WHOLE = ("README.md", "testing.md", "recipes.md", "tutorial.md")
FOR_CONTRIBUTORS = ("architecture.md", "contributing.md", "performance.md")
LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA |= {"num_key_value_heads": 8, "vocab_size": 128256, "model_type": "llama", "tie_word_embeddings": False}


def execute_block(code):
    names = {name: getattr(package, name) for name in package.__all__}
    names |= {
        "task": task,
        "Triage": Triage,
        "evaluate": lambda *source, **named: inspect.signature(package.evaluate).bind(*source, **named),
        "LLMEndpointHook": mock.create_autospec(package.LLMEndpointHook),
    }
    with DAG("docs") as dag:
        exec(compile(code, "<docs>", "exec", dont_inherit=True), names)
    return dag, names


@pytest.mark.parametrize("page", [page for page in PAGES if page.name not in RUN_WHOLE], ids=lambda page: page.name)
def test_every_block_builds_tasks_with_valid_settings(page, tmp_path, monkeypatch):
    (tmp_path / "Llama-3.1-8B").mkdir()
    (tmp_path / "Llama-3.1-8B/config.json").write_text(json.dumps(LLAMA))
    monkeypatch.chdir(tmp_path)
    for code in blocks(page.read_text()):
        dag, names = execute_block(code)
        if memory := names.get("memory"):
            assert f"{memory.weight_bytes / 1e9:.1f} GB" in code
            assert f"{memory.kv_cache_bytes / 1e9:.1f} GB" in code
        for built in dag.tasks:
            if isinstance(built, package.LLMTableOperator) and not built.upstream_task_ids:
                settings = settings_of(describe(built))
                assert backends(AirflowAccess()).get(settings.target, settings.generation)
                assert describe(built).table.output_column


def test_the_readme_buys_each_answer_once_over_its_three_steps(tmp_path, monkeypatch, capsys, sqlite):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    rows = tickets(130)
    (tmp_path / "labelled.csv").write_text("text,label\n" + "".join(f"{row['text']},billing\n" for row in rows[:30]))
    with BedrockStandIn(lambda call: '{"category": "billing", "urgent": false}', bucket="lake") as bedrock:
        monkeypatch.setenv("AIRFLOW_CONN_AWS_DEFAULT", json.dumps(bedrock.connection))
        monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", json.dumps(sqlite.fields))
        values = ", ".join(str((row["id"], row["text"], "mon")) for row in rows)
        sqlite.run("CREATE TABLE tickets (id, text, updated_at)", f"INSERT INTO tickets VALUES {values}")
        dag, _ = execute_block("\n".join(blocks((ROOT / "README.md").read_text())))
        receipt = run_task(lambda: dag.tasks[0])
        assert (bedrock.bill.live, bedrock.bill.batch) == (30, 100)
        (budget,) = package.spend(work_dir="s3://aws_default@lake/_llm/")["budgets"]
    assert sqlite.run("SELECT answer__category, count(*) FROM triage GROUP BY 1") == [("billing", 130)]
    assert 0 < budget["spent_usd"] == pytest.approx(receipt["cost_usd"])
    assert "100.0%" in capsys.readouterr().out
    assert (receipt["counts"]["ok"], receipt["reused"]) == (130, 30)


@pytest.mark.parametrize(("number", "rows"), [(0, 100), (1, 2)])
def test_the_examples_for_migrating_run(number, rows, tmp_path, monkeypatch):
    with BedrockStandIn(bucket="lake") as bedrock, OpenAIStandIn() as openai:
        monkeypatch.setenv("AIRFLOW_CONN_AWS_DEFAULT", json.dumps(bedrock.connection))
        monkeypatch.setenv(
            "AIRFLOW_CONN_PYDANTICAI_DEFAULT", json.dumps(openai.connection | {"conn_type": "pydanticai"})
        )
        monkeypatch.setenv("AIRFLOW__LLM__WORK_DIR", str(tmp_path / "work"))
        bedrock.s3.upload_file(str(prepared_file(tmp_path)), "lake", "prepared/requests.jsonl")
        dag, _ = execute_block(blocks(section("docs/installation.md", "Moving from another provider"))[number])
        outputs = []
        for built in dag.topological_sort():
            if hasattr(built, "job"):
                built.job = outputs[0]
            outputs.append(run_task(lambda built=built: built, TaskInstance(built.task_id)))
    assert outputs[-1]["counts"]["ok"] == rows


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_have_a_header_and_even_rows(page):
    for table in re.findall(r"(?:^\|.*\n)+", page.read_text(), re.MULTILINE):
        assert re.match(r".*\n\|[-:|]+\n", table), table
        assert len({len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}) == 1, table


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()] == []


def test_users_need_a_dozen_words_of_ours():
    assert len(re.findall(r"^\| (?!Word)", section("docs/reference.md", "Glossary"), re.MULTILINE)) <= 12
    inner = r"\b(?:ledgers?|catalog|canary|doubtful|gates?|stages?|shards?|plans?|request(?:'s)? keys?)\b"
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
        assert page.name in FOR_CONTRIBUTORS or not re.findall(inner, prose, re.IGNORECASE), page.name


def test_the_changelog_opens_with_this_version():
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == package.__version__


def texts_in(file):
    """Its strings, with … for each value that an f-string fills in."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_every_message_under_troubleshooting_is_in_the_source():
    texts = "\n".join(text for file in Path(package.__file__).parent.rglob("*.py") for text in texts_in(file))
    quoted = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert quoted
    patterns = [".+".join(map(re.escape, message.strip("… ").split("…"))) for message in quoted]
    assert [pattern for pattern in patterns if not re.search(pattern, texts)] == []


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in package.__all__ if name not in reference] == []


@pytest.mark.parametrize(
    "name",
    [
        "run_table",
        "evaluate",
        *(name for name in package.__all__ if re.fullmatch("LLM.*(Operator|Sensor|Group)", name)),
    ],
)
def test_the_reference_names_every_argument(name):
    code = " ".join(re.findall(r"`([^`]+)`", (ROOT / "docs/reference.md").read_text()))
    value = getattr(package, name)
    arguments = inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters.keys()
    assert arguments - set(re.findall(r"\w+", code)) <= {"self", "kwargs"}


def test_the_reference_marks_the_templated_arguments():
    tables = (ROOT / "docs/reference.md").read_text().partition("\n### ")[0]
    assert set(re.findall(r"`(\w+)` †", tables)) == set(package.LLMTableOperator.template_fields)


def test_the_notebook_page_buys_each_answer_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with OpenAIStandIn(lambda call: '{"label": "billing"}') as openai:
        monkeypatch.setenv("OPENAI_BASE_URL", openai.connection["host"])
        monkeypatch.setenv("OPENAI_API_KEY", openai.connection["password"])
        monkeypatch.setenv("AIRFLOW_CONN_OPENAI_DEFAULT", json.dumps(openai.connection))
        _, names = execute_block("\n".join(blocks(section("docs/tutorial.md", "In a notebook"))))
        assert list(names["tickets"]["category"].dropna()) == ["billing"] * 3
        names["tickets"][["text"]].to_parquet("tickets.parquet")
        arguments = {"source": "tickets.parquet", "destination": "out/", "conn_id": "openai_default", **names["job"]}
        assert run_task(lambda: package.LLMTableOperator(task_id="t", **arguments))["reused"] == openai.bill.total == 3
