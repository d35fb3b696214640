
const LEADING = 6;
const PHONE = matchMedia("(max-width: 40rem)");
const LINE_PX = 16;
const TICK_PX = 45; // the room for one label on the axis of layers

// Plotly wraps no text, and on a phone a setup's name is wider than the chart.
const wrapped = (name) => name.replace(/(.{1,26})( |$)/g, "$1<br>").replace(/<br>$/, "");

function fitted(data, layout, width) {
  if (layout.xaxis.type === "category") layout.xaxis.nticks = Math.floor(width / TICK_PX);
  if (!PHONE.matches) return [data, layout];
  layout.dragmode = false; // so that a finger scrolls the page
  layout.legend.maxheight = 1;
  Object.assign(layout.margin, { l: 40, r: 10 });
  for (const trace of data) {
    if (trace.name) trace.name = wrapped(trace.name);
    if (layout.yaxis.type === "category") trace.y = trace.y.map(wrapped);
    layout.height += LINE_PX * [trace.name, ...trace.y].join().split("<br>").length;
  }
  return [data, layout];
}

function draw(chart) {
  const { data, layout } = JSON.parse(chart.querySelector("script").textContent);
  const choice = chart.querySelector("select");
  // The yardstick's trace, marked by `meta`, stays beside whichever cells are chosen.
  const chosen = (trace, index) => !choice || trace.meta || (choice.value ? index === +choice.value : index < LEADING);
  const plot = () => {
    const figure = fitted(structuredClone(data.filter(chosen)), structuredClone(layout), chart.clientWidth);
    Plotly.react(chart.querySelector("div"), ...figure, { responsive: true, displayModeBar: false });
  };
  PHONE.addEventListener("change", plot);
  choice?.addEventListener("change", plot);
  plot();
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.ariaSort === "descending" ? 1 : -1;
  for (const other of heading.parentNode.children) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const text = (row) => row.cells[heading.cellIndex].textContent.trim();
  // Of "1,200 -> 1,300", the later figure. Cells without one go last, either way.
  const figure = (row) => parseFloat(text(row).split("->").pop().replaceAll(",", ""));
  const order = heading.classList.contains("figure")
    ? (a, b) => isNaN(figure(a)) - isNaN(figure(b)) || sign * (figure(a) - figure(b)) || 0
    : (a, b) => sign * text(a).localeCompare(text(b), "en", { numeric: true });
  body.append(...[...body.rows].sort(order));
}

// For the cards that the rows become on a phone.
for (const cell of document.querySelectorAll(".sortable td:not(:first-child)")) {
  const name = cell.closest("table").tHead.rows[0].cells[cell.cellIndex].textContent;
  if (cell.classList.contains("figure")) cell.dataset.name = name;
  cell.classList.toggle("blank", ["", "-"].includes(cell.textContent.trim()));
}
document.querySelectorAll(".chart").forEach(draw);
for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => sortBy(heading));
}
