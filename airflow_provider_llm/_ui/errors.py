"""A page for each request that cannot be answered. It repeats nothing that the address held."""

from __future__ import annotations

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException

from airflow_provider_llm._ui.rendering import HEADERS, render

_REFUSALS = {
    401: ("You are not logged in", "Log in to Airflow, and open this page again."),
    403: ("You may not see this page", "It needs a valid login, with permission to read the DAG and its XComs."),
    404: ("There is no such page", "Check the address."),
}
_EXPECTED = {
    "days": "a number of days from 1 to 9999, or all",
    "from_history": "0 or 1",
    "page": "a whole number from 1",
    "reason": "a whole number from 1",
}


class Absent(HTTPException):
    """An address that is well formed, and names something that Airflow does not have."""

    def __init__(self, what: str) -> None:
        super().__init__(404, f"There is no such {what}")


def refused(request: Request, error: HTTPException) -> HTMLResponse:
    title, advice = _REFUSALS.get(error.status_code, ("This request cannot be answered", "Check the address."))
    if isinstance(error, Absent):
        title, advice = error.detail, "It was deleted, or the address has a mistake."
    return _page(request, error.status_code, title, advice)


def malformed(request: Request, error: RequestValidationError) -> HTMLResponse:
    faults = {str(each["loc"][-1]): each["type"] for each in error.errors()}
    advice = " ".join(
        f"{name} is missing." if kind == "missing" else f"{name} must be {_EXPECTED.get(name, 'a name')}."
        for name, kind in faults.items()
    )
    return _page(request, 422, "This address has a mistake", advice)


def _page(request: Request, status: int, title: str, advice: str) -> HTMLResponse:
    root = request.scope.get("root_path", "")  # a wrong address can have any depth
    html = render("error.html", title=title, advice=advice, root=root, busy=False, refresh_seconds=86_400)
    return HTMLResponse(html, status, HEADERS)
