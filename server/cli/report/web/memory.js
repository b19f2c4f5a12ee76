// One rank's live tensors over the run, as a stacked plot.

const PLOT = { width: 1100, height: 420, left: 72, right: 16, top: 34, bottom: 14 };

function drawMemory({ rank }) {
  const memory = part(rank.memory);
  const peak = total(memory.peak.bytes);
  if (memory.samples.length < 2 || peak === 0) return [stageTable(view), el("p.empty", `Rank ${rank.number} held no tensors to plot.`)];
  return [
    stageTable(view),
    el("section.card", el("h2", `Live tensors on ${nameOfRank(rank)}`), legend(MEMORY_KINDS), memoryPlot(memory),
      el("p.muted", "The horizontal axis is the order of ops, not time. " +
        "The allocator's cache, kernel workspaces and NCCL's buffers are not counted.")),
    el("section.card.narrow.peak",
      el("h2", `Peak: ${spellBytes(peak)} in ${memory.peak.phase} `, placeLink(memory.peakPlace)),
      table(["kind", ">at the peak", ">share", ">at its highest"], MEMORY_KINDS.map((kind, index) => [
        kind, spellBytes(memory.peak.bytes[index]), `${Math.round((100 * memory.peak.bytes[index]) / peak)}%`,
        spellBytes(rank.figures.highest[index]),
      ]))),
  ];
}

function memoryPlot({ samples, budget, peak }) {
  const { width, height, left, right, top, bottom } = PLOT;
  const highest = Math.max(total(peak.bytes), budget) * 1.08;
  const x = (index) => left + ((width - left - right) * index) / samples.length;
  const y = (bytes) => height - bottom - ((height - top - bottom) * bytes) / highest;

  const tick = Math.max(1, 2 ** Math.ceil(Math.log2(highest / 8)));
  const grid = Array.from({ length: Math.floor(highest / tick) + 1 }, (_, step) => [
    svg("line.grid", { x1: left, x2: width - right, y1: y(step * tick), y2: y(step * tick) }),
    svg("text.tick", { x: left - 8, y: y(step * tick) + 4, "text-anchor": "end" }, spellBytes(step * tick)),
  ]);
  // Each area reaches down to zero, and the lower kinds are painted over it.
  const areas = MEMORY_KINDS.map((_, kind) => {
    const steps = samples.map((sample, index) =>
      `V${y(total(sample.bytes.slice(0, kind + 1))).toFixed(1)}H${x(index + 1).toFixed(1)}`);
    return svg("path.area", { style: seriesStyle(kind), d: `M${left},${y(0)}${steps.join("")}V${y(0)}Z` });
  }).reverse();
  const starts = [...samples.keys()].filter((index) => samples[index].phase !== samples[index - 1]?.phase);
  const widthOf = (index) => x(starts[index + 1] ?? samples.length) - x(starts[index]);
  // Phases that alternate quickly would hatch the plot.
  const phases = starts.map((start, index) => [
    (widthOf(index) > 16 || widthOf(index - 1) > 16) && svg("line.phase", { x1: x(start), x2: x(start), y1: 10, y2: y(0) }),
    widthOf(index) > 64 && svg("text.tick", { x: x(start) + 6, y: 22 }, samples[start].phase),
  ]);
  const level = (bytes, name) => [
    svg(`line.${name}`, { x1: left, x2: width - right, y1: y(bytes), y2: y(bytes) }),
    svg(`text.${name}`, name === "peak" ? { x: left + 6 } : { x: width - right, "text-anchor": "end" },
      { y: y(bytes) - 6 }, `${name} ${spellBytes(bytes)}`),
  ];

  const cursor = svg("line.cursor", { y1: top, y2: y(0), visibility: "hidden" });
  function point(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const share = (((event.clientX - box.left) * width) / box.width - left) / (width - left - right);
    const index = Math.max(0, Math.min(samples.length - 1, Math.floor(share * samples.length)));
    const sample = samples[index];
    cursor.setAttribute("transform", `translate(${x(index + 0.5)})`);
    cursor.removeAttribute("visibility");
    showTooltip(event, [`${sample.phase}: ${spellBytes(total(sample.bytes))}`,
      ...MEMORY_KINDS.map((kind, each) => `${kind.padEnd(17)}${spellBytes(sample.bytes[each])}`)].join("\n"));
  }
  function leave() {
    cursor.setAttribute("visibility", "hidden");
    hideTooltip();
  }
  return svg("svg.plot",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Memory over the run", onmousemove: point, onmouseleave: leave },
    grid, areas, phases, level(total(peak.bytes), "peak"), budget > 0 && level(budget, "budget"), cursor);
}
