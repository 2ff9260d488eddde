"""Who may use the studio. Listening on localhost is not enough: any web page can send requests there."""

import socket
from collections.abc import Collection
from ipaddress import ip_address
from secrets import compare_digest
from urllib.parse import quote, unquote, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from yue2_base import InputError

COOKIE, SHORTEST_TOKEN = "yue2_studio_token", 16
HEADERS = {
    "Cache-Control": "no-cache",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
POLICY = {"Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; media-src 'self' blob:"}


def check_access(host: str, token: str | None, names: Collection[str]) -> None:
    if token is not None and not (len(token) >= SHORTEST_TOKEN and token.isascii() and token.isprintable()):
        raise InputError(f"the token must have at least {SHORTEST_TOKEN} characters, all in ASCII")
    if token is None and (names or not _is_local(host)):
        raise InputError("listening beyond localhost requires a token; set YUE2_STUDIO_TOKEN, or give --token")


class Guard:
    """With a token, the studio also answers to its addresses, to the machine's name, and to `names`."""

    def __init__(self, app: ASGIApp, token: str | None, names: Collection[str]) -> None:
        self.app, self.token = app, token
        self.names = {name.lower() for name in (*names, socket.gethostname())}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The API's documentation starts from an inline script.
                MutableHeaders(scope=message).update(HEADERS if scope["path"] == "/docs" else HEADERS | POLICY)
            await send(message)

        answer = self._answer(Request(scope)) if scope["type"] == "http" else None
        await (answer or self.app)(scope, receive, send_with_headers)

    def _answer(self, request: Request) -> Response | None:
        """None lets the request through."""
        headers, is_page = request.headers, request.scope["path"] == "/" and request.method == "GET"
        if not self._is_known(host := headers.get("host", "")):
            return _refusal(400, "the Host header is unknown; start the studio with --allow-host for that name")
        is_link = is_page and headers.get("sec-fetch-dest") == "document"
        is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_link
        if is_foreign or headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return _refusal(403, "requests from other web origins are refused")
        if self.token is None:
            return None
        if is_page and self._is_token(request.query_params.get("token", "")):
            signed_in = RedirectResponse("/")  # Which takes the token out of the address bar.
            signed_in.set_cookie(COOKIE, quote(self.token), httponly=True, secure=request.scope["scheme"] == "https")
            return signed_in
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        if self._is_token(bearer if scheme.lower() == "bearer" else unquote(request.cookies.get(COOKIE, ""))):
            return None
        return _refusal(401, "open /?token=TOKEN, or send the header Authorization: Bearer TOKEN")

    def _is_known(self, host: str) -> bool:
        """A stranger's name can be made to lead here, and their page would then count as ours. An address cannot."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return _is_local(name) or (self.token is not None and (name in self.names or bool(ip_address(name))))
        except ValueError:
            return False

    def _is_token(self, given: str) -> bool:
        return given.isascii() and compare_digest(given, self.token or "")


def _is_local(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _refusal(status: int, cause: str) -> Response:
    return JSONResponse({"detail": cause}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
