"""The request that a row gives."""

from airflow_provider_llm._core.planning.prompts import Prompter, Row
from airflow_provider_llm._core.planning.requests import normalise


def ask(prompt, row):
    prompter = Prompter(prompt)
    return normalise(*prompter(Row({name: row[column] for name, column in prompter.bind(list(row)).items()})))[1]
