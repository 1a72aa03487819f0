"""Picks the GPU shape for a model."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

from airflow.sdk import BaseOperator

from airflow_provider_llm._airflow.arguments import DeclaredTask
from airflow_provider_llm._airflow.literals import check_literals, is_literal
from airflow_provider_llm._core.contract.declarations import Templated
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._oci.ids import compartment_ocid
from airflow_provider_llm.gpu._needs import DEFAULT_NEEDS, Needs


class GPUShapeSelectOperator(DeclaredTask, BaseOperator, constructor=True):
    """Returns the cheapest or fastest OCI shape that fits a model, with vLLM's flags and ordered fallbacks."""

    model: Annotated[
        Templated[str | os.PathLike[str] | Mapping[str, Any]],
        "A Hub id, a folder, a config.json, a GGUF file, or a config as a dict.",
    ]
    context_length: Annotated[
        Templated[int | str | None],
        "The tokens of prompt and answer together. Without it, 8192 or the model's maximum if that is less.",
    ] = None
    concurrency: Annotated[Templated[int | str], "How many full-length requests one instance holds at once."] = (
        DEFAULT_NEEDS.concurrency
    )
    optimize: Annotated[
        Templated[str], '"cost" orders shapes by hourly price, and "performance" by Oracle\'s rank.'
    ] = DEFAULT_NEEDS.optimize
    weight_bytes: Annotated[
        Templated[int | str | None], "The size of the weights, in place of the checkpoint's metadata or the estimate."
    ] = None
    revision: Annotated[Templated[str | None], "A branch, tag or commit on the Hub."] = None
    token: Annotated[
        str | None, "A Hub token for a gated model. It may be a template, and its rendered value is not stored."
    ] = None
    shape_index: Annotated[
        Templated[Mapping[str, Any] | str | os.PathLike[str] | None],
        "Changes to the bundled shapes and prices, as a dict or a JSON file.",
    ] = None
    instance_count: Annotated[
        Templated[int | str], "Multiplies the price and the GPUs that count against your limit."
    ] = DEFAULT_NEEDS.instance_count
    offered: Annotated[
        list[dict[str, Any]] | None, "The shapes to choose from, as `OCIDataScienceHook.list_shapes` returns them."
    ] = None
    remaining_limit: Annotated[
        Callable[[str], int | None] | None,
        "A function from a service limit's name to what is left of it, or None if unknown.",
    ] = None
    conn_id: Annotated[
        Templated[str | None],
        "An `oci_data_science` connection, which supplies `offered` and `remaining_limit`. Without it, every shape in"
        " the index is tried.",
    ] = None
    compartment_id: Annotated[
        Templated[str | None], "The compartment whose shapes and limits count, if not the connection's."
    ] = None

    ui_color = "#e8ddff"

    def _check_literals(self) -> None:
        check_literals(Needs, self._needs())
        self._check_model_and_tenancy()

    def _needs(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Needs.model_fields}

    def _check_model_and_tenancy(self) -> None:
        if is_literal(self.model) and not (isinstance(self.model, str | os.PathLike | Mapping) and self.model):
            raise InputError("model must be a Hub id, a path or a config as a dict.")
        if self.remaining_limit and not callable(self.remaining_limit):
            raise InputError("remaining_limit must be a function of a limit's name.")
        if is_literal(self.compartment_id) and self.compartment_id:
            if is_literal(self.conn_id) and not self.conn_id:
                raise InputError("compartment_id needs a conn_id. Without both, every shape in the index is tried.")
            compartment_ocid(self.compartment_id)

    def execute(self, context: Any) -> dict[str, Any]:
        from airflow_provider_llm._airflow.execution import explained

        return explained(type(self)._choose)(self, context)

    def _choose(self, context: Any) -> dict[str, Any]:
        from airflow_provider_llm._airflow.reporting import note_shapes
        from airflow_provider_llm._core.contract.settings import checked
        from airflow_provider_llm.gpu._selection import choose

        needs = checked(Needs, self._needs())
        self._check_model_and_tenancy()
        offered, remaining_limit = self.offered, self.remaining_limit
        if self.conn_id:
            from airflow_provider_llm.hooks.oci import OCIDataScienceHook

            hook = OCIDataScienceHook(self.conn_id)
            offered = hook.list_shapes(self.compartment_id) if offered is None else offered
            remaining_limit = remaining_limit or partial(hook.remaining_limit, compartment_id=self.compartment_id)
        return choose(
            self.model,
            revision=self.revision,
            token=self._hub_token(context),
            shape_index=self.shape_index,
            offered=offered,
            remaining_limit=remaining_limit,
            explain=partial(note_shapes, context),
            **needs.model_dump(),
        )

    def _hub_token(self, context: Any) -> str | None:
        """Rendered here: as a template field, the token would be stored with the DAG and shown in the UI."""
        return self.render_template(self.token, context) if self.token else None
