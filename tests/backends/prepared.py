"""A file of prepared requests."""

import json


def prepared_file(folder, count=100):
    def record(n):
        body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 50}
        return {
            "recordId": f"lake/{n}",
            "modelInput": body | {"messages": [{"role": "user", "content": f"ticket {n}"}]},
        }

    file = folder / "prepared.jsonl"
    file.write_text("".join(json.dumps(record(n)) + "\n" for n in range(count)))
    return file
