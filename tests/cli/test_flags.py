import json
from datetime import timedelta
from typing import Literal

import pytest

from airflow_provider_llm._cli.main import main
from airflow_provider_llm._core.contract.arguments import CallArguments, EvaluationCallArguments
from airflow_provider_llm._core.contract.declarations import declared
from airflow_provider_llm._core.contract.evaluation import EvaluationJob
from airflow_provider_llm._core.contract.spec import TableSpec

# For each argument: a command line that gives it, and what the job then holds.
JOB = {
    "source": ([], "in.csv"),
    "prompt": (["--prompt", "{{ row.text }}"], "{{ row.text }}"),
    "system": (["--system", "Be brief."], "Be brief."),
    "output_type": (["--choices", "a, b"], Literal["a", "b"]),
    "model": (["--model", "local:tiny"], "tiny"),
    "conn_id": (["--conn-id", "mine"], "mine"),
    "options": (["--options", '{"a": 1}'], {"a": 1}),
    "task": (["--task", "embedding"], "embedding"),
    "max_tokens": (["--max-tokens", "7"], 7),
    "request_params": (["--request-params", '{"temperature": 0}'], {"temperature": 0}),
    "source_options": (["--source-options", '{"delimiter": ";"}'], {"delimiter": ";"}),
    "inputs": (["--inputs", '{"question": "q"}'], {"question": "q"}),
    "file_columns": (["--file-columns", "scan,photo"], ("scan", "photo")),
    "subject_column": (["--subject-column", "customer"], "customer"),
    "limit": (["--limit", "0"], 0),
    "incremental": (["--incremental", "at", "--destination", "sql://db/t", "--key", "id"], "at"),
    "output_column": (["--output-column", "topic"], "topic"),
    "work_dir": (["--work-dir", "work"], "work"),
    "mode": (["--mode", "live"], "live"),
    "max_failed_fraction": (["--max-failed-fraction", "0"], 0),
    "max_rounds": (["--max-rounds", "5"], 5),
    "max_active_jobs": (["--max-active-jobs", "2"], 2),
    "concurrency": (["--concurrency", "8"], 8),
    "requests_per_minute": (["--requests-per-minute", "0.5"], 0.5),
    "tokens_per_minute": (["--tokens-per-minute", "1e4"], 10_000),
    "deadline": (["--deadline", "3600"], timedelta(hours=1)),
    "poll_interval": (["--poll-interval", "1.5"], 1.5),
    "cancel_on_kill": (["--no-cancel-on-kill"], False),
    "reuse": (["--reuse", "False"], False),
    "reuse_scope": (["--reuse-scope", "team"], "team"),
    "reuse_for": (["--reuse-for", "60"], timedelta(minutes=1)),
    "retry_failed": (["--retry-failed"], True),
    "max_cost_usd": (["--max-cost-usd", "2.5"], 2.5),
    "budget": (["--budget", '{"name": "support", "usd": 5}'], {"name": "support", "usd": 5}),
    "batch_until": (["--batch-until", "7200"], timedelta(hours=2)),
    "fallback": (["--fallback", "local:large, local:huge"], ["large", "huge"]),
    "rows_per_request": (["--rows-per-request", "8"], 8),
    "group": (["--group", '{"by": "shop", "prompt": "Sum up"}'], {"by": ("shop",), "prompt": "Sum up"}),
    "max_requests": (["--max-requests", "9"], 9),
    "prices": (["--prices", '{"input": 1}'], {"input": 1}),
    "canary_rows": (["--canary-rows", "4"], 4),
    "min_agreement": (["--min-agreement", "0.9", "--choices", "a,b"], 0.9),
    "embedding_column": (["--embedding-column", "vector"], "vector"),
    "destination": (["--destination", "elsewhere"], "elsewhere"),
    "output_format": (["--output-format", "csv_exact"], "csv_exact"),
    "estimate_only": (["--estimate-only"], True),
}
EVALUATION = {
    "expected": (["--expected", '{"topic": "label"}'], {"topic": "label"}),
    "variants": (["--variants", json.dumps({"short": {"max_tokens": 5}})], {"short": 5}),
    "sample": (["--sample", "20"], 20),
    "seed": (["--seed", "3"], 3),
    "min_accuracy": (["--min-accuracy", "0.8", "--expected", "label"], 0.8),
}


class Described(Exception):
    """Stops a command once it has its checked job."""


def job_of(kind, command, flags, monkeypatch):
    build = kind.of

    def stop(*arguments):
        monkeypatch.undo()  # a fallback's entries are built in the same way
        raise Described(build(*arguments))

    monkeypatch.setattr(kind, "of", stop)
    with pytest.raises(Described) as stopped:
        main([command, "in.csv", "--destination", "out", *flags])
    return stopped.value.args[0]


def values_of(job):
    settings = job.settings
    parts = dict(settings.target) | dict(settings.generation) | dict(settings.policy) | dict(job.table)
    return vars(job) | parts | {"fallback": [step.settings.target.model for step in job.fallback]}


def plain(value):
    return value.model_dump(exclude_defaults=True) if hasattr(value, "model_dump") else value


@pytest.mark.parametrize("name", declared(CallArguments))
def test_each_argument_of_run_has_a_flag_that_reaches_the_job(name, monkeypatch):
    flags, expected = JOB[name]
    assert expected != declared(CallArguments)[name].default
    assert plain(values_of(job_of(TableSpec, "run", flags, monkeypatch))[name]) == expected


@pytest.mark.parametrize(
    "name", sorted(declared(EvaluationCallArguments).keys() - {"group", "incremental", "output_column"})
)
def test_each_argument_of_evaluate_has_a_flag_that_reaches_the_job(name, monkeypatch):
    flags, expected = (JOB | EVALUATION)[name]
    job = job_of(EvaluationJob, "evaluate", flags, monkeypatch)
    variants = {name: variant.settings.generation.max_tokens for name, variant in job.variants.items()}
    assert plain((values_of(job.shared) | dict(job.options) | {"variants": variants})[name]) == expected


def test_an_evaluation_is_given_the_output_column_that_it_does_not_write(monkeypatch):
    def stop(owner, arguments):
        raise Described(arguments["output_column"])

    monkeypatch.setattr(EvaluationJob, "of", stop)
    with pytest.raises(Described, match="topic"):
        main(["evaluate", "in.csv", "--output-column", "topic"])


def test_an_incremental_evaluation_is_refused(capsys):
    assert main(["evaluate", "in.csv", "--incremental"]) == 2
    assert "cannot be incremental" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [([], "cancel_on_kill", True), ([], "poll_interval", 10), (["--inputs", "text"], "inputs", "text")],
)
def test_defaults_and_other_spellings(flags, name, expected, monkeypatch):
    assert values_of(job_of(TableSpec, "run", flags, monkeypatch))[name] == expected


def test_a_run_with_neither_prompt_nor_inputs_is_refused(tmp_path, capsys):
    (tmp_path / "in.csv").write_text("id,text\n1,a\n")
    places = ["--destination", str(tmp_path / "out"), "--work-dir", str(tmp_path / "work")]
    assert main(["run", str(tmp_path / "in.csv"), *places]) == 2
    assert "prompt" in capsys.readouterr().err
