"""The tab's script in Chromium. The pages are handed to the browser, so no server runs."""

from importlib.resources import files
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from tests.servers.support import require
from tests.tab import QUIET, tab, task_of

ASSETS = files("airflow_provider_llm._ui") / "assets"


def test_a_refresh_waits_for_a_selection_and_keeps_the_sideways_scroll(memory):
    memory.run([{"text": "question", **{f"column {n}": "wide " * 40 for n in range(9)}}])
    state = "success"

    def serve(route):
        asset = ASSETS / urlsplit(route.request.url).path.rpartition("/")[2]
        if asset.is_file():
            return route.fulfill(path=str(asset))
        return route.fulfill(body=tab(task_of(memory.ti, state)).html, content_type="text/html")

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=require("chromium"), args=QUIET).new_page()
        page.set_viewport_size({"width": 800, "height": 700})
        page.route("**/*", serve)
        page.clock.install()
        page.goto("http://127.0.0.1/llm/dags/dag/run")
        expect(page.locator(".answer")).to_be_in_viewport(ratio=1)
        assert page.locator(".answer").bounding_box()["width"] >= 240

        table = page.locator(".scroll").last
        table.evaluate("box => box.scrollLeft = 150")
        page.locator("h2").select_text()
        expect(page.get_by_text("Refreshing is paused")).to_be_visible()
        state = "failed"
        page.clock.run_for(4_000)
        expect(page.locator("header .badge")).to_have_text("finished")

        page.evaluate("getSelection().removeAllRanges()")
        page.clock.run_for(4_000)
        expect(page.locator("header .badge")).to_have_text("failed", timeout=30_000)
        expect(page.get_by_text("Refreshing is paused")).to_be_hidden()
        assert table.evaluate("box => box.scrollLeft") == 150
