"""Which of the example DAGs can run here, and what those need that no stand-in gives."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from airflow_provider_llm._core.contract.errors import LLMError

_SQLITE = "airflow.providers.sqlite"
_MODULES = {  # beyond those of the demo itself
    "documents": ("anydoc",),
    "embeddings": ("openai",),
    "fewer_rows": ("sklearn", "onnxruntime"),
    "oci_gpu": ("oci",),
    "pgvector_folder": ("anydoc", "openai", _SQLITE),
    "postgres_nightly": ("openai", _SQLITE),
}


def install(home: Path) -> Iterator[str]:
    """Fills the home's folder of DAGs, and says why each example that is left out could not run."""
    in_wheel = Path(__file__).with_name("examples")
    examples = in_wheel if in_wheel.is_dir() else in_wheel.parents[2] / "dags_examples"
    (home / "dags").mkdir()
    for file in sorted(examples.glob("*.py")):
        try:
            if missing := [module for module in _MODULES.get(file.stem, ()) if find_spec(module) is None]:
                extra = "oci" if missing == ["oci"] else "demo-ui"
                raise LLMError(f'It needs "airflow-provider-llm[{extra}]".')
            if file.stem == "fewer_rows":
                _link_encoder(home)
            shutil.copy(file, home / "dags")
        except LLMError as error:
            yield f"The example {file.stem} is left out. {error}"


def _link_encoder(home: Path) -> None:
    """Tasks cannot reach the real Hub. They run in `home`, where they take a folder with the model's name for it."""
    from airflow_provider_llm._core.learning.encoder import DEFAULT_ENCODER, DEFAULT_WEIGHTS
    from airflow_provider_llm._core.storage.models import model_folder

    link = home / DEFAULT_ENCODER
    link.parent.mkdir()
    link.symlink_to(model_folder(DEFAULT_ENCODER, None, ["tokenizer.json", DEFAULT_WEIGHTS]).absolute())
