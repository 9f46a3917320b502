// The address holds the whole view. Every action makes a new view, and `show` makes the page match.
const rows = [...document.querySelectorAll(".trends details")];
const tiles = [...document.querySelectorAll("button.tile")];
const summaryOf = (row) => row.firstElementChild;
let view = null; // { search, machine, states, row, zoom, notice }
let typing = false; // so that a whole search is one step back

// By name, and by machine and definition where the link gives them. Never another workload.
function linkedRow(link) {
  const named = rows.filter((row) => row.dataset.name === link.get("name"));
  const here = named.filter((row) => row.dataset.machine === link.get("on"));
  const candidates = here.length ? here : named;
  return candidates.find((row) => row.dataset.key === link.get("key")) ?? candidates[0] ?? null;
}

function viewInAddress() {
  const link = new URLSearchParams(location.hash.slice(1));
  const row = location.hash ? linkedRow(link) : rows[0];
  const zoom = link.get("runs")?.match(/^(\d+)-(\d+)$/)?.slice(1).map(Number).sort((a, b) => a - b);
  const machines = [...byId("machine").options].map((option) => option.value);
  let notice = "";
  if (link.get("name") && !row) notice = `No workload is named “${link.get("name")}”.`;
  else if (row && link.get("on") && link.get("on") !== row.dataset.machine) {
    notice = `This workload has no runs on “${link.get("on")}”, so another machine's are shown.`;
  }
  return {
    search: link.get("search") ?? "",
    machine: machines.includes(link.get("machine")) ? link.get("machine") : "",
    states: link.getAll("state").filter((state) => tiles.some((tile) => tile.value === state)),
    row,
    zoom: zoom ?? null,
    notice,
  };
}

function addressOf({ search, machine, states, row, zoom }) {
  const link = new URLSearchParams({ name: row?.dataset.name ?? "" });
  const optional = { on: row?.dataset.machine, key: row?.dataset.key, runs: zoom?.join("-"), search, machine };
  for (const [name, value] of Object.entries(optional)) {
    if (value) link.append(name, value);
  }
  for (const state of states) link.append("state", state);
  return `#${link}`;
}

// Only what a row shows is searched, and not its remarks, which may name other states.
function passes(row, { search, machine, states }) {
  const shown = [...summaryOf(row).querySelectorAll(".name, .state")];
  const text = shown.map((part) => part.textContent).join(" ").toLowerCase();
  return search.toLowerCase().split(/\s+/).every((word) => text.includes(word))
    && (!machine || row.dataset.machine === machine)
    && (!states.length || states.includes(row.className));
}

function drawOpenRow() {
  if (!view.row) return;
  drawTrend(data.trends[rows.indexOf(view.row)], view.zoom, (zoom) => go({ zoom }));
}

// One panel serves every row, so the page's weight does not grow with the history.
function show(next) {
  const before = view;
  view = next;
  if (byId("filter").value !== view.search) byId("filter").value = view.search;
  byId("machine").value = view.machine;
  byId("notice").textContent = view.notice;
  byId("notice").hidden = !view.notice;
  for (const tile of tiles) tile.ariaPressed = view.states.includes(tile.value);
  for (const row of rows) {
    row.hidden = !passes(row, view);
    row.open = row === view.row;
  }
  byId("none").hidden = rows.some((row) => !row.hidden);
  if (view.row !== before?.row) {
    (view.row ?? byId("store")).append(byId("detail"));
    byId("facts").replaceChildren(view.row?.querySelector("template").content.cloneNode(true) ?? "");
    fitTables();
  }
  if (view.row !== before?.row || String(view.zoom) !== String(before?.zoom)) drawOpenRow();
}

function go(changes) {
  const next = { ...view, ...changes, notice: "" };
  if (next.row && !passes(next.row, next)) Object.assign(next, { row: null, zoom: null });
  if (typing && "search" in changes) history.replaceState(null, "", addressOf(next));
  else if (addressOf(next) !== location.hash) history.pushState(null, "", addressOf(next));
  typing = "search" in changes;
  show(next);
}

// As much of the row as fits, but always its top.
function bringIntoSight(row) {
  const { top, bottom } = row.getBoundingClientRect();
  scrollBy(0, Math.min(top, Math.max(bottom - innerHeight, 0)));
}

function toggle(row) {
  const top = row.getBoundingClientRect().top;
  go({ row: row === view.row ? null : row, zoom: null });
  scrollBy(0, row.getBoundingClientRect().top - top); // a row above it may have closed
  bringIntoSight(row);
}

function followAddress() {
  const before = view?.row;
  typing = false;
  show(viewInAddress());
  if (view.row === before) return;
  if (view.notice || !location.hash) scrollTo(0, 0);
  else if (view.row) bringIntoSight(view.row);
}

for (const row of rows) {
  summaryOf(row).addEventListener("click", (event) => {
    if (event.target.closest("a")) return;
    event.preventDefault();
    toggle(row);
  });
  // The browser opens a row by itself to show what its own search found.
  row.addEventListener("toggle", () => row.open && row !== view.row && toggle(row));
}
for (const tile of tiles) {
  tile.addEventListener("click", () => {
    const others = view.states.filter((state) => state !== tile.value);
    go({ states: others.length < view.states.length ? others : [...others, tile.value] });
  });
}
byId("filter").addEventListener("input", ({ target }) => go({ search: target.value }));
byId("machine").addEventListener("change", ({ target }) => go({ machine: target.value }));
scheme.addEventListener("change", drawOpenRow);
addEventListener("hashchange", followAddress);
history.scrollRestoration = "manual";
followAddress();
