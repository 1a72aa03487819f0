"""Temporary folders. They hold row text, so what a killed process left is removed by a later one.

A folder's owner holds a lock on a file beside it. The system frees the lock when the owner and its forked children
are gone, which a process id could not tell across containers.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from airflow_provider_llm._core.contract.errors import LLMError

_LOCK = re.compile(r"airflow-llm-[0-9a-f]{24}\.lock")


class Scratch:
    """A private folder, which is in use until `remove` is called or the process ends."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        _sweep_once(self._pid)
        self._lock, self._held = _new_lock()
        self.path = self._lock.with_suffix("")
        self.path.mkdir(mode=0o700)

    def remove(self) -> None:
        try:
            if os.getpid() == self._pid:  # a forked child leaves it to its parent
                with suppress(OSError):  # a later sweep tries again
                    _remove(self._lock)
        finally:
            os.close(self._held)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with _naming_a_full_disk():
        scratch = Scratch()
    try:
        with _naming_a_full_disk():
            yield scratch.path
    finally:
        scratch.remove()


@contextmanager
def _naming_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        try:  # the error does not say which disk it was
            with tempfile.TemporaryFile() as probe:
                probe.write(os.urandom(1 << 20))
        except OSError:
            raise LLMError(
                f"The temporary folder {tempfile.gettempdir()} is full. Free some space there, or set TMPDIR to a "
                "larger disk, and run again. The answers that were saved are not bought again."
            ) from error
        raise


def sweep_scratch() -> None:
    """Remove this user's folders that no process uses. Never fails."""
    with suppress(OSError):
        top = tempfile.gettempdir()
        for name in os.listdir(top):
            with suppress(OSError):  # in use, another user's, or gone already
                if _LOCK.fullmatch(name):
                    _remove_unless_held(Path(top, name))


@cache
def _sweep_once(pid: int) -> None:
    sweep_scratch()


def _new_lock() -> tuple[Path, int]:
    while True:
        lock = Path(tempfile.gettempdir(), f"airflow-llm-{secrets.token_hex(12)}.lock")
        held = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        with suppress(OSError):  # where the disk has no locks, no sweep gets one either
            fcntl.flock(held, fcntl.LOCK_EX)
        if lock.exists():
            return lock, held
        os.close(held)  # a sweep came between creating and locking


def _remove_unless_held(lock: Path) -> None:
    held = os.open(lock, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if os.fstat(held).st_uid == os.geteuid():
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(lock)
    finally:
        os.close(held)


def _remove(lock: Path) -> None:
    """The lock goes last, since a sweep finds the folder by it."""
    shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
    if not lock.with_suffix("").exists():
        lock.unlink()
