const data = JSON.parse(document.getElementById("data").textContent);
const scheme = matchMedia("(prefers-color-scheme: dark)");

const colour = (name) => getComputedStyle(document.body).getPropertyValue("--" + name).trim();
const seriesColour = (index) => colour("series").split(" ").at(index % 6);
const canZoom = () => !matchMedia("(pointer: coarse)").matches; // a finger scrolls the page
const figure = (value) => String(Number(value.toPrecision(3)));

// Plotly reads some HTML tags in its labels, and %{...} in its templates.
const inert = (text) => text.replace(/[&<>%]/g, (sign) => `&#${sign.charCodeAt(0)};`);

function axis(title, more = {}) {
  const rule = colour("rule");
  const frame = { gridcolor: rule, linecolor: rule, zeroline: false, automargin: true };
  return { title: { text: title, standoff: 8 }, ...frame, ...more };
}

const logAxis = (title, more) => axis(title, { type: "log", minorloglabels: "complete", nticks: 5, ...more });

// With no traces, the chart shows the text `absent`.
function draw(element, traces, layout, absent = "") {
  Plotly.purge(element);
  element.textContent = traces.length ? "" : absent;
  element.classList.toggle("empty", !traces.length);
  if (!traces.length) return;
  const look = {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("quiet") },
    paper_bgcolor: colour("card"),
    plot_bgcolor: colour("card"),
    margin: { l: 10, r: 10, t: 24, b: 10 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hoverlabel: { namelength: -1 },
    dragmode: canZoom() ? "zoom" : false,
  };
  Plotly.newPlot(element, traces, { ...look, ...layout }, { displayModeBar: false, responsive: true });
}
