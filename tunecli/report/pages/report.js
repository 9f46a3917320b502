const column = (rows, index) => rows.map((row) => row[index]);
const dots = (color, more) => ({ mode: "markers", marker: { color, size: 6, opacity: 0.7 }, ...more });
const guide = (x, y, name, dash) => (
  { x, y, name, mode: "lines", line: { color: colour("quiet"), width: 1.5, dash }, hoverinfo: "name" }
);
const LABEL_LENGTH = 28;
const NO_TRIALS = "No trial of this workload was timed.";

// Names differ at either end, so the middle goes.
function shortened(name) {
  const half = LABEL_LENGTH / 2;
  return name.length > LABEL_LENGTH ? `${name.slice(0, half - 1)}…${name.slice(-half)}` : name;
}

// Each label, the largest share first, takes a free side of its point. With none, it is left out.
function placeLabels(element) {
  const boxOf = (part) => part.getBoundingClientRect();
  const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const frame = boxOf(element.querySelector(".nsewdrag"));
  const taken = [...element.querySelectorAll(".scatterlayer .point, .legend")].map(boxOf);
  for (const label of element.querySelectorAll(".textpoint")) {
    label.style.display = label.style.translate = "";
    const { x, y, width, height } = boxOf(label);
    const [aside, level] = [width / 2 + 9, height / 2 + 6];
    const sides = [[0, -2], [0, 2 * level + 2], [aside, level], [-aside, level]];
    const boxAt = ([right, down]) => new DOMRect(x + right, y + down, width, height);
    const isFree = (box) => box.left >= frame.left && box.right <= frame.right
      && box.bottom <= frame.bottom && !taken.some((other) => overlap(box, other));
    const side = sides.find((candidate) => isFree(boxAt(candidate)));
    if (side) {
      label.style.translate = `${side[0]}px ${side[1]}px`;
      taken.push(boxAt(side));
    } else {
      label.style.display = "none";
    }
  }
}

function drawRoofline(element, machine) {
  const { flops_per_byte: x, gflops: y, peaks: [peak, bandwidth] } = machine;
  const known = x.filter((value, index) => value && y[index]);
  const kernels = dots(colour("accent"), {
    x, y,
    showlegend: false,
    mode: "markers+text",
    textposition: "top center",
    cliponaxis: false,
    text: machine.label.map(shortened).map(inert),
    hovertext: machine.label.map(inert),
    hovertemplate: "%{hovertext}<br>%{y} GFLOP/s at %{x} FLOP/byte<extra></extra>",
  });
  Object.assign(kernels.marker, { size: 10, symbol: machine.effective.map((e) => (e ? "diamond" : "circle")) });
  const traces = [kernels];
  if (peak) {
    const ridge = peak / bandwidth;
    const edges = [Math.min(ridge, ...known) / 3, ridge, Math.max(ridge, ...known) * 2];
    const name = `${figure(bandwidth)} GB/s, ${figure(peak)} GFLOP/s`;
    traces.unshift(guide(edges, [edges[0] * bandwidth, peak, peak], name));
  }
  const layout = { xaxis: logAxis("FLOP/byte"), yaxis: logAxis("GFLOP/s"), showlegend: true };
  draw(element, known.length ? traces : [], layout, "No workload has both a time and a FLOP count.");
  if (!known.length) return;
  placeLabels(element);
  element.on("plotly_afterplot", () => placeLabels(element));
}

// A trial is [template, elapsed s, measured ms, predicted ms, estimated ms].
function drawProgress(element, trials, templates, defaultMs) {
  const traces = templates.map(([template], index) => {
    const own = trials.filter((trial) => trial[0] === template);
    return dots(seriesColour(index), { name: inert(template), x: column(own, 1), y: column(own, 2) });
  });
  if (trials.length) {
    let best = Infinity;
    const x = column(trials, 1).map(Number);
    const y = trials.map((trial) => (best = Math.min(best, trial[2])));
    const line = { color: colour("text"), width: 2, shape: "hv" };
    traces.push({ x, y, line, mode: "lines", name: "best so far", showlegend: false });
    if (defaultMs) traces.push(guide([0, x.at(-1)], [defaultMs, defaultMs], "default", "dot"));
  }
  draw(element, traces, { xaxis: axis("seconds of tuning"), yaxis: logAxis("ms") }, NO_TRIALS);
}

// A template is [name, timed trials, best ms, median ms].
function drawTemplates(element, templates) {
  const y = templates.map(([name, count]) => `${inert(name)} (${count}) `);
  const color = templates.map((_, index) => seriesColour(index));
  const mark = (name, index, symbol) => ({
    name, y, x: column(templates, index), mode: "markers", marker: { color, symbol, size: 11 },
  });
  const spans = templates.map((template, index) => (
    { ...guide(template.slice(2), [y[index], y[index]], ""), showlegend: false, hoverinfo: "skip" }
  ));
  const traces = [...spans, mark("fastest", 2, "circle"), mark("median", 3, "square-open")];
  const yaxis = axis("", { type: "category", range: [y.length - 0.5, -0.5], showgrid: false });
  draw(element, y.length ? traces : [], { xaxis: logAxis("ms"), yaxis }, NO_TRIALS);
}

function drawPredicted(element, trials) {
  const traces = [["analytic estimate", 4, "quiet"], ["cost model", 3, "accent"]]
    .map(([name, index, tone]) => {
      const known = trials.filter((trial) => trial[index]);
      return dots(colour(tone), { name, x: column(known, 2), y: column(known, index) });
    })
    .filter((trace) => trace.x.length);
  if (traces.length) {
    const ends = [Math.min(...column(trials, 2)), Math.max(...column(trials, 2))];
    traces.push({ ...guide(ends, ends, "exact", "dot"), showlegend: false });
  }
  const layout = { xaxis: logAxis("measured ms"), yaxis: logAxis("predicted ms"), showlegend: true };
  draw(element, traces, layout, "No trial carries a prediction.");
}

// A knob is [template, label, importance]. Those of the winning template are shown.
function drawKnobs(element, knobs, templates, winner) {
  const index = templates.findIndex(([name]) => name === winner);
  const shown = knobs.filter(([template]) => template === winner).slice(0, 12);
  const traces = !shown.length ? [] : [{
    type: "bar",
    orientation: "h",
    name: inert(winner),
    x: column(shown, 2),
    y: shown.map(([, label]) => inert(`${label} `)),
    marker: { color: seriesColour(index) },
  }];
  const xaxis = axis("variance explained", { tickformat: ".0%", range: [0, 1] });
  const yaxis = axis("", { type: "category", autorange: "reversed", dtick: 1 });
  draw(element, traces, { xaxis, yaxis, showlegend: true }, "The winning template has too few trials to tell.");
}

document.querySelectorAll(".machine").forEach((section, number) => {
  const machine = data.machines[number];
  const select = section.querySelector("select");
  const chart = (name) => section.querySelector(`.chart.${name}`);

  function drawSearch() {
    const index = select.selectedIndex;
    const { trials = [], templates = [], knobs = [] } = data.plots[machine.plots[index]] ?? {};
    const winner = machine.template[index];
    drawProgress(chart("progress"), trials, templates, machine.default_ms[index]);
    drawTemplates(chart("templates"), templates);
    drawPredicted(chart("predicted"), trials);
    drawKnobs(chart("knobs"), knobs, templates, winner);
    section.querySelector(".winner").textContent = winner && `It runs ${winner} with ${machine.config[index]}`;
  }

  function drawAll() {
    drawRoofline(chart("roofline"), machine);
    drawSearch();
  }

  select.addEventListener("change", drawSearch);
  scheme.addEventListener("change", drawAll);
  drawAll();
});
