"""Access to a connection with the given fields."""

from airflow_provider_llm._core.contract.backend import Connection


class Holding:
    def __init__(self, fields):
        self.connection = lambda conn_id: Connection(password="dummy-key", **fields)
