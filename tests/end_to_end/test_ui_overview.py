"""The page in Airflow's navigation, in Chromium."""

from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from airflow_provider_llm import spend
from airflow_provider_llm._core.contract.words import dollars
from tests.end_to_end.scene import Scene
from tests.end_to_end.site import PASSWORD, get, in_both_themes, page, site, write_tickets  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.sweep]
OVERVIEW = "/all/dags/overview"


def log_in(page, site, user):  # noqa: F811
    page.context.clear_cookies()
    page.evaluate("localStorage.clear()")
    page.goto(f"{site}/auth/login")
    page.locator("[name=username]").fill(user)
    page.locator("[name=password]").fill(PASSWORD)
    page.locator("[type=submit]").click()
    page.wait_for_url(lambda url: "/auth/" not in url)


def test_a_user_sees_the_spend_and_the_tasks_of_readable_dags_only(cluster, site, page):  # noqa: F811
    with Scene(cluster) as scene:
        scene.conf["work_dir"] = work_dir = str(scene.folder / "work")
        write_tickets(scene, 120)
        scene.bedrock.respond = lambda call: "An answer"
        scene.bedrock.hold()
        denied, allowed = scene.trigger("support_tickets"), scene.trigger("product_reviews")
        cluster.wait(lambda: len(scene.bedrock.jobs) == 2, "both jobs")
        owners = get(site, OVERVIEW, "owner").text
        assert denied.run_id in owners
        assert allowed.run_id in owners

        log_in(page, site, "outsider")
        page.get_by_role("link", name="LLM", exact=True).click()
        frame = page.frame_locator("iframe[title=LLM]")
        expect(frame.locator("#running")).to_contain_text("product_reviews")
        expect(frame.locator("main")).not_to_contain_text("support_tickets")
        frame.get_by_role("link", name=allowed.run_id).click()
        expect(frame.get_by_role("heading", name="summarise")).to_be_visible()
        expect(frame.locator("#origin")).to_have_text(f"← Overview product_reviews {allowed.run_id}")
        frame.get_by_role("link", name="← Overview").click()
        expect(frame.locator("#running")).to_be_visible()
        for model, is_listed in (("bedrock:us.amazon.nova-pro-v1:0", True), ("<i>", False)):
            html = get(site, f"{OVERVIEW}?model={quote(model)}", "outsider").text
            assert (allowed.run_id in html, "<i>" in html) == (is_listed, False)
            has_gap = '<p class="note"><b>' in html  # records that cannot be read, as an earlier test's, might match
            assert ("Nothing matches" in html) == (not is_listed and not has_gap)

        scene.bedrock.release()
        assert (denied.wait(), allowed.wait()) == ("success", "success")
        theirs = denied.task("triage").xcom("llm_run")
        forged = {"value": theirs | {"task": theirs["task"] | {"dag_id": "product_reviews"}}}
        xcom = f"/dags/product_reviews/dagRuns/{quote(allowed.run_id)}/taskInstances/summarise/xcomEntries/llm_run"
        cluster.api.call("PATCH", xcom, json=forged)
        costs = {row["dag_id"]: row["cost_usd"] for row in spend(work_dir=work_dir, by=["dag"])["rows"]}
        assert min(costs.values()) > 0

        frame.get_by_role("link", name="product_reviews").click()
        expect(frame.get_by_role("link", name="Show all DAGs")).to_be_visible()
        expect(frame.locator("#totals dd").first).to_have_text(dollars(costs["product_reviews"]))
        expect(frame.locator("#by-model td:first-child")).to_have_text(["bedrock:us.amazon.nova-pro-v1:0"])
        expect(frame.locator("#running")).to_contain_text("No LLM task is running")
        in_both_themes(page, frame, "overview")

        assert "support_tickets" not in get(site, OVERVIEW, "outsider").text
        queries = {"dag_id=support_tickets": 403, "days=-1": 422, "dag_id=%00": 422, "dag_id=../..": 200}
        assert {query: get(site, f"{OVERVIEW}?{query}", "outsider").status_code for query in queries} == queries
        assert get(site, OVERVIEW).status_code == 401


def test_a_bad_filter_or_address_gives_a_page_that_says_so(site, page):  # noqa: F811
    told = {
        f"{OVERVIEW}?days=14": (200, "14 days"),
        f"{OVERVIEW}?days=0": (422, "days must be a number of days"),
        f"{OVERVIEW}?days=<i>": (422, "days must be a number of days"),
        f"{OVERVIEW}?dag_id=no_such": (200, "Nothing matches this filter"),
        "/dags/product_reviews/run": (422, "run_id is missing"),
        "/dags/product_reviews/run?run_id=no_such": (404, "There is no such run"),
        "/dags/no_such/history": (404, "There is no such DAG"),
        "/no/such/page/at/all": (404, "There is no such page"),
    }
    for path, (status, words) in told.items():
        assert page.goto(f"{site}/llm{path}").status == status
        expect(page.locator("main")).to_contain_text(words)
    expect(page.locator(".empty")).to_have_css("text-align", "center")
    page.get_by_role("link", name="Open the overview").click()
    expect(page.locator("#totals")).to_be_visible()
    assert "You are not logged in" in get(site, OVERVIEW).text
    assert "You may not see this page" in get(site, "/dags/support_tickets/history", "outsider").text


def test_a_budget_has_a_bar_and_the_card_of_a_task_that_waits_names_it(cluster, site, page):  # noqa: F811
    with Scene(cluster) as scene:
        scene.conf["usd"] = 20
        scene.bedrock.respond = lambda call: "Fine"
        scene.bedrock.hold()
        run = scene.trigger("shared_budget")
        cluster.wait(lambda: scene.bedrock.jobs, "the first job")
        page.get_by_role("link", name="LLM", exact=True).click()
        frame = page.frame_locator("iframe[title=LLM]")
        expect(frame.locator("#budgets")).to_contain_text("$4.00 left of $20.00")
        in_both_themes(page, frame, "budget")
        frame.get_by_role("link", name=run.run_id).first.click()
        expect(frame.locator("main")).to_contain_text("of the budget 'support', which other runs have reserved")
        in_both_themes(page, frame, "budget-card")
        page.go_back()
        scene.bedrock.release()
        assert run.wait() == "success"
        expect(frame.locator("#budgets .legend")).to_have_text("$4.00 spent $0.00 reserved")
