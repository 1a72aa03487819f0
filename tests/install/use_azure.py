"""Run inside an installation: takes a table through a folder in Azure storage, and prints what it saw."""

import json
import sys

from airflow_provider_llm import forget, purge, run_table
from airflow_provider_llm._airflow.access import AirflowAccess


def use(uri, model):
    folder, work_dir = AirflowAccess().location(uri), f"{uri}/work"
    folder.fs.mkdir(folder.path.partition("/")[0])
    (folder / "in/rows.csv").write(b"text\na\nb\nc\n")
    job = {"prompt": "{{ row.text }}", "model": model, "conn_id": "model", "mode": "live", "subject_column": "text"}
    first = run_table(f"{uri}/in/*.csv", destination=f"{uri}/out", work_dir=work_dir, **job)
    second = run_table(f"{uri}/out", destination=f"{uri}/again", output_column="b", work_dir=work_dir, **job)
    seen = {
        "uri": folder.uri,
        "sent_and_reused": [[result.receipt["sent"], result.receipt["reused"]] for result in (first, second)],
        "answers": second.to_arrow()["b"].to_pylist(),
        "creates": [(folder / "record").create(data) for data in (b"first", b"second")],
        "erased": forget(["a"], work_dir=work_dir)["complete"],
    }
    purge("0s", work_dir=work_dir)
    return seen | {"runs_after_purge": [str(file) for file in (folder / "work/runs").files()]}


if __name__ == "__main__":
    print(json.dumps(use(*sys.argv[1:])))
