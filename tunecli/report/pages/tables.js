// A click on a heading sorts by it: figures from the largest, text from A. Empty cells stay last.
function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const numeric = heading.classList.contains("number");
  const descending = heading.ariaSort ? heading.ariaSort === "ascending" : numeric;
  const collator = new Intl.Collator("en", { numeric: true });
  const cellOf = (row) => row.cells[heading.cellIndex];
  const valueOf = (cell) => Number(cell.dataset.value ?? cell.textContent);
  const rows = [...body.rows].sort((first, second) => {
    const [a, b] = [cellOf(first), cellOf(second)];
    if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent;
    const order = numeric ? valueOf(a) - valueOf(b) : collator.compare(a.textContent, b.textContent);
    return descending ? -order : order;
  });
  body.append(...rows);
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = descending ? "descending" : "ascending";
}

// Nothing scrolls sideways or is cut: a table that is too wide gives each row several lines.
function fitTables() {
  for (const table of document.querySelectorAll("table")) {
    table.classList.remove("stacked");
    const room = table.previousElementSibling.offsetWidth; // its title
    table.classList.toggle("stacked", table.offsetWidth > room + 1);
  }
}

document.addEventListener("click", ({ target }) => {
  if (target.matches("th button")) sortBy(target.parentElement);
});
addEventListener("resize", fitTables);
fitTables();
