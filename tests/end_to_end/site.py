"""Airflow's UI in a browser."""

import csv
import json
import os
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from airflow_provider_llm._demo.triage import TICKETS
from airflow_provider_llm.testing import Reply
from tests.servers.support import free_port, require, serving
from tests.tab import QUIET

PASSWORD = "only-for-tests"
HOSTILE = "<script>document.title = 'ran'</script><img src=x>"
PATIENCE_MS = 120_000


@pytest.fixture(scope="module")
def site(cluster):
    """A second web server on the shared Airflow, with passwords and under a path prefix."""
    port, passwords = free_port(), cluster.home / "passwords.json"
    url = f"http://127.0.0.1:{port}/team/airflow"
    passwords.write_text(json.dumps({"owner": PASSWORD, "outsider": PASSWORD}))
    environment = cluster.environment | {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "AIRFLOW__API__BASE_URL": f"{url}/",
        "AIRFLOW__CORE__AUTH_MANAGER": "tests.end_to_end.ui_auth.OutsiderIsDeniedTickets",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "false",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "owner:admin,outsider:viewer",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(passwords),
    }
    python = os.environ.get("LLM_AIRFLOW_PYTHON", sys.executable)
    command = [python, "-m", "airflow", "api-server", "--apps", "core", "--port", port]
    with serving(command, f"{url}/api/v2/version", environment):
        yield url


@pytest.fixture
def page(site):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1800, "height": 950})
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        page.goto(f"{site}/auth/login")
        page.locator("[name=username]").fill("owner")
        page.locator("[name=password]").fill(PASSWORD)
        page.locator("[type=submit]").click()
        page.wait_for_url(lambda url: "/auth/" not in url)
        yield page
        browser.close()


def get(site, path, user=None):
    with httpx.Client(base_url=site, trust_env=False, timeout=120) as client:
        if user:
            token = client.post("/auth/token", json={"username": user, "password": PASSWORD}).json()["access_token"]
            client.headers["Authorization"] = f"Bearer {token}"
        return client.get(f"/llm{path}")


def in_both_themes(page, tab, name):
    for theme, is_dark in (("dark", 1), ("light", 0)):
        page.emulate_media(color_scheme=theme)
        expect(tab.locator("html.dark")).to_have_count(is_dark)
        if folder := os.environ.get("LLM_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{name}-{theme}.png", animations="disabled")


def write_tickets(scene, count):
    known = list(csv.DictReader(TICKETS.read_text().splitlines()))
    rows = [{"text": f"#{4000 + n} {known[n % len(known)]['text']}"} for n in range(count)]
    (scene.folder / "tickets.jsonl").write_text("\n".join(map(json.dumps, rows)))
    replies = {row["text"]: known[n % len(known)]["expected"] for n, row in enumerate(rows)}
    replies[rows[9]["text"]] = HOSTILE
    for row in rows[450::61]:
        replies[row["text"]] = Reply(error=400, message="Input is too long for requested model.")
    scene.bedrock.respond = lambda call: replies[call.prompt]
