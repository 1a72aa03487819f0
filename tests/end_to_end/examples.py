"""The data and answers that the example DAGs run on."""

import io
import json
import re
import threading
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

CATEGORIES = ("billing", "technical", "shipping")
_ONE_AT_A_TIME = threading.Lock()


def triage_of(number):
    return {"category": CATEGORIES[number % 3], "urgent": number % 7 == 0, "summary": f"About {number}"}


def respond(call):
    number = int(re.search(r"ticket (\d+)", call.prompt)[1])
    return json.dumps(triage_of(number)) if call.schema else f"Reply to {number}"


@contextmanager
def lake(scene, day, rows):
    """The connection, the variables and one day's tickets. All examples use the same names."""
    cluster, bedrock = scene.cluster, scene.bedrock
    variables = {"lake_uri": f"s3://{bedrock.bucket}", "bedrock_role_arn": bedrock.options["role_arn"]}
    tickets = "\n".join(json.dumps({"id": number, "text": f"ticket {number}"}) for number in range(rows))
    bedrock.s3.put_object(Bucket=bedrock.bucket, Key=f"tickets/{day}/tickets.jsonl", Body=tickets)
    bedrock.respond = respond
    with _ONE_AT_A_TIME:
        cluster.add_connection("aws_default", bedrock.connection)
        for key, value in variables.items():
            cluster.add_variable(key, value)
        try:
            yield f"{day}T00:00:00Z"
        finally:
            for path in ("/connections/aws_default", *(f"/variables/{key}" for key in variables)):
                cluster.api.call("DELETE", path)


def table_at(bedrock, prefix):
    def read(name):
        return bedrock.s3.get_object(Bucket=bedrock.bucket, Key=f"{prefix}/{name}")["Body"].read()

    files = json.loads(read("_manifest.json"))["files"]
    return pa.concat_tables(pq.read_table(io.BytesIO(read(name))) for name in files).to_pylist()
