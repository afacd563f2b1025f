"""Stands before every route: checks each request's host, origin, session and size."""

import re

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedcore.console import rendering
from fedcore.console.rendering import plain_page
from fedcore.console.sessions import LIFETIME, Sessions

SIGN_IN, SIGN_OUT = "/sign-in", "/sign-out"
LARGEST_BODY = 2 << 20

# Any port, since a tunnel's near end may have another. No other name, since its owner could point it at this machine.
_HOST = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::([0-9]{1,5}))?")
_HOW = "Open the sign-in link that fedcore printed when it started. The link changes at each start."


class Guard:
    def __init__(self, app: ASGIApp, sessions: Sessions) -> None:
        self._app, self._sessions = app, sessions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                present = MutableHeaders(scope=message)
                for name, value in rendering.headers().items():
                    present.setdefault(name, value)
            await send(message)

        request, body = Request(scope, receive), bytearray()
        if answer := self._answer(request):
            return await answer(scope, receive, send_with_headers)
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > LARGEST_BODY:
                    text = f"A form may hold {LARGEST_BODY >> 20} MB at most. Nothing was changed."
                    refusal = plain_page(413, "That is too large", text, base=scope["session"].base)
                    return await refusal(scope, receive, send_with_headers)
        except ClientDisconnect:
            return None

        async def replay() -> Message:
            return {"type": "http.request", "body": bytes(body)}

        return await self._app(scope, replay, send_with_headers)

    def _answer(self, request: Request) -> Response | None:
        """None lets the request through, with its session's base taken off its path."""
        if not (host := _HOST.fullmatch(request.headers.get("host", ""))):
            return plain_page(403, "Wrong address", "This page answers only at 127.0.0.1 or localhost.")
        name, path = f"fedcore-{host[1] or 80}", request.scope["path"]
        reads, origin = request.method in ("GET", "HEAD"), request.headers.get("origin")
        from_elsewhere = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        is_foreign = origin != f"http://{host[0]}" and not (reads and origin is None)
        if path == SIGN_IN and reads and not is_foreign:
            return self._sign_in(request.query_params.get("key", ""), name, from_elsewhere)
        if is_foreign or from_elsewhere:
            return plain_page(403, "Refused", "This request came from another site. Nothing was changed.")
        cookie, base = request.cookies.get(name, ""), "/".join(path.split("/")[:2])
        if (session := self._sessions.find(cookie, base)) is None:
            return plain_page(403, "You are not signed in", _HOW)
        path = path.removeprefix(base) or "/"
        if path == SIGN_OUT and not reads:
            self._sessions.sign_out(cookie)
            (farewell := plain_page(200, "You are signed out", _HOW)).delete_cookie(name, base)
            return farewell
        request.scope.update(session=session, path=path)
        return None

    def _sign_in(self, key: str, name: str, from_elsewhere: bool) -> Response:
        if (signed_in := self._sessions.sign_in(key)) is None:
            return plain_page(403, "This link does not work", _HOW)
        cookie, base = signed_in[0], signed_in[1].base
        # A redirect would still count as coming from the site where the link was clicked, and carry no cookie.
        answer = (
            plain_page(200, "Signed in", "", base=base, onward=True)
            if from_elsewhere
            else RedirectResponse(f"{base}/", 303)
        )
        answer.set_cookie(name, cookie, max_age=LIFETIME, path=base, httponly=True, samesite="strict")
        return answer
