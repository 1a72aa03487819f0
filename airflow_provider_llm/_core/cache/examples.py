"""A cache's classifier, kept as the examples that it is fitted to. Each lives only as long as its answer."""

from __future__ import annotations

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.catalog import CacheFile, Catalog
from airflow_provider_llm._core.cache.store import Cache
from airflow_provider_llm._core.storage.locations import delete_all
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.spool import has_key_in
from airflow_provider_llm._core.storage.tables import KEY, MissingFile, StoredTable, write_table

# The newest come first.
EXAMPLES = pa.schema(
    [
        ("key", KEY),
        ("answer", pa.string()),
        ("answered_at", pa.float64()),
        ("features", pa.string()),  # what made the vector
        ("vector", pa.binary()),  # of float16
    ]
)


def read_examples(cache: Cache) -> tuple[pa.Table, Catalog]:
    while True:
        catalog = cache.catalog.read()
        files = (StoredTable(cache.folder / f.name, "Delete it. No answer is lost by that.") for f in catalog.examples)
        try:
            return pa.concat_tables([EXAMPLES.empty_table(), *(file.read() for file in files)]), catalog
        except MissingFile as error:
            cache.drop_if_deleted(error.file)


def change_examples(cache: Cache, change: Callable[[pa.Table, Catalog], pa.Table]) -> bool:
    """Returns whether they changed."""
    while True:
        old, base = read_examples(cache)
        if (new := change(old, base)).equals(old):
            return False
        if _replace(cache, base, new):
            return True


def drop_orphans(cache: Cache) -> bool:
    """Remove the examples whose answers were erased or purged. Returns whether there were any."""

    def answered(examples: pa.Table, catalog: Catalog) -> pa.Table:
        kept = pa.repeat(False, len(examples))
        for file in catalog.answers if len(examples) else ():
            for block in cache.segment(file).blocks(["key"]):
                kept = pc.or_(kept, has_key_in(examples, block))
        return examples.filter(kept)

    return change_examples(cache, answered)


def _replace(cache: Cache, base: Catalog, examples: pa.Table) -> bool:
    new: tuple[CacheFile, ...] = ()
    if len(examples):
        with scratch_folder() as scratch:
            file = write_table(scratch / f"examples-{base.epoch}-{new_id()}.parquet", examples)
            new = (CacheFile(name=file.name, rows=len(examples), bytes=file.stat().st_size),)
            (cache.folder / file.name).upload(file)

    def swap(catalog: Catalog) -> Catalog | None:
        return catalog.but(examples=new) if (catalog.epoch, catalog.examples) == (base.epoch, base.examples) else None

    changed = cache.catalog.change(base, swap)
    named = (changed or cache.catalog.read()).examples
    delete_all(cache.files_of(file for file in (*base.examples, *new) if file not in named))
    return changed is not None
