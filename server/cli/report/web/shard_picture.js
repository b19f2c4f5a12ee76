// A picture of a parameter: which rank holds which slice.

/** Beyond these, slices are left out: never the first, the last or those that are looked up. */
const PICTURE = { width: 280, mostColumns: 16, mostRows: 32, mostTiles: 256, mostStripes: 12, tilesInRow: 8, row: 14 };

/** The slices of a dimension in their order, each with the coordinate that holds it. */
function bandsOf(parameter, dimension, positions, most) {
  const sizes = dimension.axes.map((axis) => parameter.axes[axis].size);
  let coordinates = [[]];
  for (const size of sizes) coordinates = coordinates.flatMap((outer) => Array.from({ length: size }, (_, index) => [...outer, index]));
  const bands = [];
  let empty = 0;
  for (const coordinate of coordinates) {
    const held = heldAt(parameter, dimension, coordinate);
    const isOwn = dimension.axes.every((axis, index) => positions[axis] === coordinate[index]);
    for (const [begin, end] of held) bands.push({ begin, end, coordinate, isOwn });
    empty += held.length === 0 ? 1 : 0;
  }
  bands.sort((one, other) => one.begin - other.begin);
  if (bands.length <= most) return { bands, empty };
  const own = bands.findIndex((band) => band.isOwn);
  const isKept = (index) => index < Math.min(most, 32) - 7 || index >= bands.length - 2 || Math.abs(index - own) <= 1;
  const kept = [];
  bands.forEach((band, index) => {
    if (isKept(index)) kept.push(band);
    else if (kept.at(-1).hidden) kept.at(-1).hidden++;
    else kept.push({ hidden: 1 });
  });
  return { bands: kept, empty };
}

/** Gives bands their share of a length; a gap is as wide as the first band. */
function spread(bands, length) {
  const weightOf = (band) => (band.hidden ? weightOf(bands[0]) : band.end - band.begin || 1);
  const scale = length / total(bands.map(weightOf));
  let at = 0;
  return bands.map((band) => ({ ...band, size: weightOf(band) * scale, at: (at += weightOf(band) * scale) - weightOf(band) * scale }));
}

/** `slices` pairs each drawn dimension with a band of it. */
function shardCell(parameter, holder, positions, slices, frame) {
  const middle = { x: frame.x + frame.width / 2, y: frame.y + frame.height / 2 };
  const gap = slices.find(([, band]) => band.hidden);
  if (gap) return svg("text.gap", middle, tip(`${gap[1].hidden} more slices; look up a rank to see its own`), "…");
  const held = slices.flatMap(([dimension, band]) => dimension.axes.map((axis, index) => [axis, band.coordinate[index]])).sort(([one], [other]) => one - other);
  const place = held.map(([axis, position]) => `${parameter.axes[axis].name} ${position}`).join(", ");
  const isNumbered = held.length > 0 && held.every(([axis]) => parameter.axes[axis].stride);
  const number = holder + total(held.map(([axis, position]) => (position - positions[axis]) * parameter.axes[axis].stride));
  const others = parameter.axes.filter((_, axis) => !held.some(([cut]) => cut === axis)).map(({ name }) => name);
  const who = isNumbered ? `rank ${number} (${place})` : place || "every rank";
  const what = slices.map(([dimension, band]) => `${dimension.title} [${dimension.axes.length ? `${band.begin}:${band.end}` : ":"}]`);
  const fits = (text) => frame.height >= 11 && frame.width >= text.length * 6 + 3;
  const label = (isNumbered ? [`${number} · ${place}`, `${number}`] : [who]).find(fits);
  return svg(slices.every(([, band]) => band.isOwn) ? "g.cell.own" : "g.cell",
    { style: seriesStyle(held.at(-1)?.[1] ?? 0) },
    tip(`${who} holds ${what.join(", ")}${isNumbered && others.length > 0 ? `\nlikewise along ${others.join(", ")}` : ""}`),
    svg("rect", frame), label && svg("text", middle, label));
}

function shardPicture(parameter, holder, positions) {
  const all = parameter.dimensions.map((dimension, number) => ({ ...dimension, number, title: dimension.flat ? "elements" : `dim ${number}` }));
  const cut = all.filter(({ axes }) => axes.length > 0);
  const drawn = [...cut, ...all.filter(({ axes }) => axes.length === 0)].slice(0, 2).sort((one, other) => one.number - other.number);
  const caption = ({ title, size, axes }) => `${title}: ${size}${axes.length ? ` over ${axes.map((axis) => parameter.axes[axis].name).join(", ")}` : ""}`;
  const [left, top, { width }] = [20, 20, PICTURE];
  const cell = (slices, x, y, across, down) => shardCell(parameter, holder, positions, slices, { x: left + x, y: top + y, width: across, height: down });

  // One dimension with many slices is wrapped like text, which leaves room for every rank's number.
  const lone = cut.length === 1 && bandsOf(parameter, cut[0], positions, PICTURE.mostTiles);
  const isTiled = lone && lone.bands.length > PICTURE.mostStripes;
  const [down, across] = isTiled ? [null, cut[0]] : drawn.length === 2 ? drawn : [null, drawn[0]];
  const columns = isTiled ? lone : bandsOf(parameter, across, positions, PICTURE.mostColumns);
  const rows = down && bandsOf(parameter, down, positions, PICTURE.mostRows);
  let height = rows ? Math.max(180, rows.bands.length * PICTURE.row) : 44;
  let cells;
  if (isTiled) {
    const perRow = PICTURE.tilesInRow;
    const [tileWidth, tileHeight] = [width / perRow, lone.bands.length > 64 ? PICTURE.row : 22];
    cells = lone.bands.map((band, index) => cell([[across, band]], (index % perRow) * tileWidth, Math.floor(index / perRow) * tileHeight, tileWidth, tileHeight));
    height = Math.ceil(lone.bands.length / perRow) * tileHeight;
  } else {
    cells = (rows ? spread(rows.bands, height) : [{ at: 0, size: height }]).flatMap((row) => spread(columns.bands, width).map((column) =>
      cell(rows ? [[down, row], [across, column]] : [[across, column]], column.at, row.at, column.size, row.size)));
  }
  // Last, so that no neighbour covers the outline.
  cells.sort((one, other) => one.classList.contains("own") - other.classList.contains("own"));
  return [
    svg("svg.picture", { viewBox: `0 0 302 ${top + height + 2}`, role: "img", "aria-label": drawn.map(caption).join("; ") },
      svg("text.tick", { x: left + width / 2, y: 12, "text-anchor": "middle" }, caption(across), isTiled && ", row by row"),
      down && svg("text.tick", { transform: `translate(12 ${top + height / 2}) rotate(-90)`, "text-anchor": "middle" }, caption(down)),
      cells),
    [[down, rows], [across, columns]].map(([dimension, slices]) => dimension && !dimension.flat && slices.empty > 0 &&
      el("p.muted", `${countOf(slices.empty, "shard")} of dimension ${dimension.number} empty`)),
  ];
}
