"""The LLM tab in Chromium. Set LLM_SCREENSHOTS to a folder to keep pictures of it."""

import json
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from airflow_provider_llm._core.contract.words import dollars
from airflow_provider_llm.testing import Reply
from tests.end_to_end.scene import Scene
from tests.end_to_end.site import HOSTILE, get, in_both_themes, write_tickets
from tests.end_to_end.site import page as page
from tests.end_to_end.site import site as site
from tests.tab import Tab

pytestmark = [pytest.mark.slow, pytest.mark.sweep]


@pytest.fixture
def tickets(cluster):
    with Scene(cluster) as scene:
        scene.conf["work_dir"] = f"s3://{scene.bedrock.bucket}/work"
        yield scene


def open_tab(page, url):
    page.goto(url)
    page.locator("a[href*='/plugin/llm_']").click()  # the navigation has an "LLM" too
    return page.frame_locator("iframe[title=LLM]")


def test_watching_a_job_as_it_runs_and_afterwards(site, tickets, page):
    write_tickets(tickets, 400)
    assert tickets.trigger("support_tickets", "2025-03-01T00:00:00Z").wait() == "success"
    write_tickets(tickets, 1_200)
    tickets.bedrock.hold(answered=100)
    run = tickets.trigger("support_tickets", "2025-03-02T00:00:00Z")
    run_url = f"{site}/dags/support_tickets/runs/{quote(run.run_id)}"
    requested = []
    page.on("request", lambda request: request.frame.parent_frame and requested.append(request.url))

    tab = open_tab(page, f"{run_url}/tasks/triage")
    expect(tab.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "500")
    tickets.bedrock.hold(answered=500)
    expect(tab.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "900")
    expect(tab.locator("header .badge")).to_have_text("running")
    expect(tab.locator("dl")).to_contain_text("of $2.00")
    in_both_themes(page, tab, "running")

    tickets.bedrock.release()
    assert run.wait() == "success"
    expect(tab.locator(".failure summary")).to_contain_text("13 rows")
    expect(tab.get_by_role("cell", name=HOSTILE)).to_have_count(1)
    assert tab.locator("main script, main img").count() == 0

    tab = open_tab(page, run_url)
    expect(tab.locator("header .badge")).to_have_text("finished")
    in_both_themes(page, tab, "finished")

    assert {url.startswith(f"{site}/llm/") for url in requested} == {True}


def figure(tab, name):
    return tab.locator(f"dt:text-is('{name}') + dd")


def test_a_cancelled_job_its_rerun_and_their_failures_from_the_dags_chart(site, tickets, page):
    write_tickets(tickets, 300)
    answer = tickets.bedrock.respond
    too_long = Reply(error=400, message="Input is too long for requested model.")
    tickets.bedrock.respond = lambda call: too_long if call.prompt >= "#4240" else answer(call)
    tickets.bedrock.hold(answered=53)
    run = tickets.trigger("support_tickets", "2025-03-03T00:00:00Z")
    task, task_url = run.task("triage"), f"{site}/dags/support_tickets/runs/{quote(run.run_id)}/tasks/triage"
    tab = open_tab(page, task_url)
    expect(tab.locator(".progress")).to_contain_text("53 of 300 rows done")
    task.mark_failed()
    expect(tab.locator("main")).to_contain_text("The job was cancelled, and its answers are kept.")
    expect(tab.locator("td .badge")).to_have_text("cancelled")
    expect(tab.locator("main")).not_to_contain_text("under way")
    in_both_themes(page, tab, "cancelled")

    tickets.bedrock.release()
    for try_number in (2, 3):
        task.clear()
        run.cluster.wait(lambda n=try_number: (task.try_number, task.state) == (n, "success"), "the next try")
    tab = open_tab(page, task_url)
    cost = dollars(task.xcom("receipt")["run_cost_usd"])
    expect(figure(tab, "Cost of this try")).to_have_text("$0.00")
    expect(figure(tab, "Cost of all tries")).to_contain_text(cost)
    expect(figure(tab, "Failed")).to_have_text("60")
    in_both_themes(page, tab, "rerun")

    tab = open_tab(page, f"{site}/dags/support_tickets")
    expect(tab.get_by_role("row").filter(has_text=run.run_id)).to_contain_text(cost)
    in_both_themes(page, tab, "history")
    outer = page.url
    tab.locator(".cost_usd a").filter(has_text=run.run_id).click()
    expect(tab.get_by_role("heading", name=run.run_id)).to_be_visible()
    tab.get_by_role("link", name="See all 60 rows").click()
    for shown in ("1 to 25 of 60", "26 to 50 of 60"):
        expect(tab.locator("nav")).to_contain_text(shown)
        tab.get_by_role("link", name="Next").click()
    expect(tab.locator("tr")).to_have_count(11)
    expect(tab.locator("main")).to_contain_text(f"Every failed row is in {tickets.folder}/out")
    in_both_themes(page, tab, "failures")
    for link in ("Back", "All runs", run.run_id):
        tab.locator("header, table").get_by_role("link", name=link).click()
    expect(figure(tab, "Failed")).to_have_text("60")
    assert page.url == outer


def test_a_run_shows_its_tasks_in_order_whatever_became_of_them(site, tickets):
    write_tickets(tickets, 100)
    tickets.bedrock.hold()
    run = tickets.trigger("tab_steps")
    run.task("wait").wait_for("deferred")
    run.task("broken").wait_for("failed")
    whole, create = (
        Tab(get(site, f"/dags/tab_steps/{address}run_id={quote(run.run_id)}", "owner").text)
        for address in ("run?", "task?task_id=create&")
    )
    run.mark_failed()
    assert (whole.states, create.states) == (["estimated", "running", "failed"], ["running"])
    assert ("Estimate only" in whole.text, "absent.csv" in whole.text, whole["Total rows"]) == (True, True, "100")


def test_each_of_three_tasks_is_cleared_alone_with_the_tab_open(site, tickets, page):
    write_tickets(tickets, 300)
    run = tickets.trigger("tab_apart")
    assert run.wait() == "success"
    tab = open_tab(page, f"{site}/dags/tab_apart/runs/{quote(run.run_id)}")
    expect(figure(tab, "Requests sent")).to_have_text("300")
    for name, said in (
        ("results", "Try 2 of results found every row done"),
        ("wait", "Try 2 of wait found every row done"),
        ("create", "The table is that of an earlier try"),
    ):
        tab.locator("summary").last.focus()
        with page.expect_response(lambda response: "/run?" in response.url):
            run.task(name).clear()
        expect(tab.locator("main")).to_contain_text(said)
        expect(figure(tab, "Cost of this try")).to_have_text("$0.00")
        expect(tab.locator("summary", has_text="Sample answers")).to_be_focused()
        in_both_themes(page, tab, f"cleared-{name}")
        assert run.wait() == "success"
    tab = open_tab(page, f"{site}/dags/tab_apart")
    expect(tab.get_by_role("row").filter(has_text=run.run_id).get_by_role("cell").nth(5)).to_have_text("0%")


def test_tasks_that_fail_before_they_begin_say_so(site, tickets):
    run = tickets.trigger("tab_broken")
    assert run.wait() == "failed"
    reasons = {"template": "absent", "shape": "The template in model could not be rendered", "unbuilt": "Its log says"}
    for name, reason in reasons.items():
        shown = Tab(get(site, f"/dags/tab_broken/task?task_id={name}&run_id={quote(run.run_id)}", "owner").text)
        assert (shown.states, reason in shown.text) == (["failed"], True), shown.text
    assert "were deleted" not in get(site, "/all/dags/overview?dag_id=tab_broken", "owner").text


def test_a_deferred_task_with_groups_shows_every_level(site, tickets, page):
    rows = [{"shop": "north" if n > 2 else "south", "text": f"Ticket {n}: {'so slow ' * 9}"} for n in range(600)]
    (tickets.folder / "tickets.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tickets.bedrock.respond = lambda call: "Speed."
    tickets.bedrock.hold(answered=40)
    run = tickets.trigger("tab_groups")
    run.task("themes").wait_for("deferred")
    tab = open_tab(page, f"{site}/dags/tab_groups/runs/{quote(run.run_id)}/tasks/themes")
    expect(tab.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "40")
    expect(tab.locator(".progress")).to_contain_text("parts of this level done")
    in_both_themes(page, tab, "level")

    tickets.bedrock.release()
    assert run.wait() == "success"
    receipt = run.task("themes").xcom("receipt")
    expect(tab.locator("header .badge")).to_have_text("finished")
    expect(figure(tab, "Requests sent")).to_have_text(str(tickets.bedrock.bill.total))
    expect(figure(tab, "Cost")).to_contain_text(dollars(receipt["cost_usd"]))
    expect(tab.locator("table").first.locator("tr")).to_have_count(1 + len(receipt["stages"]))
    assert "_llm_" not in tab.locator("main").inner_html()
    in_both_themes(page, tab, "levels")


def test_a_mapped_task_shows_its_own_rows(site, tickets, page):
    run = tickets.trigger("tab_mapped")
    assert run.wait() == "success"
    tab = open_tab(page, f"{site}/dags/tab_mapped/runs/{quote(run.run_id)}/tasks/triage/mapped/1")
    expect(tab.locator("h2")).to_have_text(["triage [1]"])
    expect(tab.get_by_role("cell", name="echo: second")).to_be_visible()
    assert get(site, f"/dags/tab_mapped/run?run_id={quote(run.run_id)}", "owner").text.count("<h2>") == 2


def test_an_evaluation_shows_its_report_and_the_dag_its_drift(site, tickets, page):
    def write(labels):
        rows = [{"text": f"{HOSTILE} {n} {label}", "label": label} for n, label in enumerate(labels * 30)]
        (tickets.folder / "tickets.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def respond(call):
        return json.dumps({"label": "billing" if "Quick" in call.prompt else call.prompt.split()[-1]})

    tickets.bedrock.respond = respond
    write(["billing", "billing", "technical", "shipping"])
    tickets.bedrock.hold()
    run = tickets.trigger("tab_evaluated", "2025-03-01T00:00:00Z")
    tab = open_tab(page, f"{site}/dags/tab_evaluated/runs/{quote(run.run_id)}/tasks/evaluate")
    expect(tab.locator("h2")).to_have_count(2)
    expect(tab.get_by_role("heading", name="evaluate: hasty")).to_be_visible()
    tickets.bedrock.release()
    expect(tab.locator(".r-finding")).to_contain_text("plain is the most accurate")
    expect(tab.locator(".r-finding")).to_have_css("border-left-width", "4px")
    expect(tab.get_by_role("cell", name=HOSTILE)).to_have_count(60)
    assert tab.locator("main script, main img").count() == 0
    in_both_themes(page, tab, "evaluation")
    assert run.wait() == "success"

    write(["billing", "shipping", "shipping", "shipping"])
    assert tickets.trigger("tab_evaluated", "2025-03-02T00:00:00Z").wait() == "success"
    tab = open_tab(page, f"{site}/dags/tab_evaluated")
    expect(tab.locator(".drifts")).to_contain_text("shipping, from 25% to 75%")
    in_both_themes(page, tab, "drift")


@pytest.fixture
def mapped_run(tickets):
    run = tickets.trigger("tab_mapped")
    assert run.wait() == "success"
    return quote(run.run_id)


def test_every_route_needs_a_login_and_data_needs_the_dag(site, mapped_run):
    from airflow_provider_llm._ui.app import app
    from airflow_provider_llm._ui.overview import router

    # Newer versions of FastAPI list an included router in place of its routes.
    routes = {route.path: route for route in (*app.routes, *router.routes) if hasattr(route, "path")}
    assert len(app.routes) == len(routes) == 7
    for route in routes.values():
        path, other_dag = (
            route.path.format(name="tab.js", dag_id=dag_id) + f"?run_id={mapped_run}&task_id=triage"
            for dag_id in ("support_tickets", "tab_mapped")
        )
        assert get(site, path).status_code == 401
        assert get(site, path, "outsider").status_code == (403 if "{dag_id}" in route.path else 200)
        allowed = get(site, other_dag, "outsider")
        assert allowed.status_code == 200
        assert "default-src 'none'" in allowed.headers["Content-Security-Policy"]
    for path in ("/docs", "/redoc", "/openapi.json", "/assets/app.py"):
        assert get(site, path, "owner").status_code == 404


def test_a_task_that_has_not_run_says_so(site, mapped_run):
    path = f"/dags/tab_mapped/task?run_id={mapped_run}&task_id=other&map_index={{MAP_INDEX}}"
    assert "This task has not run a model" in get(site, path, "owner").text
