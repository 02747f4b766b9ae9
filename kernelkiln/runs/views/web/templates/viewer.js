"use strict";
// Shows the view that the address names. Views arrive as escaped HTML; nothing here builds markup from a run's text.

const POLL_MS = 1500;
// The server gives its version at once. For a view it may first wait a minute for the run's writer.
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
const TROUBLES = {
  gone: "The server does not answer. If it has stopped, start it again and open the address that it prints.",
  replaced: "Another server now has this port. To see its run, open the address that it printed.",
  unreadable: "The server cannot read the run.",
};
// A link to a line of a kernel's code.
const PLACE = /^(attempt-\d+)\/(.+):(\d+)$/;
const main = document.querySelector("main");
const state = document.getElementById("state");
const trouble = document.getElementById("trouble");
const isLive = Boolean(document.body.dataset.version);
const packed = new Map([...document.querySelectorAll("[data-view]")].map((view) => [decode(view.dataset.view), view]));
const firstView = main.innerHTML;
const collator = new Intl.Collator(undefined, { numeric: true });
// For each view: its sorting, filters and open tab, which outlive an update and a visit elsewhere.
const choices = new Map();
// For each entry of the browser's history: how far down the reader was, for Back and Forward.
const tops = new Map();
let version = document.body.dataset.version;
let shown = { key: "overview", html: firstView, visit: currentVisit() };
let latestRequest = 0;
let isUpdating = false;
let currentAt = new Date();

function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

const all = (selector, within = main) => [...within.querySelectorAll(selector)];

function wanted() {
  const address = decode(location.hash.slice(1)) || document.body.dataset.start || "overview";
  const [, key = address, file, line] = PLACE.exec(address) ?? [];
  return { key, file, line };
}

// Following a link makes an entry without a state, and Back and Forward return to one that has it.
function currentVisit() {
  if (!history.state) history.replaceState({ visit: Math.random() }, "");
  return history.state.visit;
}

function chosen() {
  if (!choices.has(shown.key)) choices.set(shown.key, { fields: {} });
  return choices.get(shown.key);
}

async function ask(route, timeout) {
  const response = await fetch(route, { signal: AbortSignal.timeout(timeout) });
  if (!response.headers.has("Kernelkiln-Token-Accepted")) throw Object.assign(new Error(), { state: "replaced" });
  if (!response.ok) throw Object.assign(new Error(), { state: "unreadable", detail: await response.text() });
  return response.text();
}

async function load(key) {
  if (isLive) return ask(`view/${encodeURIComponent(key)}`, VIEW_TIMEOUT_MS);
  if (key === "overview") return firstView;
  const bytes = Uint8Array.from(atob((packed.get(key) ?? packed.get("absent")).textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

async function show() {
  const [{ key }, visit, request] = [wanted(), currentVisit(), ++latestRequest];
  const html = await load(key);
  if (request !== latestRequest) return;
  const [before, top] = [shown, scrollY];
  shown = { key, html, visit };
  if (key !== before.key || html !== before.html) render(key === before.key);
  tops.set(before.visit, top);
  if (tops.has(visit)) scrollTo(0, tops.get(visit));
  else goToStart();
}

function render(isUpdate) {
  const focused = document.activeElement;
  const identity = isUpdate && main.contains(focused) && identityOf(focused);
  const amongAlike = identity && withIdentity(identity).indexOf(focused);
  const scrolls = isUpdate ? all(".scroll").map((box) => [box.scrollLeft, box.scrollTop]) : [];
  main.innerHTML = shown.html;
  arrange();
  all(".scroll").forEach((box, place) => box.scrollTo(...(scrolls[place] ?? startOf(box))));
  if (!isUpdate) {
    main.focus({ preventScroll: true });
  } else if (identity) {
    const heir = withIdentity(identity)[amongAlike] ?? main;
    heir.focus({ preventScroll: true });
    if (heir.type === "search") heir.setSelectionRange(focused.selectionStart, focused.selectionEnd);
  }
  document.title = `${main.querySelector("h1").textContent} · ${document.body.dataset.name} · kernelkiln`;
}

// What tells a control from the others, and stays the same when rows are added and figures change.
function identityOf(control) {
  const card = control.closest("section")?.querySelector("h2")?.firstChild.textContent;
  const label = control.matches("th button") && control.textContent;
  return `${card} ${control.tagName} ${control.id || control.download || control.getAttribute("href") || label}`;
}

const withIdentity = (identity) =>
  all("a, button, input, select, [tabindex]").filter((control) => identityOf(control) === identity);

// The top of the view, or the line of code that the address names.
function goToStart() {
  const { file, line } = wanted();
  const tab = file && document.getElementById(`tab-${file}`);
  if (!tab) return scrollTo(0, 0);
  chosen().tab = tab.id;
  openTab(tab);
  const code = main.querySelector("[role=tabpanel]:not([hidden]) .scroll");
  code.focus({ preventScroll: true });
  (all(".line", code)[line - 1] ?? code).scrollIntoView({ block: "center", inline: "start" });
}

// A large tree opens at its winner.
function startOf(box) {
  const [knot, frame] = [box.querySelector(".knot.won")?.getBoundingClientRect(), box.getBoundingClientRect()];
  return knot ? [knot.right - frame.right + knot.width / 2, knot.bottom - frame.bottom + 3 * knot.height] : [0, 0];
}

function arrange() {
  const { fields, order, tab } = chosen();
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
  for (const head of table.tHead.rows[0].cells) head.removeAttribute("aria-sort");
  table.tHead.rows[0].cells[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
}

function openTab(opened) {
  const panels = all("[role=tabpanel]");
  all("[role=tab]").forEach((tab, place) => {
    tab.setAttribute("aria-selected", tab === opened);
    panels[place].hidden = tab !== opened;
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
  const age = `The figures here are old, from ${currentAt.toLocaleTimeString()}.`;
  trouble.hidden = !TROUBLES[name];
  trouble.textContent = trouble.hidden ? "" : [TROUBLES[name], detail, age].filter(Boolean).join(" ");
}

function fail(error) {
  version = "";
  setState(error.state ?? "gone", error.detail);
}

// The server's version starts with "live" or "idle": whether a command is working on the run.
function setCurrent(found) {
  [version, currentAt] = [found, new Date()];
  setState(found.split(" ")[0]);
}

// An update would drop a selection or close an open menu, so it waits for the reader.
function isInUse() {
  const hasMenu = CSS.supports("selector(:open)") && main.querySelector("select:open");
  return hasMenu || (getSelection().type === "Range" && !main.querySelector("input:focus"));
}

async function update(found) {
  isUpdating = true;
  await show().then(() => setCurrent(found), fail);
  isUpdating = false;
}

// It does not wait for an update, so that it notices a server that stops in the middle of one.
async function follow() {
  try {
    if (!document.hidden) {
      const found = await ask("version", VERSION_TIMEOUT_MS);
      if (version && isInUse()) setState("paused");
      else if (found === version) setCurrent(found);
      else if (!isUpdating) update(found);
    }
  } catch (error) {
    fail(error);
  }
  setTimeout(follow, POLL_MS);
}

// A link to the address that is already open changes no hash.
addEventListener("click", (event) => {
  const isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey);
  if (isPlain && event.target.closest("a")?.getAttribute("href") === location.hash && wanted().key === shown.key) {
    event.preventDefault();
    goToStart();
  }
});

main.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  const head = button?.closest("th");
  if (head) {
    const { order } = chosen();
    const isGain = head.matches(".n") && !head.textContent.includes("µs");
    const sign = order?.column === head.cellIndex ? -order.sign : isGain ? -1 : 1;
    sort(head.closest("table"), (chosen().order = { column: head.cellIndex, sign }));
  } else if (button?.matches("[role=tab]")) {
    chosen().tab = button.id;
    openTab(button);
  } else if (button?.matches("[data-copy]")) {
    copy(button);
  }
});

main.addEventListener("input", ({ target }) => {
  chosen().fields[target.id] = target.value;
  filter(target.closest(".filters"));
});

const navigate = () => (isLive ? show().catch(fail) : show());
history.scrollRestoration = "manual";
addEventListener("hashchange", navigate);
if (wanted().key !== shown.key) {
  shown.visit = null;
  navigate();
}
if (isLive) {
  setCurrent(version);
  setTimeout(follow, POLL_MS);
}
