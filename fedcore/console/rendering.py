"""Fills the templates, escaping every value, and says what a browser may do with the result."""

import base64
import hashlib
import re
import secrets
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

from jinja2 import ChoiceLoader, Environment, PackageLoader, PrefixLoader, StrictUndefined
from markupsafe import Markup
from starlette.responses import HTMLResponse

from fedcore.report.notation import visible

REPORT_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"


def render(template: str, values: Mapping[str, object], status: int = 200, base: str = "") -> HTMLResponse:
    """Puts `base` before each address that starts with a slash. No text can pass for one: its quotes are escaped."""
    page = _environment().get_template(template)
    text = page.render(values, style=_style(), script=_script(), once=secrets.token_hex(8))
    text = re.sub(r'(?: href="| action="|"0; url=)(?=/)', lambda start: start[0] + base, text)
    return HTMLResponse(text.encode(errors="backslashreplace"), status)


def plain_page(status: int, title: str, text: str, *, base: str = "", onward: bool = False) -> HTMLResponse:
    """A page that says nothing of the console, so anyone may see it. With a session's `base` it links back."""
    return render("plain.html", {"title": title, "text": text, "back": bool(base), "onward": onward}, status, base)


@cache
def headers() -> dict[str, str]:
    """One style sheet and one script are allowed, by their hashes. The report's charts style their own lines."""
    policy = (
        f"default-src 'none'; script-src {_hash(_script())}; style-src {_hash(_style())}; "
        "style-src-attr 'unsafe-inline'; connect-src 'self'; img-src data:; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    )
    return {
        "content-security-policy": policy,
        "cache-control": "no-store",
        "cross-origin-resource-policy": "same-origin",
        "referrer-policy": "same-origin",  # Under no-referrer, browsers send a form's origin as "null".
        "x-content-type-options": "nosniff",
        "x-frame-options": "DENY",
    }


@cache
def _environment() -> Environment:
    report = PrefixLoader({"report": PackageLoader("fedcore.report")})
    return Environment(
        loader=ChoiceLoader([PackageLoader("fedcore.console"), report]),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )


@cache
def _style() -> Markup:
    return _asset("fedcore.report", "style.css") + _asset("fedcore.console", "console.css")


@cache
def _script() -> Markup:
    return _asset("fedcore.console", "live.js")


def _asset(package: str, name: str) -> Markup:
    return Markup(files(package).joinpath("templates", name).read_text(encoding="utf-8"))


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
