"""Requests that a program has written itself, and hands to a stage in columns that no plan stores."""

from __future__ import annotations

from typing import Any

from airflow_provider_llm._core.contract.errors import RowError
from airflow_provider_llm._core.planning.printing import Skip
from airflow_provider_llm._core.planning.prompts import Inputs, Row

MESSAGE, SYSTEM, FAULT = "_llm_message", "_llm_system", "_llm_fault"
SUBJECTS = "_llm_subjects"  # the hashes of everyone whose rows went into the request
UNSTORED = (MESSAGE, SYSTEM, FAULT, SUBJECTS)


class PreparedPrompt(Inputs):
    def __init__(self) -> None:
        super().__init__({"message": MESSAGE, "fault": FAULT})

    def __call__(self, row: Row) -> Any:
        if row[FAULT]:
            raise RowError(row[FAULT])
        if row[MESSAGE] is None:
            raise Skip("it has no text to ask about")
        return row[MESSAGE]


class PreparedSystem(Inputs):
    def __init__(self) -> None:
        super().__init__(SYSTEM)

    def __call__(self, row: Row) -> Any:
        return row[SYSTEM]
