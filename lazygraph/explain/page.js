"use strict";

const byId = (id) => document.getElementById(id);
const plan = JSON.parse(byId("data").textContent);
const { kernels, drawing } = plan;
const buffers = new Map(plan.buffers.map((buffer) => [buffer.number, buffer]));
const KINDS = ["RAW", "AFTER", "WAR", "WAW"]; // an edge of several kinds is coloured as its first
const MARGIN = 24;

const view = { chosen: 0, found: [], zoom: 1, listing: "source" };

// Strings among the children become text nodes, so nothing in a plan is ever read as markup.
function filled(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  for (const child of children.flat()) element.append(child);
  return element;
}
const html = (tag, ...rest) => filled(document.createElement(tag), ...rest);
const svg = (tag, ...rest) => filled(document.createElementNS(byId("graph").namespaceURI, tag), ...rest);

// The graph

const followers = kernels.map(() => []);
kernels.forEach(({ waits }, kernel) => {
  for (const wait of waits) followers[wait.kernel].push({ ...wait, kernel });
});

function edge(first, second, path, extra = "") {
  const waits = kernels[second].waits.filter((wait) => wait.kernel === first);
  const kind = KINDS.find((kind) => waits.some((wait) => wait.kind === kind));
  const reasons = waits.map((wait) => `${wait.kind}: ${wait.reason}`).join("; ");
  const attributes = { class: `edge ${kind} ${extra}`, d: path, "marker-end": `url(#${kind})` };
  return svg("path", attributes, svg("title", {}, `${first} → ${second}  ${reasons}`));
}

function impliedEdge(first, second) {
  const [a, b] = [drawing.boxes[first], drawing.boxes[second]];
  const [start, end] = [a, b].map((box) => [box.x + box.width / 2, box.y]);
  const out = Math.max(start[0], end[0]) + 30 + Math.min(Math.abs(b.y - a.y) / 8, 120);
  return edge(first, second, `M${start} C${out},${a.y} ${out},${b.y} ${end}`, "implied");
}

const curves = new Map(drawing.curves.map(({ first, second, points: [start, ...rest] }) => [
  `${first} ${second}`, edge(first, second, `M${start} C${rest.join(" ")}`),
]));
const implied = svg("g");
const boxes = drawing.boxes.map(({ x, y, width, height }, number) => svg(
  "g", { class: "kernel", transform: `translate(${x} ${y})`, onclick: () => choose(number, false) },
  svg("rect", { x: -width / 2, y: -height / 2, width, height, rx: 6 }),
  svg("text", { y: -3 }, plan.labels[number][0]),
  svg("text", { y: 12, class: "place" }, plan.labels[number][1]),
));

function drawGraph() {
  const arrow = { viewBox: "0 0 8 8", refX: 8, refY: 4, orient: "auto", markerWidth: 8, markerHeight: 8 };
  const arrows = KINDS.map((kind) => svg(
    "marker", { ...arrow, id: kind, class: kind, markerUnits: "userSpaceOnUse" },
    svg("path", { d: "M0,0 L8,4 L0,8 z" }),
  ));
  const viewBox = [-MARGIN, -MARGIN, drawing.width + 2 * MARGIN, drawing.height + 2 * MARGIN];
  filled(byId("graph"), { viewBox: viewBox.join(" ") }, arrows, [...curves.values()], implied, boxes);
  byId("graph").classList.toggle("tangled", drawing.width > 4000 && drawing.width > drawing.height);
  const all = kernels.reduce((sum, { waits }) => sum + new Set(waits.map((w) => w.kernel)).size, 0);
  if (all > curves.size) {
    byId("hidden").textContent = `${all - curves.size} implied edges show on selection`;
  }
}

// The zoom at which the whole of the graph's width, or of its height, is in view.
const fitting = (side, room) => (byId("canvas")[room] - 1) / (drawing[side] + 2 * MARGIN);
const fittingAll = () => Math.min(fitting("width", "clientWidth"), fitting("height", "clientHeight"), 1);

function zoomTo(zoom) {
  view.zoom = Math.min(Math.max(zoom, fittingAll()), 3);
  for (const side of ["width", "height"]) {
    byId("graph").setAttribute(side, (drawing[side] + 2 * MARGIN) * view.zoom);
  }
  reveal();
}

function reveal() {
  // Not scrollIntoView, which would scroll a notebook as well.
  const canvas = byId("canvas"), { x, y } = drawing.boxes[view.chosen];
  canvas.scrollTo(
    (x + MARGIN) * view.zoom - canvas.clientWidth / 2,
    (y + MARGIN) * view.zoom - canvas.clientHeight / 2,
  );
}

function markGraph() {
  const { chosen } = view;
  for (const element of byId("graph").querySelectorAll(".chosen")) element.classList.remove("chosen");
  boxes[chosen].classList.add("chosen");
  const pairs = [
    ...kernels[chosen].waits.map((wait) => [wait.kernel, chosen]),
    ...followers[chosen].map((wait) => [chosen, wait.kernel]),
  ];
  implied.replaceChildren();
  for (const [key, pair] of new Map(pairs.map((pair) => [pair.join(" "), pair]))) {
    if (curves.has(key)) curves.get(key).classList.add("chosen");
    else implied.append(impliedEdge(...pair));
  }
}

// The chosen kernel

function section(title, rows) {
  if (!rows.length) return [];
  const row = (cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell)));
  return [html("h3", {}, title), html("table", {}, rows.map(row))];
}

function showDetails() {
  const kernel = kernels[view.chosen], listing = plan.listings[plan.listingOf[view.chosen]];
  const note = (text) => html("span", { class: "note" }, text);
  const touchRow = ({ buffer, text }) => {
    const { type, size, role } = buffers.get(buffer);
    return [text, type, note(`${size} ${role}`)];
  };
  const waitRow = ({ kernel, kind, reason }) => [
    html("a", { href: "#", onclick: () => (choose(kernel), false) }, plan.labels[kernel][0]),
    html("span", { class: `kind ${kind}` }, kind),
    note(reason),
  ];
  const tab = (name, title) => html("button", {
    "aria-pressed": view.listing === name,
    onclick: () => { view.listing = name; showDetails(); },
  }, title);
  const tabs = [tab("source", kernel.device === "cpu" ? "LLVM IR" : "OpenCL C"), tab("program", "Tile program")];
  byId("details").replaceChildren(
    html("h2", {}, `${view.chosen} ${kernel.name}`),
    html("p", { class: "note" }, `${kernel.fused}, on ${kernel.device}`),
    ...section("From", kernel.statements.map(({ place, text }) => [note(place), text])),
    ...section("Reads", kernel.reads.map(touchRow)),
    ...section("Writes", kernel.writes.map(touchRow)),
    ...section("Waits for", kernel.waits.map(waitRow)),
    ...section("Awaited by", followers[view.chosen].map(waitRow)),
    ...(listing.source ? [html("div", { class: "tabs" }, tabs), html("pre", {}, listing[view.listing])] : []),
  );
}

// Memory: each device's arena by address, and over them the results, which stay to the end.

const blocks = [];
let allocated = 0;
for (const device of new Set(plan.buffers.map((buffer) => buffer.device))) {
  const base = allocated;
  for (const buffer of plan.buffers.filter((b) => b.device === device && b.offset !== null)) {
    blocks.push({ buffer, start: base + buffer.offset, last: buffer.users.at(-1) });
    allocated = Math.max(allocated, base + buffer.offset + buffer.nbytes);
  }
}
const results = plan.buffers.filter((buffer) => buffer.role === "result");
for (const buffer of results.sort((a, b) => a.users[0] - b.users[0])) {
  blocks.push({ buffer, start: allocated, last: kernels.length - 1 });
  allocated += buffer.nbytes;
}

const PLOT = { left: 72, right: 14, top: 8, bottom: 22 };
const columnWidth = () => (byId("memory").clientWidth - PLOT.left - PLOT.right) / kernels.length;

function drawMemory() {
  const chart = byId("memory"), column = columnWidth(), floor = chart.clientHeight - PLOT.bottom;
  if (column <= 0 || floor <= PLOT.top) return; // as in a frame that is not laid out yet
  const x = (kernel) => PLOT.left + kernel * column;
  const y = (bytes) => floor - (bytes / Math.max(allocated, 1)) * (floor - PLOT.top);
  const band = (kernel, name) => svg("rect", {
    class: name, x: x(kernel), width: Math.max(column, 2), y: PLOT.top, height: floor - PLOT.top,
  });
  const shapes = view.found.map((kernel) => band(kernel, "found"));

  const step = 2 ** Math.ceil(Math.log2(Math.max(allocated / 4, 1)));
  const power = Math.min(Math.floor(Math.log2(step) / 10), 3);
  for (let bytes = 0; bytes <= allocated; bytes += step) {
    const label = `${bytes / 1024 ** power} ${["B", "KiB", "MiB", "GiB"][power]}`;
    shapes.push(
      svg("line", { x1: x(0), x2: x(kernels.length), y1: y(bytes), y2: y(bytes) }),
      svg("text", { x: x(0) - 8, y: y(bytes) + 4, "text-anchor": "end" }, label),
    );
  }
  const every = [1, 2, 5, 10, 20, 50, 100, 200, 500].find((n) => n * column > 44) ?? 1000;
  for (let kernel = 0; kernel < kernels.length; kernel += every) {
    shapes.push(svg("text", { x: x(kernel + 0.5), y: floor + 15, "text-anchor": "middle" }, `${kernel}`));
  }

  const { reads, writes } = kernels[view.chosen];
  const uses = new Map([...reads.map((t) => [t.buffer, "read"]), ...writes.map((t) => [t.buffer, "written"])]);
  const gap = column > 8 ? 1 : 0;
  for (const { buffer, start, last } of blocks) {
    const { number, type, size, role, nbytes, users: [first] } = buffer;
    const width = x(last + 1) - x(first) - gap, height = Math.max(y(0) - y(nbytes) - gap, 1);
    const place = { x: x(first), y: y(start) - height, width, height };
    const title = svg("title", {}, `b${number} ${type}, ${size}: kernels ${first} to ${last}`);
    shapes.push(svg("rect", { class: `buffer ${uses.get(number) ?? role}`, ...place }, title));
    if (width > 40 && height > 13) {
      shapes.push(svg("text", { class: "name", x: place.x + 5, y: place.y + height / 2 + 4 }, `b${number}`));
    }
  }
  chart.replaceChildren();
  filled(chart, {}, shapes, band(view.chosen, "cursor"));
}

// What the reader does

function choose(number, shouldReveal = true) {
  view.chosen = Math.min(Math.max(number, 0), kernels.length - 1);
  markGraph();
  showDetails();
  drawMemory();
  if (shouldReveal) reveal();
}

function search(text) {
  const wanted = text.trim().toLowerCase(), isBuffer = /^b\d+$/.test(wanted);
  const matches = ({ name, fused, statements, reads, writes }, number) => isBuffer
    ? [...reads, ...writes].some(({ buffer }) => `b${buffer}` === wanted)
    : `${number}` === wanted || [name, fused, ...statements.flatMap(Object.values)]
      .some((field) => field.toLowerCase().includes(wanted));
  view.found = [];
  kernels.forEach((kernel, number) => {
    const isFound = wanted !== "" && matches(kernel, number);
    if (boxes[number].classList.toggle("found", isFound)) view.found.push(number);
  });
  byId("matches").textContent = wanted && `${view.found.length} found; Enter for the next`;
  choose(view.found.find((number) => `${number}` === wanted) ?? view.found[0] ?? view.chosen);
}

function listen() {
  const canvas = byId("canvas"), chart = byId("memory");
  byId("in").onclick = () => zoomTo(view.zoom * 1.4);
  byId("out").onclick = () => zoomTo(view.zoom / 1.4);
  byId("fit").onclick = () => zoomTo(0);
  byId("search").oninput = (event) => search(event.target.value);
  canvas.onmousemove = (event) => event.buttons === 1 && canvas.scrollBy(-event.movementX, -event.movementY);
  chart.onpointerdown = chart.onpointermove = (event) => {
    const across = event.clientX - chart.getBoundingClientRect().left - PLOT.left;
    if (event.buttons === 1) choose(Math.floor(across / columnWidth()));
  };
  document.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (event.target === byId("search")) {
      const next = view.found.find((number) => number > view.chosen) ?? view.found[0];
      if (event.key === "Enter" && next !== undefined) choose(next);
    } else if (step && !event.altKey && !event.metaKey) {
      event.preventDefault();
      choose(view.chosen + step);
    }
  };
  new ResizeObserver(drawMemory).observe(chart);
}

byId("summary").textContent = plan.summary;
if (kernels.length) {
  drawGraph();
  // Open on the whole graph if it is legible so, and otherwise on the first kernel.
  zoomTo(fittingAll() > 0.7 ? 0 : Math.min(Math.max(fitting("width", "clientWidth"), 0.85), 1));
  choose(0);
  listen();
} else {
  byId("details").textContent = "Nothing to run: these tensors have been evaluated.";
}
