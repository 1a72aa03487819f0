"""The tab's script in Chromium. The pages are handed to the browser, so no server runs."""

from dataclasses import replace
from importlib.resources import files
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from airflow_provider_llm._ui.pages import history_page
from tests.harness import execute, tickets
from tests.servers.support import require
from tests.tab import QUIET, tab, task_of
from tests.ui.cards import task

ASSETS = files("airflow_provider_llm._ui") / "assets"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require("chromium"), args=QUIET)


def opened(browser, html, change=lambda: "never", height=700):
    def serve(route):
        name = urlsplit(route.request.url).path.rpartition("/")[2]
        if (ASSETS / name).is_file():
            return route.fulfill(path=str(ASSETS / name))
        return route.fulfill(body={"changed": change, "run": html}.get(name, str)(), content_type="text/html")

    page = browser.new_page(viewport={"width": 800, "height": height})
    page.route("**/*", serve)
    page.clock.install()
    page.goto("http://127.0.0.1/llm/dags/dag/run")
    return page


def test_the_steps_fit_the_tab_of_a_window_of_1024_pixels(memory, browser):
    memory.service.hold()
    fallback = [{"model": "memory:us.anthropic.claude-haiku-4-5-20251001-v1:0"}]
    execute(memory.task(tickets(30) * 2, fallback=fallback, deferrable=True), memory.ti)
    page = opened(browser, lambda: tab(task_of(memory.ti, "deferred")).html)
    page.set_viewport_size({"width": 738, "height": 700})
    expect(page.locator(".steps")).to_contain_text("under way")
    assert page.locator(".scroll").evaluate_all("boxes => boxes.every(box => box.scrollWidth <= box.clientWidth)")


def test_a_refresh_waits_for_a_selection_and_keeps_the_sideways_scroll(memory, browser):
    memory.run([{"text": "question", **{f"column {n}": "wide " * 40 for n in range(9)}}])
    state = "success"
    page = opened(browser, lambda: tab(task_of(memory.ti, state)).html)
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


@pytest.mark.slow
@pytest.mark.sweep
def test_a_finished_page_follows_a_clear_within_seconds(memory, browser):
    memory.run(["question"])
    states, served = ["success", "success"], []

    def html():
        served.append(states[0])
        return tab(task_of(memory.ti, *states)).html

    page = opened(browser, html, lambda: states[1])
    for address in ("**/run", "**/changed"):  # the second time, nothing has changed
        with page.expect_response(address) as response:
            page.clock.run_for(3_000)
        response.value.finished()
    assert len(served) == 2
    states[:] = None, "queued"
    expect(page.locator("header .badge")).to_have_text("queued", timeout=15_000)  # the clock runs on by itself


@pytest.mark.slow
@pytest.mark.sweep
def test_focus_and_position_stay_when_the_page_changes_around_them(browser):
    runs = [replace(task("ask", f"run {n}", rows=9), run_state="running") for n in range(40)]
    page = opened(browser, lambda: history_page(runs), height=300)
    link = page.get_by_role("cell").get_by_role("link", name="run 20")
    link.focus()
    before = link.bounding_box()
    runs[:1] = task("ask", "newest", rows=5, run_cost_usd=None), replace(runs[0], receipt=None)  # a row and a note more
    page.clock.run_for(3_000)
    expect(page.get_by_text("A dashed outline")).to_be_attached()
    expect(link).to_be_focused()
    assert link.bounding_box()["y"] == pytest.approx(before["y"], abs=1)
    patched = page.locator("main").inner_html()
    page.reload()
    assert page.locator("main").inner_html() == patched
