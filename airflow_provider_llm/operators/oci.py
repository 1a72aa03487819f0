"""Deploys a model on OCI Data Science, and tears it down."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, Self

from airflow.sdk import BaseOperator, TriggerRule

from airflow_provider_llm import _oci_defaults
from airflow_provider_llm._airflow.arguments import DEFAULT_DEFERRABLE, DeclaredTask, arguments_of
from airflow_provider_llm._airflow.literals import check_literals, is_literal
from airflow_provider_llm._core.contract.declarations import Declared, Templated
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm.gpu._needs import DEFAULT_NEEDS
from airflow_provider_llm.hooks.oci import OCIDataScienceHook

if TYPE_CHECKING:
    from airflow_provider_llm._airflow.oci import DeploymentScope, Waiting


class _DeploymentTask(DeclaredTask):
    """What deploying and tearing down share: how they wait for OCI."""

    timeout: Annotated[
        timedelta | float, "How long each try may take, deferred time included, as a timedelta or in seconds."
    ] = timedelta(hours=2)
    poll_interval: Annotated[float, "The seconds between looks at the deployment."] = 30
    deferrable: Annotated[bool, "Whether to wait in the triggerer, which frees the worker."] = DEFAULT_DEFERRABLE

    ui_color = "#ffe2d9"


class _DeployArguments(Declared):
    model: Annotated[
        Templated[Any],
        "A catalogue model's OCID, a bucket folder (`oci://bucket@namespace/folder`), a dict with `source` and any "
        "of `path`, `name`, `task`, `gpu_count`, `flags`, `env` and `adapters`, or a list of such dicts.",
    ]
    container: Annotated[
        Templated[str | Mapping[str, Any]],
        "An image, or a dict with `image` and any of `kind`, `flags`, `env`, `port`, `health_port`, `health_path`, "
        "`predict_path`, `entrypoint`, `command` and `flags_in`.",
    ]
    shape: Annotated[
        Templated[Any],
        '"auto", a shape\'s name, a list of names to try in order, or the output of `GPUShapeSelectOperator`. A '
        "flexible CPU shape is a dict with `shape`, `ocpus` and `memory_gb`.",
    ] = "auto"
    sizing: Annotated[
        Templated[Mapping[str, Any] | None],
        'What "auto" chooses a shape for: `model` and any of `context_length`, `concurrency`, `optimize`, '
        "`weight_bytes`, `revision` and `shape_index`, as in `GPUShapeSelectOperator`.",
    ] = None
    conn_id: Annotated[Templated[str], "An `oci_data_science` connection."] = OCIDataScienceHook.default_conn_name
    compartment_id: Annotated[Templated[str | None], "The compartment to deploy in, if not the connection's."] = None
    project_id: Annotated[Templated[str | None], "The project to deploy in, if not the connection's."] = None
    instance_count: Annotated[Templated[int | str], "How many instances serve the model."] = (
        DEFAULT_NEEDS.instance_count
    )
    bandwidth_mbps: Annotated[Templated[int | str], "The load balancer's bandwidth, which is at least 10."] = (
        _oci_defaults.BANDWIDTH_MBPS
    )
    max_bandwidth_mbps: Annotated[
        Templated[int | str | None], "The bandwidth that it may grow to, which is at most twice `bandwidth_mbps`."
    ] = None
    subnet_id: Annotated[Templated[str | None], "The OCID of a subnet for the deployment's outgoing traffic."] = None
    private_endpoint_id: Annotated[
        Templated[str | None], "The OCID of a private endpoint through which the deployment is called."
    ] = None
    capacity_reservation_ids: Annotated[
        Templated[Sequence[str] | None], "The OCIDs of capacity reservations to take the instances from."
    ] = None
    compute_target: Annotated[
        Templated[Mapping[str, Any] | None],
        "A managed compute target to run on in place of a shape: a dict with `id`, `ocpus`, `memory_gb` and "
        "optionally `gpus`.",
    ] = None
    logs: Annotated[
        Templated[Mapping[str, str] | None],
        "Where OCI writes logs: a dict with `group_id`, and `access_id`, `predict_id` or both.",
    ] = None
    display_name: Annotated[Templated[str | None], "The deployment's name in OCI's console."] = None
    tags: Annotated[Templated[Mapping[str, str] | None], "Up to 4 free-form tags."] = None


class OCIModelDeployOperator(_DeploymentTask, _DeployArguments, BaseOperator, constructor=True):
    """Makes one deployment for this task and run, however often it is tried, and waits until it is active.

    Returns its `id`, `url`, `shape` and `hourly_usd`.
    """

    def _check_literals(self) -> None:
        from airflow_provider_llm._oci.settings import Spec

        check_literals(Spec, self._spec())
        _check_place_and_pace(self)

    def _spec(self) -> dict[str, Any]:
        from airflow_provider_llm._oci.settings import Spec

        # A shape of None is most likely an XCom that is missing, which must not pass for "auto".
        needed = ("model", "container", "shape")
        given = {name: getattr(self, name) for name in Spec.model_fields}
        return {name: value for name, value in given.items() if value is not None or name in needed}

    def execute(self, context: Any) -> dict[str, Any]:
        return self.execute_complete(context, None)

    def execute_complete(self, context: Any, event: dict[str, Any] | None) -> dict[str, Any]:
        from airflow_provider_llm._airflow import oci

        place = oci.DeploymentScope(self.compartment_id, self.project_id)
        return oci.deploy(_waiting(self), context, event, self._spec(), place, self._selector())

    def _selector(self) -> str | None:
        """The selector directly upstream, if there is just one and `shape` is a selector's output."""
        from airflow_provider_llm.operators.gpu import GPUShapeSelectOperator

        upstream = self.upstream_list if self.has_dag() and isinstance(self.shape, Mapping) else ()
        selectors = [each.task_id for each in upstream if _is_a(each, GPUShapeSelectOperator)]
        return selectors[0] if len(selectors) == 1 and "fallbacks" in self.shape else None


class OCIDeploymentDeleteOperator(_DeploymentTask, BaseOperator, constructor=True):
    """Deletes or deactivates what this run's deploy task made, found by its tags. It reads no XCom.

    Use it with `.as_teardown()`.
    """

    conn_id: Annotated[Templated[str], "An `oci_data_science` connection."] = OCIDataScienceHook.default_conn_name
    deploy_task_id: Annotated[
        str | None,
        "The task whose deployments are removed. Without it, the deploy tasks directly upstream, else any upstream, "
        "else all in the DAG.",
    ] = None
    compartment_id: Annotated[
        Templated[str | None], "The compartment to look in, if not the deploy task's or the connection's."
    ] = None
    project_id: Annotated[
        Templated[str | None], "The project to look in, if not the deploy task's or the connection's."
    ] = None
    deactivate: Annotated[Templated[bool | str], "Whether to stop the billing but keep the deployment and its URL."] = (
        _oci_defaults.DEACTIVATE
    )

    def _check_literals(self) -> None:
        from airflow_provider_llm._oci.settings import Removal

        check_literals(Removal, {"deactivate": self.deactivate})
        _check_place_and_pace(self)

    def as_teardown(self, **kwargs: Any) -> Self:
        super().as_teardown(**kwargs)
        # Airflow would skip a teardown whose setup failed, but a deploy that failed may have left GPUs running.
        self.trigger_rule = TriggerRule.ALL_DONE
        return self

    def execute(self, context: Any) -> dict[str, Any]:
        return self.execute_complete(context, None)

    def execute_complete(self, context: Any, event: dict[str, Any] | None) -> dict[str, Any]:
        from airflow_provider_llm._airflow import oci

        return oci.tear_down(_waiting(self), context, event, self._places(context), self.deactivate)

    def _places(self, context: Any) -> Iterator[DeploymentScope]:
        """Where each deploy task was told to deploy, so that the two tasks cannot disagree."""
        from airflow_provider_llm._airflow.oci import DeploymentScope

        for task_id, given in self._deploy_tasks().items():
            compartment_id = self.compartment_id or self.render_template(given.get("compartment_id"), context)
            project_id = self.project_id or self.render_template(given.get("project_id"), context)
            yield DeploymentScope(compartment_id, project_id, task_id)

    def _deploy_tasks(self) -> dict[str | None, Mapping[str, Any]]:
        """By id, the arguments of those whose deployments are removed."""
        found = {
            each.task_id: arguments_of(each)
            for each in (self.dag.tasks if self.has_dag() else ())
            if _is_a(each, OCIModelDeployOperator)
        }
        if not found:
            return {self.deploy_task_id or None: {}}
        if self.deploy_task_id:
            if self.deploy_task_id not in found:
                raise InputError(f"deploy_task_id must be one of: {', '.join(found)}.")
            return {self.deploy_task_id: found[self.deploy_task_id]}
        ids = found.keys()
        chosen = ids & self.upstream_task_ids or ids & self.get_flat_relative_ids(upstream=True) or ids
        return {task_id: found[task_id] for task_id in sorted(chosen)}


def _waiting(task: OCIModelDeployOperator | OCIDeploymentDeleteOperator) -> Waiting:
    from airflow_provider_llm._airflow.oci import Waiting

    return Waiting(task.conn_id, task.timeout, task.poll_interval, task.defer if task.deferrable else None)


def _is_a(task: Any, kind: type) -> bool:
    return issubclass(type(task) if isinstance(task, BaseOperator) else task.operator_class, kind)


def _check_place_and_pace(task: OCIModelDeployOperator | OCIDeploymentDeleteOperator) -> None:
    from airflow_provider_llm._oci.ids import compartment_ocid, project_ocid
    from airflow_provider_llm._oci.settings import Pace

    if is_literal(task.compartment_id) and task.compartment_id:
        compartment_ocid(task.compartment_id)
    if is_literal(task.project_id) and task.project_id:
        project_ocid(task.project_id)
    Pace.of(task.timeout, task.poll_interval)
