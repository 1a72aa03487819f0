"""The topology of docker-compose.yaml as processes on loopback."""

import contextlib
import shutil
from importlib.metadata import version
from pathlib import Path

import psutil
from cryptography.fernet import Fernet

from tests.end_to_end.cluster import Cluster
from tests.servers.support import python_env

WORKERS = ("worker-1", "worker-2")

_PROJECT = Path(__file__).parents[2]


class CeleryCluster(Cluster):
    """Every process has its own home and temp folder, and each worker runs one task at a time."""

    def __init__(self, home, dag_files, *, database, broker, environment):
        settings = {
            "CORE__EXECUTOR": "CeleryExecutor",
            # Or each home could make its own.
            "CORE__FERNET_KEY": Fernet.generate_key().decode(),
            "DATABASE__SQL_ALCHEMY_CONN": database,
            "CELERY__BROKER_URL": broker,
            "CELERY__RESULT_BACKEND": f"db+{database}",
            "CELERY__SYNC_PARALLELISM": "1",
            "CELERY__OPERATION_TIMEOUT": "30",
            # How long a killed process goes unnoticed.
            "SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "45",
            "TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "45",
        }
        environment = environment | {f"AIRFLOW__{name}": value for name, value in settings.items()}
        airflow = f"apache-airflow[celery,postgres,redis]=={version('apache-airflow')}"
        # Airflow's Celery provider 3.26 imports a name that Celery 5.7 no longer has.
        requirements = [airflow, "celery<5.7", "psycopg2-binary", "--editable", f"{_PROJECT}[aws,openai,oci,documents]"]
        python = python_env("celery-cluster", *requirements)
        super().__init__(home, dag_files, environment=environment, python=python)
        for name in WORKERS:
            self._commands[name] = ["celery", "worker", "--skip-serve-logs", "-c", "1", "--celery-hostname", name]
        for name in self._commands:
            shutil.copytree(self.home / "dags", self.home / name / "dags")
            (self.home / name / "tmp").mkdir()

    def worker_of(self, task):
        """The name of the worker on which the task is running."""
        pid = task.details["pid"]
        (name,) = (name for name in WORKERS if name in self._processes and pid in [p.pid for p in self._tree(name)])
        return name

    def lose(self, name):
        """As when a machine is lost: no process gets to react, and its disk is gone."""
        tree = self._tree(name)
        leader = self._processes.pop(name)
        # Frozen first, or a parent could report the death of its child.
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in tree:
                with contextlib.suppress(psutil.NoSuchProcess):
                    act(process)
        leader.wait()
        shutil.rmtree(self.home / name / "tmp")

    def replace(self, name):
        (self.home / name / "tmp").mkdir()
        self._start(name)

    def _tree(self, name):
        return [self._processes[name], *self._processes[name].children(recursive=True)]

    def _environment_of(self, name):
        home = self.home / name
        return self.environment | {"AIRFLOW_HOME": str(home), "HOME": str(home), "TMPDIR": str(home / "tmp")}
