"""What several test modules share with test_vendor_keys."""

from airflow_provider_llm._core.contract.backend import Connection


class Holding:
    def __init__(self, fields):
        self.connection = lambda conn_id: Connection(password="dummy-key", **fields)
