// The joint graph, one module at a time: its forward and backward side by side.

const BOX = { character: 7.3, line: 16, padding: 9, longest: 48 };

function drawGraph({ rank, parameters, earlier }) {
  const graph = part(rank.graph);
  const paths = (graph.paths ??= pathsOf(graph.diagrams));
  const wanted = parameters.get("module") ?? "";
  const path = paths.get(wanted) ?? paths.get("");
  const diagram = path?.at(-1);
  const notes = graph.notes.map((note) => el("p.banner", prose(note)));
  if (!diagram?.columns.length) return [notes, el("p.empty", "There is no graph to show.")];

  const open = (key) => address("graph", key ? { module: key } : {});
  const details = el("aside.card", { hidden: true });
  const cameFrom = paths.get(earlier?.get("module"))?.map(({ key }) => key) ?? [];
  const columns = el("div.columns", diagram.columns.map((column) =>
    el("section", el("h2", column.phase, column.repeats > 1 && ` ×${column.repeats}`), drawColumn(column, { details, open, cameFrom }),
      column.hidden > 0 && el("p.muted", prose(`and ${column.hidden} more; \`shardlens graph\` prints them all`)))));
  const zoom = el("input", { type: "range", min: 30, max: 130, value: diagram.zoom ?? fittingZoom(diagram.columns), "aria-label": "Zoom", oninput: scale });
  function scale() {
    diagram.zoom = zoom.value;
    columns.style.setProperty("--zoom", zoom.value / 100);
  }
  scale();
  return [
    notes,
    !paths.has(wanted) && el("p.banner", prose(`The graph of rank ${rank.number} has no diagram of \`${wanted}\`, so this is its whole step.`)),
    el("div.toolbar",
      el("div.crumbs", path.map(({ key, title }) => el("a", { href: open(key) }, title))),
      el("span.muted", diagram.hidden > 0 && `${countOf(diagram.hidden, "further run")} not shown. `,
        "Click a module to open it, an op for its tensors. Dashed boxes come from outside."),
      el("label.muted", "zoom ", zoom)),
    el("div.stage", el("div.card.scroll", columns), details),
  ];
}

/** The top left corner of a wide diagram can be empty. */
function revealFirstBox() {
  const frame = document.querySelector(".stage > .scroll");
  if (!frame) return;
  const { right, bottom, left, width } = frame.getBoundingClientRect();
  const boxes = [...frame.querySelector("section").querySelectorAll(".box")].map((box) => box.getBoundingClientRect());
  if (boxes.every((box) => box.left > right || box.top > bottom) && boxes.length > 0) {
    frame.scrollLeft = boxes.reduce((top, box) => (box.top < top.top ? box : top)).left - left - width / 2;
  }
}

/** For each diagram's key, the diagrams on the shortest way to it from the whole step. */
function pathsOf(diagrams) {
  const byKey = new Map(diagrams.map((diagram) => [diagram.key, diagram]));
  const paths = new Map(byKey.has("") ? [["", [byKey.get("")]]] : []);
  for (const path of paths.values()) {
    for (const { opens } of path.at(-1).columns.flatMap((column) => column.boxes)) {
      if (opens && !paths.has(opens)) paths.set(opens, [...path, byKey.get(opens)]);
    }
  }
  return paths;
}

/** The percentage at which the columns fit the window, as far as their text stays legible. */
function fittingZoom(columns) {
  const room = innerWidth - 100 - 34 * columns.length;
  const width = total(columns.map((column) => extentOf(column.layout).width));
  return Math.max(70, Math.min(100, Math.floor((100 * room) / width)));
}

/** dagre's own size leaves out the edges that pass around the outermost boxes. */
function extentOf(layout) {
  const bends = layout.edges().flatMap((edge) => layout.edge(edge).points.map((point) => point.x));
  const left = Math.min(0, ...bends);
  return { left, width: Math.max(layout.graph().width, ...bends) - left, height: layout.graph().height };
}

/** The lines of text in a box, each with its class. */
function boxLines(box) {
  const outputs = box.outputs ?? [];
  const stem = (name) => name.replace(/^.* |^_+|_\d+$/g, "");
  const named = outputs.length === 1 && stem(outputs[0].name) !== stem(box.title);
  const title = box.repeats > 1 ? `${box.title}  ×${box.repeats}`
    : named ? `${outputs[0].name} = ${box.title}` : box.title;
  const detail = box.detail ?? (outputs.length > 1 ? `${outputs.length} tensors` : outputs[0]?.brief);
  const shorten = (text) => (text.length > BOX.longest ? `${text.slice(0, BOX.longest - 1)}…` : text);
  return [["name", title], ["detail", detail], ...(box.traffic ?? []).slice(0, 3).map((text) => ["moves", `⇄ ${text}`])]
    .filter(([, text]) => text)
    .map(([kind, text]) => [kind, shorten(text)]);
}

function layOut(column) {
  const layout = new dagre.graphlib.Graph().setGraph({ nodesep: 16, ranksep: 26, edgesep: 10, marginx: 8, marginy: 8 });
  layout.setDefaultEdgeLabel(() => ({}));
  function add(key, box) {
    const lines = boxLines(box);
    const width = Math.max(...lines.map(([, text]) => text.length), 4) * BOX.character + 2 * BOX.padding;
    layout.setNode(key, { box, lines, width, height: lines.length * BOX.line + BOX.padding + 2 });
  }
  column.boxes.forEach((box, index) => {
    add(`box ${index}`, box);
    for (const source of box.sources) layout.setEdge(`box ${source}`, `box ${index}`);
    // The operands of a foreach op, or all that a module saved, would bury the diagram.
    const most = box.opens && column.phase !== "forward" ? 0 : 2;
    for (const { name, brief } of box.outside.length <= most ? box.outside : []) {
      add(`outside ${name} ${brief}`, { title: name, detail: brief, foreign: true });
      layout.setEdge(`outside ${name} ${brief}`, `box ${index}`);
    }
    // What only communicates has no edges, and still belongs where it ran.
    const previous = `box ${index - 1}`;
    if (index > 0 && box.sources.length === 0 && (box.opens || box.traffic.length > 0)) {
      layout.setEdge(previous, `box ${index}`, { unseen: true });
    }
  });
  dagre.layout(layout);
  return layout;
}

/** A smooth line through the neighbourhood of the points. */
function curveThrough(points) {
  const steps = points.slice(1, -1).map((point, index) => {
    const next = points[index + 2];
    return `Q${point.x},${point.y} ${(point.x + next.x) / 2},${(point.y + next.y) / 2}`;
  });
  return `M${points[0].x},${points[0].y}${steps.join("")}L${points.at(-1).x},${points.at(-1).y}`;
}

function drawColumn(column, context) {
  column.layout ??= layOut(column);
  const { layout } = column;
  const edges = layout.edges().filter((edge) => !layout.edge(edge).unseen).map((edge) => ({
    ends: [edge.v, edge.w],
    path: svg("path.edge", { d: curveThrough(layout.edge(edge).points), "marker-end": "url(#arrow)" }),
  }));
  const light = (key) => edges.forEach(({ ends, path }) => path.classList.toggle("lit", ends.includes(key)));
  const boxes = layout.nodes().map((key) =>
    drawBox(layout.node(key), context, { onmouseenter: () => light(key), onmouseleave: () => light(null) }));
  const { left, width, height } = extentOf(layout);
  return svg("svg.diagram", { viewBox: `${left} 0 ${width} ${height}`, style: `width: calc(${width}px * var(--zoom, 1))` },
    svg("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 7, markerHeight: 7, markerUnits: "userSpaceOnUse", orient: "auto" },
      svg("path", { d: "M0,0L8,4L0,8Z" })),
    edges.map(({ path }) => path), boxes);
}

function drawBox({ box, lines, x, y, width, height }, { details, open, cameFrom }, handlers) {
  const frame = { width, height, rx: 6 };
  const content = [
    { transform: `translate(${x - width / 2} ${y - height / 2})`, ...handlers },
    box.repeats > 1 && [6, 3].map((shift) => svg("rect", frame, { x: shift, y: shift })),
    svg("rect", frame),
    lines.map(([kind, text], index) => svg(`text.${kind}`, { x: BOX.padding, y: (index + 1) * BOX.line + 1 }, text)),
  ];
  if (box.foreign) return svg("g.box.foreign", content);
  if (box.opens) return svg(cameFrom.includes(box.opens) ? "a.box.module.visited" : "a.box.module", { href: open(box.opens) }, content);
  function select(event) {
    document.querySelector(".box.chosen")?.classList.remove("chosen");
    event.currentTarget.classList.add("chosen");
    details.replaceChildren(
      el("button.close", { "aria-label": "Close", onclick: () => (details.hidden = true) }, "×"), opDetails(box));
    details.hidden = false;
  }
  const kind = box.implicit ? "implicit" : box.traffic.length > 0 ? "collective" : "local";
  return svg(`g.box.op.${kind}`, { tabindex: 0, onclick: select, onfocus: select }, content);
}

function opDetails(box) {
  const list = (title, tensors) => tensors.length > 0 &&
    [el("h2", title), tensors.map(({ name, type }) => el("p", el("code", name), el("br"), el("code.muted", type)))];
  return el("div", el("h3", box.title), el("p", placeLink(box.place)),
    box.traffic.map((text) => el("p", el("span.traffic", `⇄ ${text}`))),
    list("reads", box.inputs), list("gives", box.outputs));
}
