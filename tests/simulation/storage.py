"""An object store in memory, which remembers every file that it ever held."""

import io
import math
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from fsspec import AbstractFileSystem

from tests.simulation.scheduler import EPOCH

_LATE = ("stalls before", "freezes its worker", "fails, and lands late")


@lru_cache(1_000)
def _without_digests(label):
    return re.sub(r"-[0-9a-f]{12}(?=/)", "", label)


class StorageDown(ConnectionError):
    pass


def _conflict():
    """As s3fs raises S3's answer to writes of one name that overlap. Nothing was written."""
    cause = Exception("ConditionalRequestConflict")
    cause.response = {"Error": {"Code": str(cause)}, "ResponseMetadata": {"HTTPStatusCode": 409}}
    raise StorageDown(str(cause)) from cause


@dataclass(eq=False)
class Version:
    path: str
    data: bytes
    written_at: float
    writer: object
    straggles: bool  # it was held up on its way, or Airflow had given its writer up
    removed_at: float | None = None
    remover: object = None

    @property
    def purged(self):
        return self.remover is not None and self.remover.name.startswith("purge")


class Storage(AbstractFileSystem):
    protocol = "sim"
    cachable = False

    def __init__(self, scheduler, network, coarse_stamps):
        super().__init__()
        self._scheduler, self._network = scheduler, network
        self._stamp = math.floor if coarse_stamps else float
        self.files, self.versions = {}, []
        self.late_changes = []  # (when, path)
        self.on_change = lambda path: None

    def cat_file(self, path, start=None, end=None, **options):
        return self._call("read", path, lambda: self._file(path).data[start:end])

    def open(self, path, mode="rb", **options):
        # Fetched whole, since a greenlet must not be switched out from inside Arrow.
        assert mode == "rb"
        return io.BytesIO(self.cat_file(path))

    def pipe_file(self, path, value, mode="overwrite", **options):
        def put():
            if mode == "create" and path in self.files:
                self._scheduler.note("  it exists", self._network.trip.process)
                raise FileExistsError(path)
            self._remove(path)
            writer = self._network.trip.process
            given_up = (
                writer.task and not writer.is_call and getattr(writer.task.runtime, "process", None) is not writer
            )
            straggles = bool(given_up) or self._network.trip.fault in _LATE
            self.files[path] = Version(path, bytes(value), self._scheduler.now, writer, straggles)
            self.versions.append(self.files[path])
            self._changed(path)

        kind = re.search(rb'"kind": ?"(\w+)"', value[:400])
        label = path + (f" {kind[1].decode()}" if kind else "")
        self._call(*(("create", label, put, _conflict) if mode == "create" else ("write", label, put)))

    def put_file(self, lpath, rpath, mode="overwrite", **options):
        self.pipe_file(rpath, Path(lpath).read_bytes(), mode)

    def get_file(self, rpath, lpath, **options):
        Path(lpath).write_bytes(self.cat_file(rpath))

    def rm(self, paths):
        """S3 reports a bulk delete's failures key by key, and s3fs discards them."""
        for path in reversed(paths):
            self.rm_file(path, misleading=lambda: None)

    def rm_file(self, path, misleading=None):
        def remove():
            self._remove(path)
            self._changed(path)

        self._call("delete", path, remove, misleading)

    def find(self, path, detail=False, **options):
        found = self._call("list", path, lambda: {name: self._info(name) for name in self._below(path)})
        return found if detail else list(found)

    def ls(self, path, detail=True, **options):
        def entries():
            folder = path.rstrip("/") + "/"
            names = {folder + name.removeprefix(folder).partition("/")[0] for name in self._below(path)}
            if not names:
                raise FileNotFoundError(path)
            return [self._info(name) if detail else name for name in sorted(names)]

        return self._call("list", path, entries)

    def info(self, path, **options):
        return self._call("read", path, lambda: self._info(path))

    def modified(self, path):
        written_at = self._call("read", path, lambda: self._file(path).written_at)
        return datetime.fromtimestamp(EPOCH + self._stamp(written_at), UTC)

    def purges_of(self, run):
        """When, and by whom, each of the run's records was purged."""
        records = (version for version in self.versions if f"/{run}-" in version.path and "/ledger/" in version.path)
        return [(record.removed_at, record.remover) for record in records if record.purged]

    def _call(self, verb, label, effect, misleading=None):
        risk = "read" if verb in ("read", "list") else "write"
        label = f"{verb} {_without_digests(label)}"
        return self._network.call(
            label, effect, lambda had_effect: StorageDown(label), risk=risk, storage=True, misleading=misleading
        )

    def _changed(self, path):
        if self._network.trip.fault in _LATE:
            self.late_changes.append((self._scheduler.now, path))
        self.on_change(path)

    def _file(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path]

    def _below(self, path):
        folder = path.rstrip("/") + "/"
        return sorted(name for name in self.files if name.startswith(folder))

    def _info(self, path):
        if path not in self.files and self._below(path):
            return {"name": path, "type": "directory", "size": 0}
        return {"name": path, "type": "file", "size": len(self._file(path).data)}

    def _remove(self, path):
        if version := self.files.pop(path, None):
            version.removed_at, version.remover = self._scheduler.now, self._network.trip.process
