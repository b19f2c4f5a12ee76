// Rank 0's collectives: by mesh axis, by module, and one by one.

const MAX_MODULE_BARS = 25;
const MAX_COLLECTIVE_ROWS = 500;

function trainingRows(target) {
  return target.communication.rows.filter((row) => row.in_step);
}

function drawCommunication(target) {
  const rows = trainingRows(target);
  const rest = target.communication.rows.filter((row) => !row.in_step);
  const aside = rest.length > 0 && el("p.muted",
    `Left out here, from set-up and from after the training loop: ${countOf(sum(rest, "count"), "collective")} of ${spellBytes(sum(rest, "bytes"))}.`);
  if (rows.length === 0) return [el("p.empty", "No collectives in the step."), aside];
  const axes = [...new Set(rows.map((row) => row.axis))].sort();
  const largest = [...rows].sort((one, other) => other.moved - one.moved).slice(0, MAX_COLLECTIVE_ROWS);
  return [
    el("div.pair",
      el("section.card", el("h2", "By axis"), axisTable(rows, axes),
        el("p.muted", "Moved is what rank 0 sends or receives, by ring algorithms. " +
          "Time is an estimate from the configured links, with no overlap with computation."), aside),
      el("section.card", el("h2", "By module"), legend(axes), moduleBars(rows, axes))),
    el("section.card", el("h2", largest.length < rows.length ? `The ${largest.length} largest` : "By line"),
      table(["caused by", "module", "phase", "axis", "collective", ">calls", ">each", ">moved"],
        largest.map((row) => [
          placeLink(row.place), el("code", row.module), row.phase, row.axis,
          [row.kind, row.implicit && el("span.traffic.implicit", "implicit"), row.agent && el("span.hint", row.agent)],
          row.count, spellBytes(row.each), spellBytes(row.moved),
        ]))),
  ];
}

function axisTable(rows, axes) {
  const totals = (group) => [sum(group, "count"), spellBytes(sum(group, "moved")), spellSeconds(sum(group, "seconds"))];
  const lines = axes.flatMap((axis) => {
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
