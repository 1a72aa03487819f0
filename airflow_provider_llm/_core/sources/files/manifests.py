"""The manifest of a table that this package wrote, as its readers see it."""

from __future__ import annotations

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.versions import newer_format

MANIFEST = "_manifest.json"
# Stands in for the manifest during a folder's first write, since some readers only wait for a manifest to exist.
WRITING = "_writing.json"
GENERATOR = "airflow-provider-llm"
_MEND = "Run the task that wrote it again."


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return f"sha256:{hashlib.file_digest(stream, 'sha256').hexdigest()}"


def listed_parts(folder: Location, names: set[str]) -> dict[str, str | None] | None:
    """Each part with its checksum, which early manifests lack. None for a folder that is not our output."""
    unfinished = InputError(f"{folder} is the unfinished output of another task. Let that task finish first.")
    if WRITING in names:
        raise unfinished
    if MANIFEST not in names:
        return None
    with (folder / MANIFEST).open() as stream:
        content = stream.read()
    damaged = InputError(f"{folder / MANIFEST} is damaged. {_MEND}")
    try:
        manifest = json.loads(content)
    except (ValueError, RecursionError):
        if GENERATOR.encode() in content:
            raise damaged from None
        return None
    if not isinstance(manifest, dict) or manifest.get("generator") != GENERATOR:
        return None
    if isinstance(version := manifest.get("format_version"), int) and version > 1:
        raise newer_format(folder / MANIFEST, version)
    if manifest.get("complete") is False:
        raise unfinished
    parts, sums = manifest.get("files"), manifest.get("checksums")
    if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
        raise damaged
    if missing := [part for part in parts if part not in names]:
        raise InputError(f"{folder / missing[0]} is in the manifest but missing. {_MEND}")
    if sums is None:
        return dict.fromkeys(parts)
    if not isinstance(sums, dict) or not all(isinstance(sums.get(part), str) for part in parts):
        raise damaged
    return {part: sums[part] for part in parts}


def verified_copy(part: Location, expected: str, scratch: Path) -> Location:
    """A source is read several times. With a copy, a writer that comes meanwhile cannot change what was verified."""
    scratch.mkdir(parents=True, exist_ok=True)
    copy = Path(tempfile.mkdtemp(dir=scratch)) / part.name
    try:
        with part.open() as stream, copy.open("wb") as target:
            shutil.copyfileobj(stream, target, 1 << 20)
    except FileNotFoundError:
        raise InputError(f"{part} is in the manifest but missing. {_MEND}") from None
    if checksum(copy) != expected:
        raise InputError(f"{part} does not match its checksum in the manifest, so it was changed or replaced. {_MEND}")
    return Location.local(copy)
