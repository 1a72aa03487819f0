"""Waits for batch jobs."""

from __future__ import annotations

from typing import Any

from airflow.sdk import BaseSensorOperator

from airflow_provider_llm._airflow.arguments import DeclaredSensor, Deferrable, JobFollower, JudgesAnswers


class LLMBatchSensor(Deferrable, JudgesAnswers, JobFollower, DeclaredSensor, BaseSensorOperator, constructor=True):
    """Succeeds once every row of `job` has its outcome.

    For a create task's output it also sends the jobs that a quota held back, and the retry rounds.
    For the id of a job made elsewhere on `service` it only polls.
    """

    def poke(self, context: Any) -> bool:
        from airflow_provider_llm._airflow import separate_tasks

        return separate_tasks.check(self, context, self.timeout, self.poke_interval) is None

    def execute(self, context: Any) -> None:
        if self._options().deferrable:
            self.execute_complete(context, {"carried": None})
        else:
            super().execute(context)

    def execute_complete(self, context: Any, event: dict[str, Any]) -> None:
        from airflow_provider_llm._airflow import separate_tasks

        with self._failing_softly():
            trigger = separate_tasks.trigger_for(self, context, self.timeout, self.poke_interval, event["carried"])
        if trigger:
            self.defer(trigger=trigger, method_name="execute_complete")
