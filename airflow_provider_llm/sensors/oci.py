"""Waits for a deployment on OCI Data Science."""

from __future__ import annotations

from typing import Annotated, Any

from airflow.sdk import BaseSensorOperator, PokeReturnValue

from airflow_provider_llm._airflow.arguments import DEFAULT_DEFERRABLE, DeclaredSensor
from airflow_provider_llm._airflow.literals import is_literal
from airflow_provider_llm._core.contract.declarations import Templated
from airflow_provider_llm.hooks.oci import OCIDataScienceHook


class OCIDeploymentSensor(DeclaredSensor, BaseSensorOperator, constructor=True):
    """Succeeds once a deployment is in `target_state`.

    Fails at once, with the work request's errors, if it can no longer get there.
    """

    deployment: Annotated[Templated[Any], "A deployment's OCID, or the output of `OCIModelDeployOperator`."]
    target_state: Annotated[Templated[str], '"ACTIVE", "INACTIVE" or "DELETED".'] = "ACTIVE"
    conn_id: Annotated[Templated[str], "An `oci_data_science` connection."] = OCIDataScienceHook.default_conn_name
    deferrable: Annotated[bool, "Whether to wait in the triggerer, which frees the worker."] = DEFAULT_DEFERRABLE

    def _check_literals(self) -> None:
        from airflow_provider_llm._oci.ids import deployment_id
        from airflow_provider_llm._oci.lifecycle import checked_state

        if is_literal(self.target_state):
            checked_state(self.target_state)
        if is_literal(self.deployment):
            deployment_id(self.deployment)

    def poke(self, context: Any) -> PokeReturnValue:
        from airflow_provider_llm._airflow import oci

        found = oci.poke(self.conn_id, self.timeout, context, self.deployment, self.target_state)
        return PokeReturnValue(found is not None, found)

    def execute(self, context: Any) -> Any:
        return self.execute_complete(context, None) if self.deferrable else super().execute(context)

    def execute_complete(self, context: Any, event: dict[str, Any] | None) -> dict[str, Any]:
        from airflow_provider_llm._airflow import oci

        waiting = oci.Waiting(self.conn_id, self.timeout, self.poke_interval, self.defer if self.deferrable else None)
        with self._failing_softly():
            return oci.sense(waiting, context, event, self.deployment, self.target_state)
