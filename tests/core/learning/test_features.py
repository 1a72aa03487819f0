import csv
import json
from typing import Literal

import numpy as np
import pytest

from airflow_provider_llm import run_table
from airflow_provider_llm._core.learning.features import without_shared


@pytest.mark.parametrize(
    "template",
    ["{}", "Sort this ticket: {} Be brief.", "Labels:\n- a\n- b\n\nTicket: {}\n\nSay one label.", "Hello\r\n{}\r\nBye"],
)
def test_a_templates_own_words_are_left_out_of_the_features(template):
    texts = ["my card is lost", "where is my parcel?", "refund please"]
    own_part = without_shared([template.format(text) for text in texts])
    assert [own_part(template.format(text)) for text in [*texts, "a new one"]] == [*texts, "a new one"]


def test_the_local_model_embeds_like_texts_near_each_other(tmp_path):
    texts = ["My card was stolen.", "Somebody took my bank card.", "The soup needs salt.", "word " * 1000]
    job = {"prompt": "{{ row.text }}", "model": "local:", "task": "embedding", "work_dir": tmp_path}
    rows = [{"text": text} for text in texts]
    assert run_table(rows, **job, max_failed_fraction=1).to_arrow()["answer_status"].to_pylist()[2:] == ["ok", "error"]
    job["request_params"] = {"truncate": True}
    vectors = np.array(run_table(rows, **job).to_arrow()["answer"].to_pylist())
    assert vectors.shape == (4, 384)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert vectors[0] @ vectors[1] > 0.5 > vectors[0] @ vectors[2]
    assert run_table([{"text": texts[0]}], **job, options={"revision": None}).receipt["sent"] == 0


@pytest.mark.slow
@pytest.mark.sweep
def test_real_questions_are_predicted_from_their_text_alone(memory, reference):
    with (reference / "labelled" / "banking77-train.csv").open() as file:
        answers = {row["text"].strip(): row["category"] for row in list(csv.DictReader(file))[:600]}
    memory.service.respond = lambda call: json.dumps({"label": answers[call.prompt.removeprefix("Intent of: ")]})
    job = {"prompt": "Intent of: {{ row.text }}", "output_type": Literal[tuple(sorted(set(answers.values())))]}
    receipt = memory.run([{"text": text} for text in answers], **job, min_agreement=0.9)
    assert receipt["predicted"] > 300
    assert np.mean([row["answer"] == answers[row["text"]] for row in memory.rows]) >= 0.9
