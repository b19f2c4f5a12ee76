// A picture of each parameter: which mesh coordinate holds which slice.

const MAX_PICTURES = 200;

function drawShards({ shards }) {
  const { parameters, meshes } = shards;
  if (parameters.length === 0) return el("p.empty", "The run had no parameters.");
  const search = el("input", { type: "search", placeholder: "Filter by name", "aria-label": "Filter by name", oninput: list });
  const cards = el("div.pictures");
  function list() {
    const matching = parameters.filter(({ name }) => name.toLowerCase().includes(search.value.toLowerCase()));
    cards.replaceChildren(...matching.slice(0, MAX_PICTURES).map(parameterCard));
    if (matching.length > MAX_PICTURES) cards.append(el("p.muted", `and ${matching.length - MAX_PICTURES} more`));
  }
  list();
  return [
    el("div.toolbar", search, el("span.muted",
      meshes.length > 0 && `Mesh ${meshes.join(", ")}. `, "The outlined slices are those of the mesh's first rank.")),
    cards,
  ];
}

function parameterCard(parameter) {
  const { name, repeats, shape, placements, localBytes, bytes, dimensions } = parameter;
  const parts = name.split(".");
  const empty = dimensions.filter((dimension) => dimension.empty > 0);
  return el("article.card.parameter",
    el("p.owner", parts.slice(0, -2).join(".")),
    el("h3", el("code", parts.slice(-2).join(".")), el("span.hint", shape)),
    el("p", placements || "not distributed"),
    dimensions.length > 0 && shardPicture(dimensions),
    el("p.muted", `${spellBytes(localBytes)} of ${spellBytes(bytes)} on rank 0`, repeats > 1 && `, ×${repeats}`,
      empty.map((dimension) => `; ${countOf(dimension.empty, "shard")} of dimension ${dimension.number} empty`)));
}

/** The bands of a dimension with their share of a length; a gap is as wide as its neighbour. */
function measureBands(dimension, length) {
  const bands = dimension?.bands.length ? dimension.bands : [{ coordinate: [] }];
  const weightOf = (band) => (band.hidden ? weightOf(bands[0]) : band.end - band.begin || 1);
  const scale = length / bands.reduce((total, band) => total + weightOf(band), 0);
  let at = 0;
  return bands.map((band) => {
    const size = weightOf(band) * scale;
    at += size;
    const holder = (band.coordinate ?? []).map((index, axis) => `${dimension.axes[axis]} ${index}`);
    return { ...band, at: at - size, size, holder, slice: band.end ? `${band.begin}:${band.end}` : ":" };
  });
}

function shardPicture(dimensions) {
  const [down, across] = dimensions.length === 2 ? dimensions : [null, dimensions[0]];
  const [left, top, width, height] = [down ? 20 : 2, 20, down ? 280 : 298, down ? 180 : 44];
  const rows = measureBands(down, height);
  const columns = measureBands(across, width);
  const caption = (dimension) => `dim ${dimension.number}: ${dimension.size}` +
    (dimension.axes.length ? ` over ${dimension.axes.join(", ")}` : "");

  const cells = rows.flatMap((row) => columns.map((column) => {
    const frame = { x: left + column.at, y: top + row.at, width: column.size, height: row.size };
    const middle = { x: frame.x + frame.width / 2, y: frame.y + frame.height / 2 };
    if (row.hidden || column.hidden) {
      return svg("text.gap", middle, tip(`${row.hidden ?? column.hidden} more slices`), row.hidden ? "⋯" : "⋮");
    }
    const coordinate = [...row.coordinate, ...column.coordinate];
    const holder = [...row.holder, ...column.holder].join(", ") || "every rank";
    const fits = frame.height >= 12 && frame.width >= holder.length * 6 + 4;
    return svg(coordinate.some((index) => index > 0) ? "g.cell" : "g.cell.first",
      { style: seriesStyle(coordinate.at(-1) ?? 0) },
      tip(`${holder} holds ${[down && `dim ${down.number} [${row.slice}]`, `dim ${across.number} [${column.slice}]`].filter(Boolean).join(", ")}`),
      svg("rect", frame), fits && svg("text", middle, holder));
  }));
  // Last, so that no neighbour covers the outline.
  cells.sort((one, other) => one.classList.contains("first") - other.classList.contains("first"));
  return svg("svg.picture", { viewBox: `0 0 302 ${top + height + 2}`, role: "img", "aria-label": dimensions.map(caption).join("; ") },
    svg("text.tick", { x: left + width / 2, y: 12, "text-anchor": "middle" }, caption(across)),
    down && svg("text.tick", { transform: `translate(12 ${top + height / 2}) rotate(-90)`, "text-anchor": "middle" }, caption(down)),
    cells);
}
