// Keeps a live page up to date. It changes only what differs, so focus, typed text and open sections stay.
"use strict";
const page = document.getElementById("page"), stale = document.getElementById("stale");

// A form matches only one that does the same, so a button never changes its meaning under the user's finger.
const key = node => node.nodeType !== Node.ELEMENT_NODE ? node.nodeName
  : [node.nodeName, ...["id", "name", "action"].map(name => node.getAttribute(name))].join();

function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches("textarea, input[name=once]") || old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name); else old.setAttribute(name, value);
  }
  const spare = new Map();
  for (const child of old.childNodes) {
    if (!spare.has(key(child))) spare.set(key(child), []);
    spare.get(key(child)).push(child);
  }
  const pairs = [...fresh.childNodes].map(child => [spare.get(key(child))?.shift(), child]);
  for (const unmatched of spare.values()) unmatched.forEach(child => child.remove());
  let next = old.firstChild;
  for (const [kept, child] of pairs) {
    if (kept) update(kept, child);
    // Moving an element takes its focus away, so its siblings move instead.
    if (kept && (kept === next || kept.contains(document.activeElement))) next = kept.nextSibling;
    else old.insertBefore(kept ?? child, next);
  }
}

async function refresh() {
  let problem = "";
  try {
    const response = await fetch(location.href, { headers: { "X-Live": "1" }, signal: AbortSignal.timeout(30000) });
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.status === 403) problem = "You are no longer signed in. Open the sign-in link again.";
    else if (!response.ok) problem = fresh.querySelector("main [role=alert]").textContent;
    else {
      update(page, fresh.getElementById("page"));
      document.title = fresh.title;
    }
  } catch {
    problem = "fedcore does not answer. It may have been stopped.";
  }
  const text = problem && `This page is out of date. ${problem}`;
  if (stale.textContent !== text) stale.textContent = text;
  stale.hidden = !problem;
}

(async () => {
  while (page.hasAttribute("data-live")) {
    await new Promise(resolve => setTimeout(resolve, 2000));
    if (!document.hidden) await refresh();
  }
})();
