"""Single on-demand calls, for use inside any task."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseHook

from airflow_provider_llm._core.contract.arguments import JobArguments

if TYPE_CHECKING:
    from airflow_provider_llm._core.direct.single import Response


class LLMEndpointHook(BaseHook):
    """Sends one input to any service, with a table's checks but with nothing stored or reused.

    :param model: The service and its model, as "service:model".
    :param conn_id: The Airflow connection to the service. Without one, credentials come from the environment.
    :param options: The service's own settings.
    """

    def __init__(self, model: str, *, conn_id: str | None = None, options: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.model = model
        self.conn_id = conn_id
        self.options = options

    def invoke(
        self,
        inputs: Any,
        *,
        task: str = "chat",
        system: str | None = None,
        output_type: Any = str,
        row: Mapping[str, Any] | None = None,
        max_tokens: int | str = JobArguments.max_tokens,
        request_params: Mapping[str, Any] | None = None,
    ) -> Response:
        """Send one input, waiting through throttling and a cold start.

        Raises `LLMError` for bad input or an error from the service.

        :param inputs: Text, messages, the bytes of a file, or a dict of the task's inputs.
        :param task: What the model does, such as "chat" or "embedding".
        :param system: The system text.
        :param output_type: The type of the answer: str, or any other type that Pydantic can validate.
        :param row: What the validators of output_type find in ``info.context["row"]``. It is not sent.
        :param max_tokens: The most tokens in the answer, reasoning included.
        :param request_params: Other generation settings, such as temperature.
        """
        from airflow_provider_llm._airflow.access import AirflowAccess
        from airflow_provider_llm._backends import backends
        from airflow_provider_llm._core.contract.output_types import labels_of
        from airflow_provider_llm._core.contract.settings import Generation, Target, checked
        from airflow_provider_llm._core.direct import single
        from airflow_provider_llm._core.parsing.types import answer_type_for
        from airflow_provider_llm._core.planning.prompts import text_with_labels

        answer_type = answer_type_for(output_type)
        asked = {"task": task, "max_tokens": max_tokens, "request_params": request_params or {}}
        generation = checked(Generation, asked | {"output_schema": answer_type.schema})
        target = Target.parse(self.model, self.conn_id, self.options)
        backend = backends(AirflowAccess(self.conn_id)).get(target, generation)
        return single.call(backend, text_with_labels(system, labels_of(output_type)), inputs, answer_type, row)
