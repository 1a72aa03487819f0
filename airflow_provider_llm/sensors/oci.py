"""Waits for a deployment on OCI Data Science."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow.providers.common.compat.sdk import AirflowFailException, AirflowSensorTimeout, AirflowSkipException, conf
from airflow.sdk import BaseSensorOperator, PokeReturnValue

from airflow_provider_llm._airflow.literals import is_literal, refusing
from airflow_provider_llm.hooks.oci import OCIDataScienceHook


class OCIDeploymentSensor(BaseSensorOperator):
    """Succeeds once a deployment is in `target_state`.

    Fails at once, with the work request's errors, if it can no longer get there.

    :param deployment: A deployment's OCID, or the output of `OCIModelDeployOperator`.
    :param target_state: "ACTIVE", "INACTIVE" or "DELETED".
    :param conn_id: An `oci_data_science` connection.
    :param deferrable: Whether to wait in the triggerer, which frees the worker.
    """

    template_fields: Sequence[str] = ("deployment", "target_state", "conn_id")

    def __init__(
        self,
        *,
        deployment: Any,
        target_state: str = "ACTIVE",
        conn_id: str = OCIDataScienceHook.default_conn_name,
        deferrable: bool = conf.getboolean("operators", "default_deferrable", fallback=False),
        **kwargs: Any,
    ) -> None:
        from airflow_provider_llm._oci.ids import deployment_id
        from airflow_provider_llm._oci.lifecycle import checked_state

        super().__init__(**kwargs)
        self.deployment = deployment
        self.target_state = target_state
        self.conn_id = conn_id
        self.deferrable = deferrable
        with refusing(self.task_id):
            if is_literal(target_state):
                checked_state(target_state)
            if is_literal(deployment):
                deployment_id(deployment)

    def poke(self, context: Any) -> PokeReturnValue:
        from airflow_provider_llm._airflow import oci

        found = oci.poke(self.conn_id, self.timeout, context, self.deployment, self.target_state)
        return PokeReturnValue(found is not None, found)

    def execute(self, context: Any) -> Any:
        return self.execute_complete(context, None) if self.deferrable else super().execute(context)

    def execute_complete(self, context: Any, event: dict[str, Any] | None) -> dict[str, Any]:
        from airflow_provider_llm._airflow import oci

        waiting = oci.Waiting(self.conn_id, self.timeout, self.poke_interval, self.defer if self.deferrable else None)
        try:
            return oci.sense(waiting, context, event, self.deployment, self.target_state)
        except (AirflowSensorTimeout, AirflowFailException) as error:
            if self.soft_fail or self.never_fail:
                raise AirflowSkipException(str(error)) from None
            raise
