"use strict";

const root = document.documentElement;

function followTheme() {
  const airflow = window.frameElement?.ownerDocument;
  if (!airflow) {
    root.classList.toggle("dark", matchMedia("(prefers-color-scheme: dark)").matches);
    return;
  }
  const copy = () => root.classList.toggle("dark", airflow.documentElement.classList.contains("dark"));
  new MutationObserver(copy).observe(airflow.documentElement, { attributeFilter: ["class"] });
  root.classList.add("framed");
  root.style.fontFamily = getComputedStyle(airflow.body).fontFamily;
  copy();
}

// What the reader opened or closed outlasts a refresh.
const chosen = new WeakSet();
document.addEventListener("click", (event) => {
  const details = event.target.closest("summary")?.parentElement;
  if (details) chosen.add(details);
});

// Nodes of one kind can stand in for each other. A row goes by its link, so that the focus stays on the same one.
function kindOf(node) {
  if (node.nodeType !== Node.ELEMENT_NODE) return node.nodeName;
  const link = node.matches("tr, li") ? node.querySelector("a") : node;
  const name = link?.matches("a") ? link.textContent : "";
  return `${node.nodeName} ${node.id || node.getAttribute("class")} ${node.id ? "" : name}`;
}

// Changes the page in place, since a node that is replaced or moved loses its focus and its scroll position.
function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.matches("details")) fresh.open = old.open || (fresh.open && !chosen.has(old));
  if (old.isEqualNode(fresh)) return;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);

  const spare = new Map(); // how many more of each kind the old page has left than the fresh one
  const tally = (node, step) => spare.set(kindOf(node), (spare.get(kindOf(node)) ?? 0) + step);
  for (const node of old.childNodes) tally(node, 1);
  for (const node of fresh.childNodes) tally(node, -1);
  let next = old.firstChild;
  const drop = () => {
    const gone = next;
    next = gone.nextSibling;
    tally(gone, -1);
    gone.remove();
  };
  const isSpare = (node) => node.nodeType !== Node.ELEMENT_NODE || spare.get(kindOf(node)) > 0;
  for (const node of [...fresh.childNodes]) {
    while (next && kindOf(next) !== kindOf(node) && isSpare(next)) drop();
    if (next && kindOf(next) === kindOf(node)) {
      patch(next, node);
      next = next.nextSibling;
    } else {
      tally(node, 1);
      old.insertBefore(node, next);
    }
  }
  while (next) drop();
}

const selecting = () => !getSelection().isCollapsed;
document.addEventListener("selectionchange", () => {
  document.getElementById("paused").hidden = !selecting();
});

async function fetched(address) {
  const response = await fetch(address, { signal: AbortSignal.timeout(60_000) });
  if (!response.ok) throw new Error(response.status === 401 ? "log in again" : `HTTP ${response.status}`);
  return response.text();
}

// A page on which nothing is under way is refreshed seldom, but at once if its DAG run is cleared.
const STEP_SECONDS = 3;
async function keepFresh() {
  const [stale, main] = [document.getElementById("stale"), document.querySelector("main")];
  let [waited, lastChange] = [0, ""];
  for (;;) {
    await new Promise((wake) => setTimeout(wake, STEP_SECONDS * 1000));
    waited += STEP_SECONDS;
    if (document.hidden || selecting()) continue;
    try {
      const { changed, refreshSeconds } = main.dataset;
      const change = changed && waited < refreshSeconds ? await fetched(changed + location.search) : lastChange;
      if (waited < refreshSeconds && change === lastChange) continue;
      const page = new DOMParser().parseFromString(await fetched(location.href), "text/html");
      if (selecting()) continue;
      patch(main, page.querySelector("main"));
      [waited, lastChange] = [0, change];
      stale.hidden = true;
    } catch (error) {
      waited = 0;
      stale.textContent = `This page could not be refreshed (${error.message}), so it may be out of date.`;
      stale.hidden = false;
    }
  }
}

followTheme();
document.addEventListener("DOMContentLoaded", keepFresh);
