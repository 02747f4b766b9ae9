"use strict";
// Shows the view that the address names. Views arrive as escaped HTML; nothing here builds markup from a run's text.

const POLL_MS = 1500;
const STATES = { live: "Following the run", paused: "Paused while you select", lost: "Cannot read the run" };
const main = document.querySelector("main");
const state = document.getElementById("state");
const isLive = Boolean(document.body.dataset.version);
const packed = new Map([...document.querySelectorAll("[data-view]")].map((view) => [decode(view.dataset.view), view]));
const firstView = main.innerHTML;
const collator = new Intl.Collator(undefined, { numeric: true });
// For each view: its sorting, filters, open tab and scroll, which outlive an update and a visit elsewhere.
const choices = new Map();
let version = document.body.dataset.version;
let shown = { key: "overview", html: firstView };
let latestRequest = 0;

function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

const all = (selector, within = main) => [...within.querySelectorAll(selector)];
const wantedKey = () => decode(location.hash.slice(1)) || document.body.dataset.start || "overview";

function chosen() {
  if (!choices.has(shown.key)) choices.set(shown.key, { fields: {}, top: 0 });
  return choices.get(shown.key);
}

async function ask(route) {
  const response = await fetch(route);
  if (!response.ok) throw new Error(response.statusText);
  return response.text();
}

async function load(key) {
  if (isLive) return ask(`view/${encodeURIComponent(key)}`);
  if (key === "overview") return firstView;
  const bytes = Uint8Array.from(atob((packed.get(key) ?? packed.get("absent")).textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

async function show() {
  const key = wantedKey();
  const request = ++latestRequest;
  const html = await load(key);
  const isUpdate = key === shown.key;
  if (request !== latestRequest || (isUpdate && html === shown.html)) return;
  const focused = document.activeElement;
  const scrolls = isUpdate ? all(".scroll").map((box) => [box.scrollLeft, box.scrollTop]) : [];
  chosen().top = scrollY;
  shown = { key, html };
  main.innerHTML = html;
  arrange();
  all(".scroll").forEach((box, place) => box.scrollTo(...(scrolls[place] ?? startOf(box))));
  const heir = (isUpdate && document.getElementById(focused.id)) || main;
  heir.focus({ preventScroll: true });
  if (heir.type === "search") heir.setSelectionRange(focused.selectionStart, focused.selectionEnd);
  scrollTo(0, chosen().top);
  document.title = `${main.querySelector("h1").textContent} · ${document.body.dataset.name} · kernelkiln`;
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

function openTab(wanted) {
  const panels = all("[role=tabpanel]");
  all("[role=tab]").forEach((tab, place) => {
    tab.setAttribute("aria-selected", tab === wanted);
    panels[place].hidden = tab !== wanted;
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

function setState(name) {
  if (state.className === name) return;
  [state.className, state.textContent] = [name, STATES[name]];
  if (name === "lost") version = "";
}

// An update would drop a selection or close an open menu, so it waits for the reader.
function isInUse() {
  const hasMenu = CSS.supports("selector(:open)") && main.querySelector("select:open");
  return hasMenu || (getSelection().type === "Range" && !main.querySelector("input:focus"));
}

async function follow() {
  try {
    if (isInUse()) {
      setState("paused");
    } else if (!document.hidden) {
      const found = await ask("version");
      if (found !== version) await show();
      version = found;
      setState("live");
    }
  } catch {
    setState("lost");
  }
  setTimeout(follow, POLL_MS);
}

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

const navigate = () => (isLive ? show().catch(() => setState("lost")) : show());
history.scrollRestoration = "manual";
addEventListener("hashchange", navigate);
if (wantedKey() !== shown.key) navigate();
if (isLive) setTimeout(follow, POLL_MS);
