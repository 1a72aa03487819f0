"""One staged submission at a service."""

import time
from dataclasses import replace

from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._backends import open_backend
from airflow_provider_llm._core.contract.backend import Submission
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.settings import Generation, Target


class OneSubmission:
    def __init__(self, bench):
        self.service, _, model = bench.service.model.partition(":")
        options = bench.arguments(None)["options"]
        target = Target(service=self.service, model=model, conn_id=bench.conn_id, options=options)
        self.backend = open_backend(AirflowAccess(bench.conn_id), target, Generation())
        self.submission = Submission("abcdef123456", "test", 10, since=time.time())
        self.lines = bench.folder / "requests.jsonl"
        requests = [Request(f"abcdef{number:05}", None, "hello") for number in range(10)]
        self.lines.write_bytes(b"".join(self.backend.encode(request) + b"\n" for request in requests))
        self.staged = self.backend.stage(self.submission, self.lines)

    def create(self):
        job_id = self.backend.create(self.submission, self.staged, lambda: self.lines)
        while not self.backend.get(job_id).status.ended:
            time.sleep(0.01)
        return job_id

    def knowing(self, *jobs):
        return replace(self.submission, other_jobs=frozenset(jobs))
