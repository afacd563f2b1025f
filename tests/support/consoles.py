"""Talks to a console over HTTP, as a browser would or as it must not."""

import re
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPMessage
from urllib.parse import urlencode, urlsplit

from tests.support.browser import OVERFLOWING


@dataclass(frozen=True)
class Reply:
    status: int
    headers: HTTPMessage
    text: str


class Visitor:
    """Signed in by the link. A header given as None is left out. Addresses are without the session's base."""

    def __init__(self, link, host=None):
        parts = urlsplit(link)
        self.port, host = parts.port, host or parts.netloc
        self.headers = {"Host": host, "Origin": f"http://{host}"}
        self.base = ""
        self.welcome = self.get(f"{parts.path}?{parts.query}", Origin=None)
        self.base = self.welcome.headers["location"].removesuffix("/")
        self.headers["Cookie"] = self.welcome.headers["set-cookie"].partition(";")[0]

    def get(self, path, **headers):
        return self.request("GET", path, None, headers)

    def post(self, path, fields=(), **headers):
        kind = {"Content-Type": "application/x-www-form-urlencoded"}
        return self.request("POST", path, urlencode(fields), kind | headers)

    def request(self, method, path, body, headers):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            sent = {name: value for name, value in (self.headers | headers).items() if value is not None}
            connection.request(method, self.base + path, body, sent)
            reply = connection.getresponse()
            text = reply.read().decode()
            if self.base:
                assert all(each.startswith(self.base) for each in re.findall(r'(?:href|action)="(/[^"]*)', text))
                text = text.replace(self.base, "")
                if to := reply.headers["location"]:
                    assert to.startswith(self.base)
                    reply.headers.replace_header("location", to.removeprefix(self.base))
            return Reply(reply.status, reply.headers, text)
        finally:
            connection.close()


def assert_strangers_get_nothing(console, link, parts, fields=()):
    """Tries every route, with `parts` for its braces. A refusal must be the same as for an address that has no page."""
    visitor = Visitor(link)
    name = visitor.headers["Cookie"].partition("=")[0]
    strangers = [
        {"Cookie": None},
        {"Cookie": f"{name}=guessed"},
        {"Cookie": f"{name}={link.partition('key=')[2]}"},
        {"Origin": "http://elsewhere.example"},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{visitor.port + 1}"},
        {"Origin": None, "Sec-Fetch-Site": "cross-site"},
        {"Origin": None, "Sec-Fetch-Site": "same-site"},
        {"Host": f"rebound.example:{visitor.port}", "Origin": f"http://rebound.example:{visitor.port}"},
        {"Host": "localhost.rebound.example", "Origin": "http://localhost.rebound.example"},
    ]
    paths = [re.sub(r"\{(\w+)[^}]*\}", lambda part: parts[part[1]], route.path) for route in console.routes]
    assert paths
    for headers in strangers:
        refusal = visitor.get("/no-such-page", **headers)
        for path in [*paths, "/sign-out"]:
            for reply in (visitor.get(path, **headers), visitor.post(path, fields, **headers)):
                assert (reply.status, reply.text) == (403, refusal.text), (path, headers)
                assert "set-cookie" not in reply.headers
    assert {visitor.post(path, fields, Origin=None).status for path in paths} == {403}
    assert visitor.get("/").status == 200


def base_of(tab):
    """The start of each address in the browser's session."""
    return "/".join(tab.evaluate("location.href").split("/")[:4])


def look(tab, folder, name):
    """Checks the page at both widths, and leaves pictures of it for a person."""
    for width in (320, 1280):
        tab.resize(width)
        assert tab.evaluate(OVERFLOWING) == [] and tab.evaluate("document.documentElement.scrollWidth") <= width
        tab.screenshot(folder / f"{name}-{width}.png")
    assert [each for each in tab.heard("Log.entryAdded") if each["entry"]["source"] != "network"] == []
    requests = (event["request"]["url"] for event in tab.heard("Network.requestWillBeSent"))
    assert all(url.startswith(("http://127.0.0.1:", "data:")) for url in requests)
