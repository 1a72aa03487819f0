"""Single batch jobs, for use inside any task."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseHook

from airflow_provider_llm._core.contract.arguments import JobArguments

if TYPE_CHECKING:
    from airflow_provider_llm._core.contract.backend import BatchBackend
    from airflow_provider_llm._core.contract.jobs import BatchStatus, Job
    from airflow_provider_llm._core.contract.results import Result


class LLMBatchHook(BaseHook):
    """One job at a time, with no ledger, splitting or reuse. Failures raise `LLMError`.

    `model` is `service:model`. To read, list or cancel jobs, the service alone is enough, as in `"bedrock:"`.

    :param model: The service and its model.
    :param conn_id: The Airflow connection to the service. Without one, credentials come from the environment.
    :param options: The service's own settings.
    """

    def __init__(
        self, model: str = "bedrock:", *, conn_id: str | None = None, options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.conn_id = conn_id
        self.options = options

    def create_job(
        self,
        prompts: Mapping[str, Any] | Sequence[Any] | None = None,
        *,
        input_file: str | os.PathLike[str] | None = None,
        system: str | None = None,
        output_type: Any = str,
        task: str = "chat",
        max_tokens: int | str = JobArguments.max_tokens,
        request_params: Mapping[str, Any] | None = None,
        name: str = "llm",
        idempotency_key: str | None = None,
    ) -> Job:
        """Create a job from prompts by id, a list of prompts, or a file in the service's own format.

        A list's ids are its positions, padded to 11 digits. Called again with the same `idempotency_key` and
        requests, it returns the first job and buys nothing.

        :param prompts: Texts, conversations or request bodies, as a dict by id or as a list.
        :param input_file: In place of prompts, a JSONL file of requests in the service's own format.
        :param system: The system text of every request.
        :param output_type: The type of an answer: str, or any other type that Pydantic can validate.
        :param task: What the model does, such as "chat" or "embedding".
        :param max_tokens: The most tokens in one answer, reasoning included.
        :param request_params: Other generation settings, such as temperature.
        :param name: The job's name at the service.
        :param idempotency_key: Any text that makes a repeated call find the first call's job.
        """
        from airflow_provider_llm._airflow.access import AirflowAccess
        from airflow_provider_llm._core.contract.errors import InputError
        from airflow_provider_llm._core.contract.output_types import labels_of
        from airflow_provider_llm._core.direct import single
        from airflow_provider_llm._core.parsing.types import answer_type_for
        from airflow_provider_llm._core.planning.prompts import text_with_labels

        if (prompts is None) == (input_file is None):
            raise InputError("Give either prompts or input_file.")
        backend = self._backend(
            task=task,
            max_tokens=max_tokens,
            request_params=request_params or {},
            output_schema=answer_type_for(output_type).schema,
            prepared=input_file is not None,
        )
        given = prompts if input_file is None else AirflowAccess(self.conn_id).location(input_file)
        assert given is not None
        system = text_with_labels(system, labels_of(output_type))
        return single.create(backend, given, system, name, idempotency_key)

    def get_job(self, job_id: str) -> Job:
        """The job as the service reports it now.

        :param job_id: The id, or on Bedrock the ARN, that the service gave the job.
        """
        from airflow_provider_llm._core.run.clock import patiently

        return patiently(self._backend().get)(job_id)

    def list_jobs(
        self,
        *,
        status: BatchStatus | str | None = None,
        name_contains: str | None = None,
        created_after: datetime | None = None,
        created_before: datetime | None = None,
        limit: int | None = None,
    ) -> Iterator[Job]:
        """Newest first. Pages are fetched as they are needed. A time with no zone is UTC.

        :param status: Only jobs with this status.
        :param name_contains: Only jobs whose name holds this text.
        :param created_after: Only jobs created since this time.
        :param created_before: Only jobs created until this time.
        :param limit: The most jobs to return.
        """
        from airflow_provider_llm._core.direct.single import matching_jobs

        return matching_jobs(self._backend(), status, name_contains, created_after, created_before, limit)

    def cancel_job(self, job_id: str) -> Job:
        """Ask the service to stop the job, unless it has ended, and return it as it then is.

        :param job_id: The job to stop.
        """
        from airflow_provider_llm._core.run.clock import patiently

        patiently(self._backend().cancel)(job_id)
        return self.get_job(job_id)

    def iter_results(self, job_id: str) -> Iterator[Result]:
        """Stream the results of a job that has ended, in the service's order.

        :param job_id: The job whose results are read.
        """
        from airflow_provider_llm._core.contract.errors import LLMError

        job = self.get_job(job_id)
        if not job.status.ended:
            raise LLMError(f"Job {job.id} is {job.status}, so it has no results yet.")
        return self._backend().results(job)

    def _backend(self, **generation: Any) -> BatchBackend:
        from airflow_provider_llm._airflow.access import AirflowAccess
        from airflow_provider_llm._backends import backends
        from airflow_provider_llm._core.contract.settings import Generation, Target, checked

        model = self.model if ":" in self.model else f"{self.model}:"
        target = Target.parse(model, self.conn_id, self.options)
        return backends(AirflowAccess(self.conn_id)).batch(target, checked(Generation, generation))
