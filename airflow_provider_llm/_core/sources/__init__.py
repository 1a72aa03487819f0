"""The source table: files, frames or Python objects, read as bounded batches with one schema."""

from airflow_provider_llm._core.contract.settings import SourceOptions
from airflow_provider_llm._core.sources.batches import Batch, joined
from airflow_provider_llm._core.sources.columns import match_column
from airflow_provider_llm._core.sources.files.discovery import source_files, would_read
from airflow_provider_llm._core.sources.source import Source, open_source

__all__ = ["Batch", "Source", "SourceOptions", "joined", "match_column", "open_source", "source_files", "would_read"]
