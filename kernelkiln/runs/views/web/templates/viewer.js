"use strict";
// Shows the view that the address names. Views arrive as escaped HTML; nothing here builds markup from a run's text.

const POLL_MS = 1500;
// The server answers a version request at once, but a view may wait up to a minute for the run's writer.
const VERSION_TIMEOUT_MS = 5000;
const VIEW_TIMEOUT_MS = 90000;
const STATES = {
  live: "Following the run",
  idle: "Not running",
  paused: "Paused while you select",
  gone: "Server gone",
  replaced: "Server gone",
  unreadable: "Cannot read the run",
};
const ERROR_MESSAGES = {
  gone: "The server does not answer. If it has stopped, start it again and open the address that it prints.",
  replaced: "Another server now has this port. To see its run, open the address that it printed.",
  unreadable: "The server cannot read the run.",
};
// Matches a link to a line of a kernel's code, such as attempt-3/kernel.cu:12.
const LINE_LINK = /^(attempt-\d+)\/(.+):(\d+)$/;
const main = document.querySelector("main");
const state = document.getElementById("state");
const errorBanner = document.getElementById("error-banner");
const isLive = Boolean(document.body.dataset.version);
const packed = new Map([...document.querySelectorAll("[data-view]")].map((view) => [decode(view.dataset.view), view]));
const firstView = main.innerHTML;
const collator = new Intl.Collator(undefined, { numeric: true });
// Holds each view's sorting, filters and open tab, which survive an update or a visit to another view.
const viewSettings = new Map();
// Holds the scroll position of each entry in the browser's history, for Back and Forward.
const scrollPositions = new Map();
let version = document.body.dataset.version;
let shown = { key: "overview", html: firstView, visit: currentVisit() };
let latestRequest = 0;
let isUpdating = false;
let lastUpdated = new Date();

function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

const all = (selector, within = main) => [...within.querySelectorAll(selector)];

function parseAddress() {
  const address = decode(location.hash.slice(1)) || document.body.dataset.start || "overview";
  const [, key = address, file, line] = LINE_LINK.exec(address) ?? [];
  return { key, file, line };
}

// Identifies the current history entry. A followed link has no state yet; Back and Forward restore one.
function currentVisit() {
  if (!history.state) history.replaceState({ visit: Math.random() }, "");
  return history.state.visit;
}

function currentSettings() {
  if (!viewSettings.has(shown.key)) viewSettings.set(shown.key, { fields: {} });
  return viewSettings.get(shown.key);
}

async function request(route, timeout) {
  const response = await fetch(route, { signal: AbortSignal.timeout(timeout) });
  if (!response.headers.has("Kernelkiln-Token-Accepted")) throw Object.assign(new Error(), { state: "replaced" });
  if (!response.ok) throw Object.assign(new Error(), { state: "unreadable", detail: await response.text() });
  return response.text();
}

async function load(key) {
  if (isLive) return request(`view/${encodeURIComponent(key)}`, VIEW_TIMEOUT_MS);
  if (key === "overview") return firstView;
  const bytes = Uint8Array.from(atob((packed.get(key) ?? packed.get("absent")).textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

async function show() {
  const [{ key }, visit, requestId] = [parseAddress(), currentVisit(), ++latestRequest];
  const html = await load(key);
  if (requestId !== latestRequest) return;
  const [before, top] = [shown, scrollY];
  shown = { key, html, visit };
  if (key !== before.key || html !== before.html) render(key === before.key);
  scrollPositions.set(before.visit, top);
  if (scrollPositions.has(visit)) scrollTo(0, scrollPositions.get(visit));
  else goToStart();
}

function render(isUpdate) {
  const focused = document.activeElement;
  const identity = isUpdate && main.contains(focused) && identityOf(focused);
  const indexAmongMatches = identity && withIdentity(identity).indexOf(focused);
  const scrolls = isUpdate ? all(".scroll").map((box) => [box.scrollLeft, box.scrollTop]) : [];
  main.innerHTML = shown.html;
  applySettings();
  all(".scroll").forEach((box, index) => box.scrollTo(...(scrolls[index] ?? initialScroll(box))));
  if (!isUpdate) {
    main.focus({ preventScroll: true });
  } else if (identity) {
    const successor = withIdentity(identity)[indexAmongMatches] ?? main;
    successor.focus({ preventScroll: true });
    if (successor.type === "search") successor.setSelectionRange(focused.selectionStart, focused.selectionEnd);
  }
  document.title = `${main.querySelector("h1").textContent} · ${document.body.dataset.name} · kernelkiln`;
}

// Returns a key for a control that stays the same when rows are added and numbers change.
function identityOf(control) {
  const card = control.closest("section")?.querySelector("h2")?.firstChild.textContent;
  const label = control.matches("th button") && control.textContent;
  return `${card} ${control.tagName} ${control.id || control.download || control.getAttribute("href") || label}`;
}

const withIdentity = (identity) =>
  all("a, button, input, select, [tabindex]").filter((control) => identityOf(control) === identity);

// Scrolls to the top of the view, or to the line of code that the address names.
function goToStart() {
  const { file, line } = parseAddress();
  const tab = file && document.getElementById(`tab-${file}`);
  if (!tab) return scrollTo(0, 0);
  currentSettings().tab = tab.id;
  openTab(tab);
  const code = main.querySelector("[role=tabpanel]:not([hidden]) .scroll");
  code.focus({ preventScroll: true });
  (all(".line", code)[line - 1] ?? code).scrollIntoView({ block: "center", inline: "start" });
}

// Returns a box's first scroll position, so that a large lineage tree opens at its winner.
function initialScroll(box) {
  const [node, frame] = [box.querySelector(".node.winner")?.getBoundingClientRect(), box.getBoundingClientRect()];
  return node ? [node.right - frame.right + node.width / 2, node.bottom - frame.bottom + 3 * node.height] : [0, 0];
}

function applySettings() {
  const { fields, order, tab } = currentSettings();
  for (const field of all(".filters [id]")) field.value = fields[field.id] ?? "";
  all(".filters").forEach(filter);
  const table = main.querySelector(".sortable");
  if (order && table?.tHead.rows[0].cells[order.column]) sort(table, order);
  if (tab && document.getElementById(tab)) openTab(document.getElementById(tab));
}

function filter(controls) {
  const words = controls.querySelector("input").value.toLowerCase().split(/\s+/);
  const kind = controls.querySelector("select").value;
  const rows = all("tbody tr", controls.closest("section"));
  for (const row of rows) {
    const text = row.textContent.toLowerCase();
    row.hidden = !((!kind || row.dataset.kind.split(" ").includes(kind)) && words.every((word) => text.includes(word)));
  }
  const count = rows.filter((row) => !row.hidden).length;
  controls.querySelector("output").textContent = count < rows.length ? `${count} of ${rows.length}` : "";
  controls.closest("section").querySelector(".no-match").hidden = count > 0 || !rows.length;
}

// Cells without a value go last, whichever way it sorts.
function sort(table, { column, sign }) {
  const keyed = [...table.tBodies[0].rows].map((row) => {
    const { dataset, textContent } = row.cells[column];
    return { row, value: dataset.value === undefined ? textContent.trim() : dataset.value && Number(dataset.value) };
  });
  const compare = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));
  const valued = keyed.filter(({ value }) => value !== "").sort((a, b) => sign * compare(a.value, b.value));
  table.tBodies[0].append(...[...valued, ...keyed.filter(({ value }) => value === "")].map(({ row }) => row));
  for (const header of table.tHead.rows[0].cells) header.removeAttribute("aria-sort");
  table.tHead.rows[0].cells[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
}

function openTab(opened) {
  const panels = all("[role=tabpanel]");
  all("[role=tab]").forEach((tab, index) => {
    tab.setAttribute("aria-selected", tab === opened);
    panels[index].hidden = tab !== opened;
  });
}

async function copy(button) {
  const command = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(command);
  }
}

function setState(name, detail = "") {
  if (state.className === name) return;
  [state.className, state.textContent] = [name, STATES[name]];
  const age = `The figures here are old, from ${lastUpdated.toLocaleTimeString()}.`;
  errorBanner.hidden = !ERROR_MESSAGES[name];
  errorBanner.textContent = errorBanner.hidden ? "" : [ERROR_MESSAGES[name], detail, age].filter(Boolean).join(" ");
}

function fail(error) {
  version = "";
  setState(error.state ?? "gone", error.detail);
}

// The server's version starts with "live" or "idle": whether a command is working on the run.
function setCurrent(found) {
  [version, lastUpdated] = [found, new Date()];
  setState(found.split(" ")[0]);
}

// An update would drop a selection or close an open menu, so it waits until the user has finished.
function isInUse() {
  const hasMenu = CSS.supports("selector(:open)") && main.querySelector("select:open");
  return hasMenu || (getSelection().type === "Range" && !main.querySelector("input:focus"));
}

async function update(found) {
  isUpdating = true;
  await show().then(() => setCurrent(found), fail);
  isUpdating = false;
}

// Polls the server's version without awaiting updates, so that it notices a server that stops during one.
async function poll() {
  try {
    if (!document.hidden) {
      const found = await request("version", VERSION_TIMEOUT_MS);
      if (version && isInUse()) setState("paused");
      else if (found === version) setCurrent(found);
      else if (!isUpdating) update(found);
    }
  } catch (error) {
    fail(error);
  }
  setTimeout(poll, POLL_MS);
}

// A link to the address that is already open fires no hashchange event, so its click is handled here.
addEventListener("click", (event) => {
  const isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey);
  if (isPlain && event.target.closest("a")?.getAttribute("href") === location.hash && parseAddress().key === shown.key) {
    event.preventDefault();
    goToStart();
  }
});

main.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  const header = button?.closest("th");
  if (header) {
    const { order } = currentSettings();
    const higherIsBetter = header.matches(".n") && !header.textContent.includes("µs");
    const sign = order?.column === header.cellIndex ? -order.sign : higherIsBetter ? -1 : 1;
    sort(header.closest("table"), (currentSettings().order = { column: header.cellIndex, sign }));
  } else if (button?.matches("[role=tab]")) {
    currentSettings().tab = button.id;
    openTab(button);
  } else if (button?.matches("[data-copy]")) {
    copy(button);
  }
});

main.addEventListener("input", ({ target }) => {
  currentSettings().fields[target.id] = target.value;
  filter(target.closest(".filters"));
});

const navigate = () => (isLive ? show().catch(fail) : show());
history.scrollRestoration = "manual";
addEventListener("hashchange", navigate);
if (parseAddress().key !== shown.key) {
  shown.visit = null;
  navigate();
}
if (isLive) {
  setCurrent(version);
  setTimeout(poll, POLL_MS);
}
