"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const table = document.querySelector("table");
const filterBox = document.getElementById("filter");

function setOpen(row, isOpen) {
  row.classList.toggle("open", isOpen);
  row.rows[0].setAttribute("aria-expanded", isOpen);
  row.querySelector(".details td > div").hidden = isOpen ? false : "until-found";
}

// Numbers start with the largest, and text with the first letter. Empty cells always come last.
function sortBy(heading) {
  const order = heading.getAttribute("aria-sort");
  const isNumeric = heading.classList.contains("number");
  const descends = order ? order === "ascending" : isNumeric;
  const keyOf = (row) => {
    const cell = row.rows[0].cells[heading.cellIndex];
    return (isNumeric ? cell.dataset.value : cell.textContent) || null;
  };
  const compare = (...rows) => {
    const [a, b] = rows.map(keyOf);
    if (a === null || b === null) return (a === null) - (b === null);
    return (descends ? -1 : 1) * (isNumeric ? a - b : a.localeCompare(b, "en", { numeric: true }));
  };
  for (const other of table.tHead.rows[0].cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descends ? "descending" : "ascending");
  table.append(...[...table.tBodies].sort(compare));
}

// A call must have every word, in its row or in its own line. "layer:PATH" takes exactly that layer's calls.
function applyFilter() {
  const text = filterBox.value.trim();
  const layer = text.startsWith("layer:") ? text.slice(6) + "/" : null;
  const words = text.toLowerCase().replaceAll(", ", ",").split(/\s+/);
  const plain = (items) => items.map((item) => item.textContent).join(" ").toLowerCase().replaceAll(", ", ",");
  let [count, time, total] = [0, 0, 0];
  for (const row of table.tBodies) {
    const shared = plain(all("tr:first-child td:not(.number), .inside dl > div:not([class^=rank]) dd", row));
    const matches = (call) => {
      if (layer) return (call.dataset.layer + "/").startsWith(layer);
      const own = plain([...call.childNodes].slice(1));
      return words.every((word) => shared.includes(word) || own.includes(word));
    };
    const calls = all("li", row);
    for (const call of calls) call.hidden = !matches(call);
    const shown = calls.filter((call) => !call.hidden);
    row.hidden = !(calls.length ? shown.length : words.every((word) => shared.includes(word)));
    count += calls.length ? shown.length : !row.hidden;
    total += calls.length || 1;
    for (const call of shown) time += Number(call.dataset.value);
    if (row.dataset.isOpenedByFilter) setOpen(row, false);
    row.dataset.isOpenedByFilter = text && shown.length && shown.length < calls.length ? "yes" : "";
    if (row.dataset.isOpenedByFilter) setOpen(row, true);
  }
  const duration = time ? `, ${time.toLocaleString("en", { maximumFractionDigits: 1 })} us` : "";
  document.getElementById("matches").value = text ? `${count} of ${total} calls${duration}` : "";
  document.dispatchEvent(new Event("filtered"));
}

function toggleRow({ target }) {
  const row = target.closest("tbody tr:first-child")?.parentElement;
  if (row) setOpen(row, !row.classList.contains("open"));
}

table.addEventListener("click", (event) => {
  const heading = event.target.closest("th");
  if (heading) sortBy(heading);
  else toggleRow(event);
});
table.addEventListener("keydown", (event) => {
  if (!event.target.matches("tr") || !["Enter", " "].includes(event.key)) return;
  event.preventDefault();
  toggleRow(event);
});
table.addEventListener("beforematch", ({ target }) => setOpen(target.closest("tbody"), true), true);
filterBox.addEventListener("input", applyFilter);
for (const row of all("tbody.open")) setOpen(row, true);
