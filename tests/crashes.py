"""Kills a task just after its n-th write or call. A dead task can do nothing more, not even clean up."""

import functools
import inspect

from airflow_provider_llm._backends import open_backend
from airflow_provider_llm._backends.environment import EnvironmentAccess
from airflow_provider_llm._core.contract.settings import Generation, Target
from airflow_provider_llm._core.output import folder_lock
from airflow_provider_llm._core.run import live_worker
from airflow_provider_llm._core.storage.locations import Location


class Crash(BaseException):
    pass


class Crasher:
    """An on-demand call is no crash point: an answer that is not yet saved is lost, as the docs say."""

    def __init__(self, monkeypatch, model):
        self.left = None
        self.steps = []
        monkeypatch.setattr(live_worker, "LEASE_SECONDS", 0.0)
        monkeypatch.setattr(folder_lock, "LEASE_SECONDS", 0.1)
        monkeypatch.setattr(live_worker, "SAVE_SECONDS", 3_600.0)
        # Hundreds of tries would otherwise spend most of their time building SDK clients.
        kept = {}

        def open_once(access, target, generation):
            name = target.model_dump_json() + generation.model_dump_json()
            return kept.get(name) or kept.setdefault(name, open_backend(access, target, generation))

        monkeypatch.setattr("airflow_provider_llm._backends.open_backend", open_once)
        backend = type(open_backend(EnvironmentAccess(), Target.parse(model, None, None), Generation()))
        for owner, names in (
            (Location, ("write", "create", "upload", "delete")),
            (backend, ("stage", "create", "find", "get", "cancel", "results", "clean_up")),
        ):
            for name in names:
                monkeypatch.setattr(owner, name, self._mortal(getattr(owner, name)))

    def survives(self, work, steps):
        """Run `work` with that many steps to live, or for ever with None. True if it finished."""
        self.left, self.steps = steps, []
        try:
            work()
        except Crash:
            return False
        finally:
            self.left = None
        return True

    def _mortal(self, method):
        @functools.wraps(method)
        def step(*args, **kwargs):
            if self.left == 0:
                raise Crash
            result = method(*args, **kwargs)
            if inspect.isgenerator(result):
                result = iter(list(result))
            self.steps.append(method.__qualname__)
            if self.left is not None:
                self.left -= 1
                if self.left == 0:
                    raise Crash
            return result

        return step
