// One rank's collectives: by mesh axis, by module and by line. All totals are of bytes moved.

const MAX_MODULE_BARS = 25;
const MAX_LINES = 200;

function drawCommunication({ rank }) {
  const { rows, outside } = part(rank.communication);
  const aside = outside.count > 0 && el("p.muted",
    `Left out here, from set-up and from after the training loop: ${countOf(outside.count, "collective")}, ${spellBytes(outside.moved)} moved.`);
  if (rows.length === 0) return [el("p.empty", "No collectives in the step."), aside];
  const axes = [...new Set(rows.map((row) => row.axis))].sort();
  const tables = el("div");
  function list() {
    const shown = rows.map(inFilteredModules).filter((row) => row.count > 0);
    tables.replaceChildren(shown.length === 0 ? el("p.empty", "No module of that name communicates.") : el("div",
      el("div.pair",
        el("section.card", el("h2", "By axis"), axisTable(shown),
          el("p.muted", "Time is an estimate for the chosen hardware, with no overlap with computation."), aside),
        el("section.card", el("h2", "Moved by module"), legend(axes), moduleBars(shown, axes))),
      lineTable(shown)));
  }
  list();
  return [
    el("div.toolbar", searchField("Filter by module", "filter", list),
      el("span.muted", `Moved is what ${nameOfRank(rank)} sends or receives, by ring algorithms.`)),
    tables,
  ];
}

/** A row with only its calls in the modules that pass the filter. */
function inFilteredModules(row) {
  if (passesFilter(row.module)) return row;
  const modules = Object.entries(row.modules).filter(([name]) => passesFilter(name));
  const count = total(modules.map(([, calls]) => calls));
  const share = count / row.count;
  return { ...row, module: modules.length === 1 ? modules[0][0] : row.module, count, moved: row.moved * share, seconds: row.seconds * share };
}

function lineTable(rows) {
  const byMoved = (one, other) => other.moved - one.moved;
  const lines = [...groupBy(rows, ({ place }) => `${place?.file}:${place?.line}`).values()]
    .map((group) => ({ group: group.sort(byMoved), moved: sum(group, "moved") })).sort(byMoved);
  const cells = lines.slice(0, MAX_LINES).flatMap(({ group, moved }) => [
    [el("strong.total", placeLink(group[0].place) ?? "outside your code"), "", "", "", el("strong", sum(group, "count")), "", el("strong", spellBytes(moved))],
    ...group.map((row) => [
      el("span.indent", row.module ? el("code", row.module) : el("span.muted", "top level")), row.phase, row.axis,
      [row.kind, row.implicit && el("span.traffic.implicit", "implicit"), row.agent && el("span.hint", row.agent)],
      row.count, spellBytes(row.each), spellBytes(row.moved),
    ]),
  ]);
  return el("section.card.lines", el("h2", lines.length > MAX_LINES ? `The ${MAX_LINES} lines that move most` : "By line"),
    table(["line, module", "phase", "axis", "collective", ">calls", ">gathered size of one", ">moved"], cells));
}

function axisTable(rows) {
  const totals = (group) => [sum(group, "count"), spellBytes(sum(group, "moved")), spellSeconds(sum(group, "seconds"))];
  const lines = [...new Set(rows.map((row) => row.axis))].sort().flatMap((axis) => {
    const own = rows.filter((row) => row.axis === axis);
    return [
      [`${axis} (${own[0].ranks})`, "", ...totals(own)].map((cell) => el("strong", cell)),
      ...[...groupBy(own, (row) => `${row.phase} ${row.kind}`).values()].map((group) =>
        [el("span.indent", group[0].phase), group[0].kind, ...totals(group)]),
    ];
  });
  return table(["axis", "collective", ">calls", ">moved", ">time"], lines);
}

function moduleBars(rows, axes) {
  const modules = [...groupBy(rows, (row) => row.module)]
    .map(([name, group]) => ({ name, group, moved: sum(group, "moved") }))
    .sort((one, other) => other.moved - one.moved);
  const most = Math.max(1, modules[0].moved);
  const segment = (group, axis, index) => {
    const own = group.filter((row) => row.axis === axis);
    const moved = sum(own, "moved");
    return own.length > 0 && el("span", { style: `${seriesStyle(index)}; width: ${(100 * moved) / most}%` },
      tip(`${axis}: ${countOf(sum(own, "count"), "call")}, ${spellBytes(moved)}`));
  };
  return [
    el("div.bars", modules.slice(0, MAX_MODULE_BARS).map(({ name, group, moved }) => [
      name ? el("code", name) : el("span.muted", "top level"),
      el("div.bar", axes.map((axis, index) => segment(group, axis, index))),
      el("span.number", spellBytes(moved)),
    ])),
    modules.length > MAX_MODULE_BARS && el("p.muted", `and ${countOf(modules.length - MAX_MODULE_BARS, "smaller one")}`),
  ];
}
