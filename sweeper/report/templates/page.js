
const LEADING = 6;

function draw(chart) {
  const { data, layout } = JSON.parse(chart.querySelector("script").textContent);
  const choice = chart.querySelector("select");
  // The yardstick's trace, marked by `meta`, stays beside whichever cells are chosen.
  const chosen = (trace, index) => !choice || trace.meta || (choice.value ? index === +choice.value : index < LEADING);
  const plot = () =>
    Plotly.react(chart.querySelector("div"), data.filter(chosen), structuredClone(layout), {
      responsive: true,
      displayModeBar: false,
    });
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

document.querySelectorAll(".chart").forEach(draw);
for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => sortBy(heading));
}
