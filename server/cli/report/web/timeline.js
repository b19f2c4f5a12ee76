// The estimated step in time: a row for each stream and each group of the recorded ranks.

const TIMELINE = { width: 1100, left: 170, right: 30, top: 22, row: 22 };
const TIMELINE_PHASES = ["forward", "backward", "optimizer"];

/** The chosen rank, among one rank of each other stage. */
function drawTimeline({ target, rank }) {
  const [headline, ...details] = target.estimate;
  if (!headline) return el("p.empty", "There is no estimate, since no whole step ran.");
  const stages = groupBy(target.ranks, (each) => [each.stages, ...target.pipelineAxes.map((axis) => positionOn(axis, each.number))].join());
  const shown = [...stages.values()].map((ranks) => (ranks.includes(rank) ? rank : ranks[0]));
  return [
    el("section.card", el("h2", headline), el("ul", details.map((line) => el("li", prose(line))))),
    shown.map((each) => el("section.card",
      el("h2", `The step of ${nameOfRank(each)} `, el("span.muted", `${spellSeconds(part(each.timeline).exposed)} of exposed communication, estimated`)),
      legend(TIMELINE_PHASES), timelinePlot(each.number, part(each.timeline)))),
  ];
}

function timelinePlot(number, { lanes, seconds }) {
  const { width, left, right, top, row } = TIMELINE;
  const height = top + row * lanes.length;
  const x = (time) => left + ((width - left - right) * time) / (seconds || 1);
  const grid = [0, 0.25, 0.5, 0.75, 1].map((share) => [
    svg("line.grid", { x1: x(share * seconds), x2: x(share * seconds), y1: top - 4, y2: height }),
    svg("text.tick", { x: x(share * seconds), y: 12, "text-anchor": "middle" }, spellSeconds(share * seconds)),
  ]);
  const rows = lanes.map(({ name, bars }, index) => [
    svg("text.tick", { x: left - 8, y: top + row * index + 13, "text-anchor": "end" }, name),
    bars.map(([from, to, phase, operator, place, count]) => svg("rect.area",
      { x: x(from / 1e6), y: top + row * index, width: Math.max(0.5, x(to / 1e6) - x(from / 1e6)), height: row - 4 },
      { style: seriesStyle(TIMELINE_PHASES.indexOf(phase)) },
      tip(`${operator}${count > 1 ? ` and ${count - 1} more` : ""}: ${spellSeconds((to - from) / 1e6)}\n${phase} ${place}`))),
  ]);
  return svg("svg.plot", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `The step of rank ${number}` }, grid, rows);
}
