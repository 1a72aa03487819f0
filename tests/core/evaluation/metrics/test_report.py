import json
import re
from html.parser import HTMLParser

import pyarrow as pa
import pytest

from airflow_provider_llm._core.evaluation.report import STYLES, confusion_matrix, cost_chart, page
from airflow_provider_llm._core.evaluation.report_folder import labelling_sheet
from airflow_provider_llm._core.evaluation.verdict import judge
from airflow_provider_llm._core.evaluation.wording import terminal_table
from tests.core.evaluation.metrics.answers import Ticket, judged, variant


def elements(html):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.extend([tag, *dict(attributes)])
    parser.feed(html)
    return set(found)


def test_whatever_people_and_models_wrote_stays_text():
    def marked(word):
        return f'"><u>{word} {{{{ 7 * 7 }}}}'

    columns = {marked("column"): [marked("row")] * 2, "label": [marked("label")] * 2}
    verdict = judged(columns | {"id": [1, 2]}, "label", **{marked("name"): variant([marked("answer")] * 2, str)})
    html = page(verdict.summary, verdict.wrong_rows)
    assert elements(html) & {"u", "script", "link", "src", "href"} == set()
    for word in ("column", "row", "label", "name", "answer"):
        assert f"&lt;u&gt;{word} {{{{ 7 * 7 }}}}" in html


def test_the_styles_reach_only_the_report():
    rules = re.findall(r"([^{}]+)\{", re.sub(r"/\*.*?\*/", "", STYLES.read_text()))
    assert {selector.split()[0] for rule in rules for selector in rule.split(",")} == {".llm-report"}


def test_the_summary_holds_no_row_text():
    names = [f"secret {n}" for n in range(9)]
    verdict = judged({"text": names, "label": names}, "label", only=variant(names[::-1], str))
    assert "secret" not in json.dumps(verdict.summary)
    assert len(verdict.wrong_rows) == verdict.summary["wrong_rows"] == 8


@pytest.mark.parametrize("costs", [(1, 2), (0, 0), (None, None), (0, None), (1e-7, 1e5), (5, 5), (3, None), (0, 9)])
def test_every_variant_has_a_place_of_its_own_in_the_chart(costs):
    variants = {name: variant("aab", cost=cost) for name, cost in zip("xy", costs, strict=True)}
    chart = cost_chart(judged({"label": list("aaa")}, "label", 0.1, **variants).summary)
    x, y = chart.points
    assert chart.left < x.x < y.x < y.label_x < chart.width
    assert chart.top <= x.high < x.y < x.low < chart.gate <= chart.bottom


def test_the_matrix_holds_every_row_once():
    only = judged({"label": list("aaabbc")}, "label", only=variant(["a", "a", "b", None, "b", "a"])).summary["variants"]
    grid = confusion_matrix(only["only"]["fields"]["answer"])
    cells = {(grid.labels[cell.row], grid.columns[cell.column]): cell.rows for cell in grid.cells}
    assert cells == {("a", "a"): 2, ("a", "b"): 1, ("b", "b"): 1, ("b", "(failed)"): 1, ("c", "a"): 1}


def test_with_no_labels_it_is_called_agreement_everywhere():
    first, second = variant(["a", "b", "c", None, "a"]), variant(["a", "c", None, "a", "a"])
    verdict = judged({"text": list("vwxyz")}, None, first=first, second=second)
    assert [each["agreement"] for each in verdict.summary["variants"].values()] == [1, 0.5]
    for text in json.dumps(verdict.summary), page(verdict.summary, verdict.wrong_rows), terminal_table(verdict.summary):
        assert ("agreement" in text.lower(), "accura" in text.lower()) == (True, False)


def test_free_text_does_not_spoil_agreement():
    variants = {name: variant([Ticket(note=f"{name} {n}") for n in range(4)], Ticket) for name in "xy"}
    summary = judged({"id": range(4)}, None, **variants).summary
    assert (summary["variants"]["y"]["agreement"], "note" in summary["warnings"][0]) == (1, True)


@pytest.mark.parametrize("expected", [None, "label"])
def test_a_variant_that_answered_nothing_still_has_a_report(expected):
    verdict = judged({"label": ["a"]}, expected, first=variant([None]), second=variant([None]))
    assert "invalid" in page(verdict.summary, verdict.wrong_rows)


def test_the_sheet_has_disagreements_first_and_is_known_when_handed_back():
    sample, variants = pa.table({"text": list("wxyz")}), {"one": variant("aaaa"), "two": variant(["a", "b", "a", None])}
    table, expected = labelling_sheet(sample, variants, judge(sample, None, variants, rows=4))
    assert table.to_pydict() == {
        "text": list("xzwy"),
        expected: [None] * 4,
        "variants_agree": [False, False, True, True],
        "one_said": list("aaaa"),
        "two_said": ["b", "(invalid)", "a", "a"],
    }
    part = table[:2].set_column(1, expected, [["a", "b"]])
    [warning] = judge(part, expected, {"one": variant("aa")}, rows=4, labelled_rows=2).summary["warnings"]
    assert ("2 of 4 rows" in warning, "understate" in warning, "Label all of it" in warning) == (True, True, True)
    again = labelling_sheet(table, variants, judge(table, None, variants, rows=4)).table
    assert len(set(again.column_names)) == again.num_columns
