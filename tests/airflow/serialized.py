"""A DAG as Airflow stores it."""

import json

from airflow.serialization import serialized_objects

# The second is its name in Airflow 3.1, which tests/install runs.
DagSerialization = getattr(serialized_objects, "DagSerialization", None) or serialized_objects.SerializedDAG


def stored(dag):
    text = json.dumps(DagSerialization.to_dict(dag))
    read_back = DagSerialization.from_dict(json.loads(text))
    assert {each.task_id: each.downstream_task_ids for each in read_back.tasks} == {
        each.task_id: each.downstream_task_ids for each in dag.tasks
    }
    return text
