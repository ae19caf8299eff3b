const CHARACTER_WIDTH = 6.4;
const MOST_LABELLED_DOTS = 8;
const MOST_ZOOM = { timeline: 4096, roofline: 32 };
const timeline = document.getElementById("timeline");
let cameFrom = null; // the mark or the button that Back returns to

const marksOf = (plot) => all("[data-row]", plot);
const shareOf = (mark, name) => parseFloat(mark.getAttribute(name)) / 100;

function addShape(parent, name, attributes, text = "") {
  const shape = document.createElementNS(parent.namespaceURI, name);
  for (const [key, value] of Object.entries(attributes)) shape.setAttribute(key, value);
  shape.textContent = text;
  parent.append(shape);
}

function labelTimeline(overlay, width, { scrollLeft, clientWidth }) {
  const scale = width / timeline.dataset.total;
  const unit = 10 ** Math.floor(Math.log10(90 / scale));
  const step = unit * [1, 2, 5, 10].find((factor) => unit * factor * scale >= 90);
  const bottom = timeline.getAttribute("height") - 4;
  for (let tick = Math.floor(scrollLeft / scale / step); tick * step * scale < scrollLeft + clientWidth; tick++) {
    const [x, time] = [tick * step * scale, tick * step];
    const text = step >= 100 ? `${+(time / 1e3).toFixed(1)} ms` : `${+time.toFixed(4)} us`;
    addShape(overlay, "line", { x1: x, x2: x, y1: bottom - 12, y2: bottom + 2, class: "tick" });
    if (x + 3 + text.length * CHARACTER_WIDTH < width) addShape(overlay, "text", { x: x + 3, y: bottom }, text);
  }
  for (const bar of marksOf(timeline)) {
    const start = shareOf(bar, "x") * width;
    const left = Math.max(start, scrollLeft);
    const right = Math.min(start + shareOf(bar, "width") * width, scrollLeft + clientWidth);
    const [room, label] = [Math.floor((right - left - 6) / CHARACTER_WIDTH), bar.dataset.label];
    if (room < Math.min(label.length, 7) || bar.classList.contains("faded")) continue;
    const text = label.length > room ? "\u2026" + label.slice(1 - room) : label;
    addShape(overlay, "text", { x: left + 3, y: Number(bar.getAttribute("y")) + 19, class: "on-bar" }, text);
  }
}

// The largest dots in view get labels, each on the first side where it covers no other.
function labelRoofline(overlay, width, height, view) {
  const dots = marksOf(overlay.parentElement).reverse().map((dot) => {
    const [x, y, r] = [shareOf(dot, "cx") * width, shareOf(dot, "cy") * height, Number(dot.getAttribute("r"))];
    return { dot, x, y, r, box: [x - r, y - r, x + r, y + r] };
  });
  const window = [view.scrollLeft, view.scrollTop, view.scrollLeft + view.clientWidth, view.scrollTop + view.clientHeight];
  const overlap = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];
  const isInView = (box) => box[0] >= window[0] && box[1] >= window[1] && box[2] <= window[2] && box[3] <= window[3];
  const taken = dots.map(({ box }) => box);
  const visible = dots.filter(({ dot, box }) => isInView(box) && !dot.classList.contains("faded"));
  for (const { dot, x, y, r } of visible.slice(0, MOST_LABELLED_DOTS)) {
    const size = dot.dataset.label.length * CHARACTER_WIDTH;
    const boxes = [0, -1, 1, -2, 2, 3, 4, 5].flatMap((line) =>
      [x + r + 5, x - r - 5 - size].map((left) => [left, y + line * 14 - 6, left + size, y + line * 14 + 6]),
    );
    const box = boxes.find((candidate) => isInView(candidate) && !taken.some((other) => overlap(candidate, other)));
    if (!box) continue;
    taken.push(box);
    addShape(overlay, "line", { x1: x, y1: y, x2: box[0] > x ? box[0] - 2 : box[2] + 2, y2: box[1] + 6, class: "tick" });
    const place = box[0] > x ? { x: box[0] } : { x: box[2], "text-anchor": "end" };
    addShape(overlay, "text", { ...place, y: box[3] - 2, class: "on-dot" }, dot.dataset.label);
  }
}

function drawLabels(plot) {
  const { width, height } = plot.getBoundingClientRect();
  if (!width) return;
  plot.querySelector(".overlay")?.remove();
  addShape(plot, "g", { class: "overlay" });
  if (plot === timeline) labelTimeline(plot.lastChild, width, plot.parentElement);
  else labelRoofline(plot.lastChild, width, height, plot.parentElement);
}

// The point under the pointer, or else the current mark, stays where it is.
function zoom(plot, factor, pointer) {
  const [view, before] = [plot.parentElement, plot.getBoundingClientRect()];
  const frame = view.getBoundingClientRect();
  const mark = plot.querySelector("[tabindex='0']")?.getBoundingClientRect();
  const centre = (box) => [box.x + box.width / 2, box.y + box.height / 2];
  const isNear = mark && plot !== timeline && mark.right > frame.left && mark.left < frame.right;
  const [x, y] = pointer ?? centre(isNear ? mark : frame);
  plot.dataset.zoom = Math.min(Math.max((plot.dataset.zoom ?? 1) * factor, 1), MOST_ZOOM[plot.id]);
  plot.style.width = `${100 * plot.dataset.zoom}%`;
  if (plot !== timeline) plot.style.height = plot.style.width;
  const after = plot.getBoundingClientRect();
  view.scrollLeft = ((x - before.x) * after.width) / before.width - (x - frame.x);
  view.scrollTop = ((y - before.y) * after.height) / before.height - (y - frame.y);
  drawLabels(plot);
}

// By its time, since a bar may be thinner than a pixel.
function markAt(plot, event) {
  if (plot !== timeline) return event.target.closest("[data-row]");
  const box = plot.getBoundingClientRect();
  const share = (event.clientX - box.x) / box.width;
  return marksOf(plot).findLast((bar) => shareOf(bar, "x") <= share);
}

function describe(plot, mark) {
  plot.closest("figure").querySelector("figcaption").textContent = mark?.textContent ?? "";
}

function makeCurrent(mark) {
  mark.ownerSVGElement.querySelector("[tabindex='0']")?.setAttribute("tabindex", -1);
  mark.setAttribute("tabindex", 0);
}

function goTo(place, origin) {
  cameFrom = origin;
  if (location.hash === `#${place}`) showPlace();
  else location.hash = place;
}

function openMark(mark) {
  makeCurrent(mark);
  goTo(mark.dataset.call ? `at-call${mark.dataset.call}` : `at-${mark.dataset.row}`, mark);
}

function markLayer(path) {
  const around = all("#layers details").filter((layer) => (path + "/").startsWith(layer.dataset.layer + "/"));
  for (const layer of around.slice(0, -1)) layer.open = true;
  around.at(-1)?.classList.add("marked");
  const [list, line] = [document.getElementById("layers"), around.at(-1)];
  if (line) list.scrollTop += line.getBoundingClientRect().y - list.getBoundingClientRect().y - list.clientHeight / 2;
}

// The address says what is shown, so Back returns to the chart and a link leads to the same call.
function showPlace() {
  if (location.hash === "#at-table") return document.getElementById("calls").scrollIntoView();
  const item = location.hash.startsWith("#at-") && document.getElementById(location.hash.slice(4));
  if (!item) {
    cameFrom?.scrollIntoView({ block: "center", inline: "nearest" });
    return cameFrom?.focus({ preventScroll: true });
  }
  const row = item.closest("tbody");
  if (item.hidden || row.hidden) {
    filterBox.value = "";
    applyFilter();
  }
  for (const other of all(".marked")) other.classList.remove("marked");
  const marks = all(item === row ? `#roofline [data-row=${row.id}]` : `[data-call="${item.id.slice(4)}"]`);
  for (const part of [row, item, ...marks]) part.classList.add("marked");
  setOpen(row, true);
  row.rows[0].scrollIntoView({ block: "start" });
  row.rows[0].focus({ preventScroll: true });
  if (item === row) return;
  item.parentElement.scrollTop = item.offsetTop;
  markLayer(item.dataset.layer);
}

function moveByKey(plot, event) {
  const marks = plot === timeline ? marksOf(plot) : marksOf(plot).reverse();
  const here = marks.indexOf(event.target);
  const steps = { ArrowRight: here + 1, ArrowDown: here + 1, ArrowLeft: here - 1, ArrowUp: here - 1 };
  const next = marks[{ ...steps, Home: 0, End: marks.length - 1 }[event.key]];
  const factor = { "+": 2, "=": 2, "-": 0.5 }[event.key];
  if (here < 0 || event.ctrlKey || event.metaKey || event.altKey) return;
  if (next) {
    makeCurrent(next);
    next.focus();
  } else if (factor) {
    zoom(plot, factor);
    event.target.scrollIntoView({ block: "nearest", inline: "center" });
  } else if (["Enter", " "].includes(event.key)) openMark(event.target);
  else return;
  event.preventDefault();
}

for (const plot of all("figure svg")) {
  const marks = marksOf(plot);
  let pressed = null; // a click's own position is rounded to whole pixels
  if (marks.length) makeCurrent(plot === timeline ? marks[0] : marks.at(-1));
  plot.addEventListener("pointerdown", (event) => (pressed = markAt(plot, event)));
  plot.addEventListener("click", (event) => {
    const mark = pressed ?? event.target.closest("[data-row]");
    pressed = null;
    if (mark) openMark(mark);
  });
  plot.addEventListener("pointermove", (event) => describe(plot, markAt(plot, event)));
  plot.closest("figure").addEventListener("focusin", ({ target }) => target.dataset.row && describe(plot, target));
  plot.addEventListener("keydown", (event) => moveByKey(plot, event));
  plot.addEventListener("wheel", (event) => {
    if (!event.ctrlKey) return;
    event.preventDefault();
    zoom(plot, 2 ** (-event.deltaY / 100), [event.clientX, event.clientY]);
  });
  for (const button of all("[data-zoom]", plot.closest("figure"))) {
    button.addEventListener("click", () => zoom(plot, Number(button.dataset.zoom)));
  }
  plot.parentElement.addEventListener("scroll", () => drawLabels(plot));
  new ResizeObserver(() => drawLabels(plot)).observe(plot.parentElement);
  document.addEventListener("filtered", () => {
    for (const mark of marks) {
      const item = document.getElementById(mark.dataset.call ? `call${mark.dataset.call}` : mark.dataset.row);
      mark.classList.toggle("faded", item.hidden);
    }
    drawLabels(plot);
  });
}

document.getElementById("layers")?.addEventListener("click", (event) => {
  if (!event.target.matches("button")) return;
  event.preventDefault();
  filterBox.value = `layer:${event.target.closest("details").dataset.layer}`;
  applyFilter();
  goTo("at-table", event.target);
});
table.addEventListener("keydown", ({ key }) => key === "Escape" && cameFrom && goTo("", cameFrom));
addEventListener("hashchange", showPlace);
showPlace();
