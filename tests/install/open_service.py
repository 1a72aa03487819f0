"""Run inside an installation: opens a back end, and prints one encoded request or the refusal."""

import json
import sys

from airflow_provider_llm._backends import open_backend
from airflow_provider_llm._backends.bentoml.methods import TEXT, Method
from airflow_provider_llm._backends.environment import EnvironmentAccess
from airflow_provider_llm._core.contract.backend import Connection
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.settings import Generation, Target


def encoded(model, options, connection):
    access = EnvironmentAccess()
    access.connection = lambda conn_id: Connection(**connection)
    backend = open_backend(access, Target.parse(model, "given", options), Generation())
    if model.startswith("bentoml:"):  # it would ask the service
        backend._method = Method(name="ask", route="/ask", takes=TEXT, gives=TEXT)
    if not model.startswith("local:"):  # it would download the model
        backend.connect()
    return backend.encode(Request("a" * 32, None, "Where is my parcel?")).decode()


if __name__ == "__main__":
    try:
        print(encoded(*json.loads(sys.argv[1])))
    except InputError as error:
        print(error)
