// The two plots of the dashboard's opened row. Runs are evenly spaced along both.
const byId = (id) => document.getElementById(id);
const LABELLED_MARKS = 6; // more labels would cover one another
const TICK_PIXELS = 130;
const MOST_DOTS = 100; // on a peer's line

const runName = (run) => inert(data.runs[run].name.slice(-16));
const describe = (run) => inert([data.runs[run].name, data.runs[run].date].filter(Boolean).join(", "));
const percent = (ratio) => `${ratio > 1 ? "+" : "−"}${Math.abs(100 * ratio - 100).toFixed(0)}%`;

// From one run to another, labelled by days where those differ, else by times, else by commits.
function runAxis(element, [first, last]) {
  const count = Math.max(2, Math.floor(element.clientWidth / TICK_PIXELS));
  const spread = Array.from({ length: count }, (_, i) => first + ((i + 0.5) * (last - first)) / count);
  const tickvals = [...new Set(spread.map(Math.round))];
  const days = tickvals.map((run) => data.runs[run].date?.slice(0, 10));
  const times = tickvals.map((run) => data.runs[run].date?.slice(5));
  const distinct = (labels) => labels.every(Boolean) && new Set(labels).size === labels.length;
  const ticktext = [days, times].find(distinct) ?? tickvals.map(runName);
  const pad = 0.5 + (last - first) / 60;
  return axis("", { tickvals, ticktext, showgrid: false, range: [first - pad, last + pad] });
}

function drawTimes(trend, shown) {
  const along = (factor, more) => ({
    x: trend.levels.map(([run]) => run),
    y: trend.levels.map(([, ms]) => ms * factor),
    mode: "lines",
    hoverinfo: "skip",
    line: { width: 0 },
    ...more,
  });
  const traces = [
    along(1 / trend.band),
    along(trend.band, { fill: "tonexty", fillcolor: colour("accent") + "2b" }),
    along(1, { line: { color: colour("accent"), width: 1.5 } }),
    {
      x: trend.run,
      y: trend.ms,
      text: trend.run.map(describe),
      customdata: trend.median_ms,
      mode: "markers",
      marker: { color: colour("accent"), size: shown[1] - shown[0] > 300 ? 2.5 : 5, opacity: 0.8 },
      hovertemplate: "%{y} ms, median %{customdata}<br>%{text}<extra></extra>",
    },
    {
      x: trend.failed.map(([run]) => run),
      y: trend.failed.map(() => 0),
      text: trend.failed.map(([run, status]) => `${inert(status)}<br>${describe(run)}`),
      mode: "markers",
      marker: { color: colour("bad"), symbol: "x", size: 9 },
      cliponaxis: false,
      hoverinfo: "text",
    },
  ];
  const marks = trend.marks.filter((mark) => mark.to >= shown[0] && mark.from <= shown[1]);
  const shapes = marks.map((mark) => ({
    type: "rect", x0: mark.from - 0.5, x1: mark.to - 0.5, yref: "paper", y0: 0, y1: 1, layer: "below",
    fillcolor: colour(mark.tone) + "12",
    line: { color: colour(mark.tone), width: 1, dash: "dot" },
  }));
  const annotations = marks.slice(-LABELLED_MARKS).map((mark, index) => {
    const x = Math.max(mark.from, shown[0]) - 0.5;
    const where = mark.to > mark.from ? `over ${mark.to - mark.from + 1} runs` : runName(mark.from);
    return {
      x, yref: "paper", y: 1, yanchor: "bottom", yshift: -14 * (index % 2),
      xanchor: 2 * x > shown[0] + shown[1] ? "right" : "left",
      text: `${percent(mark.ratio)} ${where}`,
      font: { color: colour(mark.tone) },
      showarrow: false,
    };
  });
  const top = 1.2 * Math.max(0, ...trend.ms, ...trend.levels.map(([, ms]) => ms * trend.band)) || 1;
  const yaxis = axis("ms", { range: [0, top], fixedrange: true });
  const xaxis = runAxis(byId("trend"), shown);
  draw(byId("trend"), traces, { xaxis, yaxis, shapes, annotations, showlegend: false });
  const noise = trend.ms.length < 4 ? "assumed noise" : "noise";
  const width = (100 * trend.band - 100).toFixed(0);
  const zooming = canZoom() ? " Drag to zoom; double-click to undo." : "";
  byId("band").textContent = trend.ms.length
    ? `Each run's tenth percentile, in a band of ${noise}, ±${width}%.${zooming}`
    : "It has never been timed.";
}

function drawPeers(trend, shown) {
  const text = trend.run.map(describe);
  const traces = trend.peers.map(([name, y], index) => ({
    name: inert(name), x: trend.run, y, text,
    // A run without the peer leaves a gap, and a lone one is a dot. Thousands of dots draw slowly.
    mode: y.filter(Boolean).length > MOST_DOTS ? "lines" : "lines+markers",
    line: { color: seriesColour(index + 1), width: 1.2 },
    marker: { size: shown[1] - shown[0] > 30 ? 2 : 5 },
    hovertemplate: "%{y}×<br>%{text}",
  }));
  const line = { color: colour("quiet"), width: 1, dash: "dot" };
  draw(byId("peers"), traces, {
    xaxis: runAxis(byId("peers"), shown),
    yaxis: axis("", { rangemode: "tozero", ticksuffix: "×", fixedrange: true }),
    shapes: [{ type: "line", xref: "paper", x0: 0, x1: 1, y0: 1, y1: 1, line }],
    showlegend: true,
  });
}

// `zoom` is the first and last run to show, or null for all. `onZoom` is told of the next.
function drawTrend(trend, zoom, onZoom) {
  const runs = [...trend.run, ...trend.failed.map(([run]) => run)];
  const all = runs.length ? [Math.min(...runs), Math.max(...runs)] : [0, 0];
  const nearest = (run) => Math.min(Math.max(Math.round(run), all[0]), all[1]);
  const shown = zoom ? zoom.map(nearest) : all;
  byId("peer-figure").hidden = !trend.peers.length;
  drawTimes(trend, shown);
  drawPeers(trend, shown);
  for (const chart of [byId("trend"), byId("peers")]) {
    // Plotly must finish with the event before its chart is drawn anew.
    chart.on?.("plotly_relayout", (changed) => {
      const ends = [changed["xaxis.range[0]"], changed["xaxis.range[1]"]];
      if (ends.every(Number.isFinite)) setTimeout(onZoom, 0, ends.map(nearest));
    });
    chart.on?.("plotly_doubleclick", () => setTimeout(onZoom, 0, null));
  }
}
