"""Runs every stand-in that the example DAGs need: `python -m airflow_provider_llm._demo.services --help`."""

from __future__ import annotations

import argparse
import hashlib
import json
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, date, datetime, timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from werkzeug import Request, Response

from airflow_provider_llm import testing
from airflow_provider_llm._demo import data
from airflow_provider_llm._demo.answers import Reading, respond
from airflow_provider_llm._demo.sandbox import CONNECTIONS_FILE, OFFSETS, VARIABLES_FILE
from airflow_provider_llm.testing._server import Server, json_response

_JOB_SECONDS = 45.0
_LIVE_SECONDS = 0.2
_DAYS = range(-3, 2)  # around today: enough for a short backfill, and for any time zone

_BUCKET = "my-lake"  # the default of the OCI example's `lake`

_HUB_MODEL = "Qwen/Qwen2.5-7B-Instruct"  # the one that the OCI example finds a shape for
_HUB_CONFIG = json.dumps(
    {
        "model_type": "qwen2",
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "vocab_size": 152064,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "hidden_act": "silu",
    }
).encode()
_REVISION = hashlib.sha256(_HUB_CONFIG).hexdigest()[:40]
_HUB_FILE = {"rfilename": "config.json", "size": len(_HUB_CONFIG)}
_ARGUMENTS = {"properties": {"text": {"type": "string"}, "priority": {"type": "integer"}}, "required": ["text"]}
_TRIAGE_METHOD = {"x-bentoml-name": "triage", "requestBody": {"content": {"application/json": {"schema": _ARGUMENTS}}}}
_BENTOML_DOCUMENTS = {
    "/readyz": {},
    "/docs.json": {"paths": {"/triage": {"post": _TRIAGE_METHOD}}},
    "/schema.json": {"routes": [{"name": "triage"}]},
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m airflow_provider_llm._demo.services",
        description="Run stand-ins for the example DAGs until SIGTERM. They take any caller and keep nothing.",
        epilog="Ports, from the base port: " + ", ".join(f"{name} +{offset}" for name, offset in OFFSETS.items()),
    )
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--advertise", metavar="HOSTNAME", help="the name that Airflow reaches this machine by")
    parser.add_argument("--base-port", type=int, default=8790, metavar="PORT", help="default: 8790")
    parser.add_argument("--secrets-dir", type=Path, required=True, metavar="DIR", help="for LocalFilesystemBackend")
    parser.add_argument(
        "--warehouse", type=Path, metavar="FILE", help="a new SQLite file for the examples with a table"
    )
    arguments = parser.parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            _serve(arguments.host, arguments.advertise, arguments.base_port, arguments.secrets_dir, arguments.warehouse)
    except (OSError, OverflowError) as error:
        parser.exit(1, f"error: {error}\n")


def _serve(host: str, advertise: str | None, base_port: int, secrets_dir: Path, warehouse: Path | None) -> None:
    secrets_dir.mkdir(parents=True, exist_ok=True)
    (secrets_dir / VARIABLES_FILE).unlink(missing_ok=True)  # its presence says that everything is ready
    name = advertise or ("127.0.0.1" if host == "0.0.0.0" else host)
    urls = {service: f"http://{name}:{base_port + offset}" for service, offset in OFFSETS.items()}

    with ExitStack() as running:

        def start(service: str, kind: type, **settings: Any) -> Any:
            # Stand-ins put their `url` in connections and replies, where it must be the advertised one.
            advertised = type(kind.__name__, (kind,), {"url": urls[service]})
            settings |= {"host": host, "port": base_port + OFFSETS[service], "live_seconds": _LIVE_SECONDS}
            return running.enter_context(advertised(respond, keep_calls=False, **settings))

        bedrock = start("bedrock", testing.BedrockStandIn, job_seconds=_JOB_SECONDS, bucket=_BUCKET)
        openai = start("openai", testing.OpenAIStandIn, job_seconds=_JOB_SECONDS)
        for service, handle in (("huggingface", hugging_face), ("bentoml", bentoml)):
            running.callback(Server(host, base_port + OFFSETS[service], handle).stop)
        connections = {
            "aws_default": bedrock.connection,
            "openai_default": openai.connection,
            "llm_server": {"conn_type": "http", "host": urls["openai"], "password": "testing"},
            "huggingface_default": {"conn_type": "http", "host": urls["huggingface"], "password": "testing"},
            "bentoml_default": {"conn_type": "http", "host": urls["bentoml"]},
        }
        if find_spec("oci"):
            oci = start("oci", testing.OCIStandIn, provision_seconds=20, teardown_seconds=5)
            connections["oci_data_science_default"] = oci.connection
        if warehouse:
            data.create_warehouse(warehouse)
            connections["warehouse"] = {"conn_type": "sqlite", "host": str(warehouse.absolute())}
        variables = {
            "documents_uri": f"s3://aws_default@{_BUCKET}/contracts/",
            "lake_uri": f"s3://{_BUCKET}",
            "llm_lake": f"s3://aws_default@{_BUCKET}",
            "bedrock_role_arn": bedrock.options["role_arn"],
        }

        seeded: set[date] = set()
        _seed(bedrock, seeded)
        _publish(secrets_dir / CONNECTIONS_FILE, connections)
        _publish(secrets_dir / VARIABLES_FILE, variables)
        print(f"The stand-ins are ready, with Bedrock and S3 at {urls['bedrock']}", flush=True)
        while True:
            time.sleep(60)
            _seed(bedrock, seeded)  # a run after midnight reads a new day


def _seed(bedrock: Any, seeded: set[date]) -> None:
    today = datetime.now(UTC).date()
    files = {} if seeded else data.undated_files()
    for day in {today + timedelta(days=days) for days in _DAYS} - seeded:
        files |= data.tickets_of(day)
        seeded.add(day)
    for key, content in files.items():
        # Not through its S3 client: the advertised name may not resolve on this machine.
        bedrock._storage.write(f"s3://{_BUCKET}/{key}", content)


def _publish(file: Path, content: dict[str, Any]) -> None:
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps(content, indent=2))
    draft.replace(file)


def hugging_face(request: Request) -> Response:
    """A zero-shot classification endpoint, and a Hub that holds one model's config."""
    if request.method == "POST" and request.path == "/":
        body = request.get_json()
        best, labels = Reading(body["inputs"]).category, body["parameters"]["candidate_labels"]
        ranked = sorted(labels, key=lambda label: label != best)
        scores = [0.9, *(0.1 / (len(labels) - 1) for _ in labels[1:])]
        return json_response([{"label": label, "score": score} for label, score in zip(ranked, scores, strict=True)])
    if request.path.startswith(f"/{_HUB_MODEL}/resolve/") and request.path.endswith("/config.json"):
        return Response(_HUB_CONFIG, headers={"ETag": f'"{_REVISION}"', "X-Repo-Commit": _REVISION})
    if request.path.startswith(f"/api/models/{_HUB_MODEL}"):
        if "/tree/" in request.path:
            return json_response([{"type": "file", "path": "config.json", "size": len(_HUB_CONFIG), "oid": _REVISION}])
        return json_response({"id": _HUB_MODEL, "sha": _REVISION, "siblings": [_HUB_FILE]})
    return json_response({"error": "The demo has no such file."}, 404, {"X-Error-Code": "EntryNotFound"})


def bentoml(request: Request) -> Response:
    """A service with the method `triage(text, priority)`."""
    if request.method == "POST" and request.path == "/triage":
        reading = Reading(request.get_json()["text"])
        return json_response({"category": reading.category, "urgent": reading.urgent})
    if request.path in _BENTOML_DOCUMENTS:
        return json_response(_BENTOML_DOCUMENTS[request.path])
    return json_response({"error": "The demo has no such route."}, 404)


if __name__ == "__main__":
    main()
