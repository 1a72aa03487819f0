"""Deploys a model on OCI Data Science, and tears it down."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

from airflow.providers.common.compat.sdk import conf
from airflow.sdk import BaseOperator, TriggerRule

from airflow_provider_llm import _oci_defaults
from airflow_provider_llm._airflow.literals import check_literals, is_literal, refusing
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm.gpu._needs import DEFAULT_NEEDS
from airflow_provider_llm.hooks.oci import OCIDataScienceHook

if TYPE_CHECKING:
    from airflow_provider_llm._airflow.oci import Place, Waiting

_DEFERRABLE = conf.getboolean("operators", "default_deferrable", fallback=False)
_TIMEOUT = timedelta(hours=2)
_POLL_INTERVAL = 30


class OCIModelDeployOperator(BaseOperator):
    """Makes one deployment for this task and run, however often it is tried, and waits until it is active.

    Returns its `id`, `url`, `shape` and `hourly_usd`.

    :param model: A catalogue model's OCID, a bucket folder (`oci://bucket@namespace/folder`), a dict with `source`
        and any of `path`, `name`, `task`, `gpu_count`, `flags`, `env` and `adapters`, or a list of such dicts.
    :param container: An image, or a dict with `image` and any of `kind`, `flags`, `env`, `port`, `health_port`,
        `health_path`, `predict_path`, `entrypoint`, `command` and `flags_in`.
    :param shape: "auto", a shape's name, a list of names to try in order, or the output of
        `GPUShapeSelectOperator`. A flexible CPU shape is a dict with `shape`, `ocpus` and `memory_gb`.
    :param sizing: What "auto" chooses a shape for: `model` and any of `context_length`, `concurrency`, `optimize`,
        `weight_bytes`, `revision` and `shape_index`, as in `GPUShapeSelectOperator`.
    :param conn_id: An `oci_data_science` connection.
    :param compartment_id: The compartment to deploy in, if not the connection's.
    :param project_id: The project to deploy in, if not the connection's.
    :param instance_count: How many instances serve the model.
    :param bandwidth_mbps: The load balancer's bandwidth, which is at least 10.
    :param max_bandwidth_mbps: The bandwidth that it may grow to, which is at most twice `bandwidth_mbps`.
    :param subnet_id: The OCID of a subnet for the deployment's outgoing traffic.
    :param private_endpoint_id: The OCID of a private endpoint through which the deployment is called.
    :param capacity_reservation_ids: The OCIDs of capacity reservations to take the instances from.
    :param compute_target: A managed compute target to run on in place of a shape: a dict with `id`, `ocpus`,
        `memory_gb` and optionally `gpus`.
    :param logs: Where OCI writes logs: a dict with `group_id`, and `access_id`, `predict_id` or both.
    :param display_name: The deployment's name in OCI's console.
    :param tags: Up to 4 free-form tags.
    :param timeout: How long each try may take, deferred time included, as a timedelta or in seconds.
    :param poll_interval: The seconds between looks at the deployment.
    :param deferrable: Whether to wait in the triggerer, which frees the worker.
    """

    template_fields: Sequence[str] = (
        "model",
        "container",
        "shape",
        "sizing",
        "conn_id",
        "compartment_id",
        "project_id",
        "instance_count",
        "bandwidth_mbps",
        "max_bandwidth_mbps",
        "subnet_id",
        "private_endpoint_id",
        "capacity_reservation_ids",
        "compute_target",
        "logs",
        "display_name",
        "tags",
    )
    ui_color = "#ffe2d9"

    def __init__(
        self,
        *,
        model: Any,
        container: str | Mapping[str, Any],
        shape: Any = "auto",
        sizing: Mapping[str, Any] | None = None,
        conn_id: str = OCIDataScienceHook.default_conn_name,
        compartment_id: str | None = None,
        project_id: str | None = None,
        instance_count: int | str = DEFAULT_NEEDS.instance_count,
        bandwidth_mbps: int | str = _oci_defaults.BANDWIDTH_MBPS,
        max_bandwidth_mbps: int | str | None = None,
        subnet_id: str | None = None,
        private_endpoint_id: str | None = None,
        capacity_reservation_ids: Sequence[str] | None = None,
        compute_target: Mapping[str, Any] | None = None,
        logs: Mapping[str, str] | None = None,
        display_name: str | None = None,
        tags: Mapping[str, str] | None = None,
        timeout: timedelta | float = _TIMEOUT,
        poll_interval: float = _POLL_INTERVAL,
        deferrable: bool = _DEFERRABLE,
        **kwargs: Any,
    ) -> None:
        from airflow_provider_llm._oci.settings import Pace, Spec

        super().__init__(**kwargs)
        self.model = model
        self.container = container
        self.shape = shape
        self.sizing = sizing
        self.conn_id = conn_id
        self.compartment_id = compartment_id
        self.project_id = project_id
        self.instance_count = instance_count
        self.bandwidth_mbps = bandwidth_mbps
        self.max_bandwidth_mbps = max_bandwidth_mbps
        self.subnet_id = subnet_id
        self.private_endpoint_id = private_endpoint_id
        self.capacity_reservation_ids = capacity_reservation_ids
        self.compute_target = compute_target
        self.logs = logs
        self.display_name = display_name
        self.tags = tags
        self.timeout = timeout
        self.poll_interval = poll_interval
        self.deferrable = deferrable
        with refusing(self.task_id):
            check_literals(Spec, self._spec())
            _check_place(compartment_id, project_id)
            Pace.of(timeout, poll_interval)

    def _spec(self) -> dict[str, Any]:
        optional = {
            "sizing": self.sizing,
            "instance_count": self.instance_count,
            "bandwidth_mbps": self.bandwidth_mbps,
            "max_bandwidth_mbps": self.max_bandwidth_mbps,
            "subnet_id": self.subnet_id,
            "private_endpoint_id": self.private_endpoint_id,
            "capacity_reservation_ids": self.capacity_reservation_ids,
            "compute_target": self.compute_target,
            "logs": self.logs,
            "display_name": self.display_name,
            "tags": self.tags,
        }
        # A shape of None is most likely an XCom that is missing, which must not pass for "auto".
        needed = {"model": self.model, "container": self.container, "shape": self.shape}
        return needed | {name: value for name, value in optional.items() if value is not None}

    def execute(self, context: Any) -> dict[str, Any]:
        return self.execute_complete(context, None)

    def execute_complete(self, context: Any, event: dict[str, Any] | None) -> dict[str, Any]:
        from airflow_provider_llm._airflow import oci

        place = oci.Place(self.compartment_id, self.project_id)
        return oci.deploy(_waiting(self), context, event, self._spec(), place, self._selector())

    def _selector(self) -> str | None:
        """The selector directly upstream, if there is just one and `shape` is a selector's output."""
        from airflow_provider_llm.operators.gpu import GPUShapeSelectOperator

        upstream = self.upstream_list if self.has_dag() and isinstance(self.shape, Mapping) else ()
        selectors = [each.task_id for each in upstream if _is_a(each, GPUShapeSelectOperator)]
        return selectors[0] if len(selectors) == 1 and "fallbacks" in self.shape else None


class OCIDeploymentDeleteOperator(BaseOperator):
    """Deletes or deactivates what this run's deploy task made, found by its tags. It reads no XCom.

    Use it with `.as_teardown()`.

    :param conn_id: An `oci_data_science` connection.
    :param deploy_task_id: The task whose deployments are removed. Without it, the deploy tasks directly upstream,
        else any upstream, else all in the DAG.
    :param deactivate: Whether to stop the billing but keep the deployment and its URL.
    :param compartment_id: The compartment to look in, if not the deploy task's or the connection's.
    :param project_id: The project to look in, if not the deploy task's or the connection's.
    :param timeout: How long each try may take, deferred time included, as a timedelta or in seconds.
    :param poll_interval: The seconds between looks at the deployment.
    :param deferrable: Whether to wait in the triggerer, which frees the worker.
    """

    template_fields: Sequence[str] = ("conn_id", "compartment_id", "project_id", "deactivate")
    ui_color = "#ffe2d9"

    def __init__(
        self,
        *,
        conn_id: str = OCIDataScienceHook.default_conn_name,
        deploy_task_id: str | None = None,
        deactivate: bool | str = _oci_defaults.DEACTIVATE,
        compartment_id: str | None = None,
        project_id: str | None = None,
        timeout: timedelta | float = _TIMEOUT,
        poll_interval: float = _POLL_INTERVAL,
        deferrable: bool = _DEFERRABLE,
        **kwargs: Any,
    ) -> None:
        from airflow_provider_llm._oci.settings import Pace, Removal

        super().__init__(**kwargs)
        self.conn_id = conn_id
        self.deploy_task_id = deploy_task_id
        self.deactivate = deactivate
        self.compartment_id = compartment_id
        self.project_id = project_id
        self.timeout = timeout
        self.poll_interval = poll_interval
        self.deferrable = deferrable
        with refusing(self.task_id):
            check_literals(Removal, {"deactivate": deactivate})
            _check_place(compartment_id, project_id)
            Pace.of(timeout, poll_interval)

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

    def _places(self, context: Any) -> Iterator[Place]:
        """Where each deploy task was told to deploy, so that the two tasks cannot disagree."""
        from airflow_provider_llm._airflow.oci import Place

        for task_id, given in self._deploy_tasks().items():
            compartment_id = self.compartment_id or self.render_template(given.get("compartment_id"), context)
            project_id = self.project_id or self.render_template(given.get("project_id"), context)
            yield Place(compartment_id, project_id, task_id)

    def _deploy_tasks(self) -> dict[str | None, Mapping[str, Any]]:
        """By id, the arguments of those whose deployments are removed. A mapped task keeps its arguments apart."""
        found = {
            each.task_id: getattr(each, "partial_kwargs", None) or vars(each)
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


def _check_place(compartment_id: object, project_id: object) -> None:
    from airflow_provider_llm._oci.ids import compartment_ocid, project_ocid

    if is_literal(compartment_id) and compartment_id:
        compartment_ocid(compartment_id)
    if is_literal(project_id) and project_id:
        project_ocid(project_id)
