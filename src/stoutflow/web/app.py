"""The page's addresses, and what every reply has in common."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from stoutflow.errors import InputError
from stoutflow.report import decisions as decided
from stoutflow.report.page import render
from stoutflow.run.review import Review, Snapshot
from stoutflow.state.store import CorruptStateError
from stoutflow.triage.decisions import Decision, Decisions
from stoutflow.web import changes, views
from stoutflow.web.guard import Access, guarded, matches
from stoutflow.web.views import Fields, Page

View = Callable[[Review, Snapshot, Fields], Page | str | Response]
_LARGEST_FORM = 64 << 10


def application(review: Review, access: Access) -> ASGIApp:
    def failed(heading: str, why: str, status: int) -> Response:
        context = {"version": "", "queue": None, "saved": None, "searched": ""}
        why = f"{why[:1].upper()}{why[1:]}."
        return HTMLResponse(
            render("web/failed.html", True, heading=heading, why=why, **context), status
        )

    def answer(view: View, fields: Fields) -> Response:
        try:
            snapshot = review.get_snapshot()
            result = view(review, snapshot, fields)
            if isinstance(result, str):
                return RedirectResponse(result, 303)
            return (
                result if isinstance(result, Response) else _page(result, snapshot, fields, access)
            )
        except CorruptStateError as error:
            return failed("The state cannot be read", str(error), 500)
        except InputError as error:
            return failed("That did not work", str(error), 400)

    async def get(view: View, request: Request) -> Response:
        return await run_in_threadpool(answer, view, dict(request.query_params))

    async def post(view: View, request: Request) -> Response:
        body = b""
        async for piece in request.stream():
            if len(body := body + piece) > _LARGEST_FORM:
                return failed("That did not work", "the form is too large", 413)
        fields = dict(parse_qsl(body.decode(errors="replace")))
        if not matches(fields.get("token", ""), access.token):
            return failed("Refused", "this form is not the page's own; load the page again", 403)
        return await run_in_threadpool(answer, view, fields)

    def unexpected(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return failed("No such page", "check the address", error.status_code)
        return failed("This page failed", "the terminal in which `serve` runs has the cause", 500)

    def route(path: str, how: Callable[[View, Request], Awaitable[Response]], view: View) -> Route:
        return Route(f"/{access.secret}/{path}", partial(how, view), methods=[how.__name__.upper()])

    pages = (views.finding, views.incident, views.export, views.host, views.site, views.decisions)
    routes = [
        route("", get, views.queue),
        *(route(view.__name__, get, view) for view in pages),
        *(route(view.__name__, post, view) for view in (changes.decide, changes.undo)),
        route("version", get, lambda _, snapshot, __: PlainTextResponse(snapshot.version)),
        route("allow.txt", get, partial(_rules, decided.allow_file)),
        route("labels.txt", get, partial(_rules, decided.label_rules)),
    ]
    handlers = dict.fromkeys((HTTPException, Exception), unexpected)
    return guarded(Starlette(routes=routes, exception_handlers=handlers), access)


def _page(page: Page, snapshot: Snapshot, fields: Fields, access: Access) -> Response:
    template, own = page
    shared = {"queue": snapshot.queue, "decisions": snapshot.decisions, "decided": decided}
    context = shared | {"now": time.time(), "searched": ""} | own
    if template == "export":  # it leaves the machine, so it holds neither secret
        disposition = {"Content-Disposition": 'attachment; filename="incident.html"'}
        return HTMLResponse(render("web/export.html", False, **context), headers=disposition)
    context |= _just_saved(snapshot.decisions, fields)
    context |= {"version": snapshot.version, "token": access.token}
    return HTMLResponse(render(f"web/{template}.html", True, **context))


def _just_saved(decisions: Decisions, fields: Fields) -> dict[str, Decision | None]:
    """The decision that led here, and any that was made on its finding in the meantime."""
    number, seen = (views.number(fields, key) for key in ("saved", "seen"))
    saved = next((d for d in decisions.standing.values() if d.number == number), None)
    since = (d for d in reversed(decisions.log) if seen < d.number < number)
    return {
        "saved": saved,
        "rival": saved and next((d for d in since if d.finding.id == saved.finding.id), None),
    }


def _rules(text: Callable[[Decisions], str], _: Review, snapshot: Snapshot, __: Fields) -> Response:
    return PlainTextResponse(
        text(snapshot.decisions), headers={"Content-Disposition": "attachment"}
    )
