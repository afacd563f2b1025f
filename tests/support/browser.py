"""Drives a headless Chromium through its DevTools pipe, which needs no port and no driver."""

import base64
import json
import os
import select
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
PATIENCE = 60

needs_chromium = pytest.mark.skipif(
    not CHROMIUM or os.name != "posix", reason="needs Chromium on PATH, on a POSIX system"
)

# On a screen a table may scroll within its own frame. On paper nothing may.
OVERFLOWING = """[...document.querySelectorAll("main *")].filter(element => {
    const box = element.getBoundingClientRect(), frame = element.parentElement.closest(".scroll");
    const scrolls = frame && getComputedStyle(frame).overflowX == "auto";
    return !scrolls && (box.left < -1 || box.right > document.documentElement.clientWidth + 1);
}).map(element => element.outerHTML.slice(0, 80))"""

_FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--hide-scrollbars",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Chromium reads commands from descriptor 3 and answers on 4.
_LAUNCH = "import os, sys; os.dup2(0, 3); os.dup2(1, 4); os.dup2(2, 1); os.execv(sys.argv[1], sys.argv[1:])"


class Tab:
    def __init__(self, process):
        self._process, self._unread, self._calls, self._session = process, b"", 0, {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self._calls += 1
        command = {"id": self._calls, "method": method, "params": params} | self._session
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != self._calls:
            pass
        assert "error" not in message, message
        return message["result"]

    def open(self, place, width=1280, media="screen"):
        """`place` is a file's path, or an address on 127.0.0.1."""
        self.resize(width)
        self.call("Emulation.setEmulatedMedia", media=media)
        with self.loading():
            self.call("Page.navigate", url=place if isinstance(place, str) else place.resolve().as_uri())

    def resize(self, width):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)

    @contextmanager
    def loading(self):
        """Waits for the page that the block leads to."""
        self.events.clear()
        yield
        while not self.heard("Page.loadEventFired"):
            self._receive()

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer["exceptionDetails"]
        return answer["result"].get("value")

    def text(self, selector="body"):
        return self.evaluate(f"document.querySelector({json.dumps(selector)}).innerText")

    def wait_for(self, text, selector="body"):
        """Until a live page shows the text, without loading it again."""
        shown = f"document.querySelector({json.dumps(selector)})?.innerText.includes({json.dumps(text)})"
        found = self.evaluate(f"""(async () => {{
            for (let n = 0; n < {PATIENCE * 9} && !{shown}; n++) await new Promise(go => setTimeout(go, 100));
            return {shown};
        }})()""")
        assert found, f"{text!r} is not in:\n{self.text()}"

    def press(self, label, within="body"):
        """Presses Enter on the link, button or summary with that text, and waits for the page that it leads to."""
        kind = self.evaluate(f"""(() => {{
            const all = [...document.querySelector({json.dumps(within)}).querySelectorAll("a, button, summary")];
            const control = all.find(each => each.checkVisibility() && each.innerText.trim() == {json.dumps(label)});
            control?.focus();
            return control == document.activeElement && control.tagName;
        }})()""")
        assert kind, f"No {label!r} to press in:\n{self.text(within)}"
        with nullcontext() if kind == "SUMMARY" else self.loading():
            self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", windowsVirtualKeyCode=13, text="\r")

    def type(self, selector, text):
        self.evaluate(f"(it => {{ it.focus(); it.select(); }})(document.querySelector({json.dumps(selector)}))")
        self.call("Input.insertText", text=text)

    def choose_file(self, selector, path):
        field = self.call("Runtime.evaluate", expression=f"document.querySelector({json.dumps(selector)})")["result"]
        self.call("DOM.setFileInputFiles", files=[str(path)], objectId=field["objectId"])

    def screenshot(self, path):
        size = self.call("Page.getLayoutMetrics")["cssContentSize"]
        picture = self.call("Page.captureScreenshot", captureBeyondViewport=True, clip=size | {"scale": 1})
        path.write_bytes(base64.b64decode(picture["data"]))

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], PATIENCE)[0], "Chromium does not answer."
            chunk = os.read(self._process.stdout.fileno(), 1 << 20)
            assert chunk, "Chromium has ended."
            self._unread += chunk
        text, _, self._unread = self._unread.partition(b"\0")
        self.events.append(json.loads(text))
        return self.events[-1]


@contextmanager
def browser(profile):
    # Chromium refuses to start as root with its sandbox on.
    flags = [*_FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", _LAUNCH, CHROMIUM, *flags], **pipes) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()
