"""The report in Chromium, in the room that Airflow leaves a tab in a window of 1,024 pixels."""

import pytest
from playwright.sync_api import expect, sync_playwright

from airflow_provider_llm import evaluate
from airflow_provider_llm.testing import Reply
from tests.core.evaluation.conftest import CHEAP, SLOPPY, Desk, labelled, respond
from tests.servers.support import require
from tests.tab import QUIET

pytestmark = [pytest.mark.slow, pytest.mark.sweep]
LONG = "memory:us.anthropic.claude-haiku-4-5-20251001-v1:0"


def test_nothing_is_cut_and_steps_packs_and_failures_are_told(memory):
    desk = Desk(memory)
    desk.service.respond = lambda call: (
        Reply(error=400, message="<i>Too long</i>") if call.prompt == "ticket 7" else respond(call)
    )
    variants = {
        "careful": {"model": LONG, "prompt": "{{ row.text }}"},
        "cascade": CHEAP | {"prompt": "{{ row.text }}", "fallback": [{"model": LONG, "prompt": "{{ row.text }}!"}]},
        "packed": SLOPPY | {"rows_per_request": 5},
    }
    job = desk.job(labelled(60), variants=variants, expected="label", min_accuracy=0.8)
    evaluate(**job | {"destination": str(memory.folder / "report")})
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=require("chromium"), args=QUIET).new_page()
        page.set_viewport_size({"width": 560, "height": 600})
        page.goto((memory.folder / "report" / "report.html").as_uri())
        expect(page.locator(".r-finding")).to_be_in_viewport(ratio=1)
        for told in (f"answered 59 of 60, then {LONG} answered 1 of 1", "up to 5 rows in a request", "1 with an error"):
            expect(page.locator(".r-variants")).to_contain_text(told)
        expect(page.locator(".r-rows")).to_contain_text("<i>Too long</i>")
        cut = page.locator("html, .r-scroll").evaluate_all(
            "all => all.filter(e => e.scrollWidth > e.clientWidth).length"
        )
        assert cut == 0
