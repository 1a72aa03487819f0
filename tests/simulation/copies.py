"""Where in work_dir each answer is, and has been. For use once the seed has been played."""

import json
import re
from functools import cache, cached_property

import pyarrow as pa
import pyarrow.parquet as pq


class Copies:
    def __init__(self, storage):
        self._storage = storage
        self._answers_in = cache(_answers_in)

    def of(self, answer):
        """The files that ever held it, samples included."""
        versions = (version for version in self._storage.versions if version.path.startswith("work/"))
        return [version for version in versions if self._holds(version, answer)]

    @cached_property
    def events(self):
        """(when, event) of every record that a ledger ever held."""
        records = (version for version in self._storage.versions if re.search(r"/ledger/\d+\.json$", version.path))
        return [(record.written_at, json.loads(record.data)["event"]) for record in records]

    def is_committed(self, answer):
        return any(self._holds(version, answer) for version in self._committed)

    def _holds(self, version, answer):
        if not version.path.endswith(".parquet"):
            return answer.encode() in version.data
        return "/plans/" not in version.path and answer in self._answers_in(version)

    @cached_property
    def _committed(self):
        files = self._storage.files
        newest = {path.partition("/catalog/")[0]: files[path] for path in sorted(files) if "/catalog/" in path}
        named = (
            f"{cache}/{file['name']}"
            for cache, catalog in newest.items()
            for file in json.loads(catalog.data)["answers"]
        )
        return [files[path] for path in named if path in files]


def _answers_in(version):
    file = pq.ParquetFile(pa.BufferReader(version.data))
    names = [name for name in ("text", "answer") if name in file.schema_arrow.names]  # a repair quotes an answer
    return [answer for column in file.read(names, use_threads=False).columns for answer in column.to_pylist()]
