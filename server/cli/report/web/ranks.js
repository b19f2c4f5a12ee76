// The recorded ranks beside each other, and those that did not reach the end of the script.

const MEMORY_KINDS = ["parameters", "optimizer state", "gradients", "activations", "buffers"];

function nameOfRank({ number, place }) {
  return place ? `rank ${number} (${place})` : `rank ${number}`;
}

/** "rank 3" or "ranks 0-3, 8". */
function nameRanks(numbers) {
  const starts = numbers.filter((number, index) => numbers[index - 1] !== number - 1);
  const ends = numbers.filter((number, index) => numbers[index + 1] !== number + 1);
  const runs = starts.map((start, index) => (start === ends[index] ? start : `${start}-${ends[index]}`));
  return `${numbers.length === 1 ? "rank" : "ranks"} ${runs.join(", ")}`;
}

function peakOf(rank) {
  return total(rank.figures.peak);
}

/** The first of the ranks for which `measure` is highest. */
function worstRank(target, measure) {
  return target.ranks.reduce((worst, rank) => (measure(rank) > measure(worst) ? rank : worst));
}

function positionOn(axis, number) {
  return Math.floor(number / axis.stride) % axis.size;
}

/** A recorded rank that runs the same part of the model as any rank does, if there is one. */
function recordedLike({ target, rank }, number) {
  const isAlike = (other) => target.pipelineAxes.every((axis) => positionOn(axis, other.number) === positionOn(axis, number));
  const hasUnknownStages = target.pipelineAxes.length === 0 && target.ranks.some((each) => each.stages);
  return target.ranks.find((each) => each.number === number) ?? (hasUnknownStages ? undefined : [rank, ...target.ranks].find(isAlike));
}

function stopBanners({ target, tab }) {
  const stopped = groupBy(target.ranks.filter((rank) => rank.stopped), (rank) => JSON.stringify(rank.stopped));
  const why = tab !== "findings" && el("a", { href: address("findings") }, "See why.");
  if (stopped.size === 0) return target.failures.length > 0 && why && el("p.banner", "This run is incomplete. ", why);
  return [...stopped.values()].map((ranks) => el("p.banner.error",
    el("strong", `This run stopped early on ${nameRanks(ranks.map(({ number }) => number))}`),
    ranks[0].stopped.place && [", at ", placeLink(ranks[0].stopped.place, ranks[0].number)], ": ", prose(ranks[0].stopped.message),
    ". The figures cover only what ran until then. ", why));
}

/** A row for each stage, and for any other ranks whose figures differ; nothing if all are alike. */
function stageTable({ target, rank, tab }) {
  const groups = [...groupBy(target.ranks, (each) => JSON.stringify([each.stages, each.figures, !each.stopped])).values()];
  if (groups.length < 2) return null;
  const most = Math.max(1, ...target.ranks.map(peakOf));
  const rows = groups.map((ranks) => {
    const [{ number, stages, figures, stopped }] = ranks;
    const name = nameRanks(ranks.map((each) => each.number));
    return [
      el("a", { href: address(tab, { rank: number }), "aria-current": ranks.includes(rank) && "true" }, stages ? `${stages}: ${name}` : name),
      el("div.bar.wide", figures.peak.map((bytes, kind) => bytes > 0 &&
        el("span", { style: `${seriesStyle(kind)}; width: ${(100 * bytes) / most}%` }, tip(`${MEMORY_KINDS[kind]}: ${spellBytes(bytes)}`)))),
      [stopped && el("span.traffic.implicit", "stopped early"), " ", el("strong", spellBytes(total(figures.peak)))],
      ...figures.highest.map(spellBytes), figures.count, spellBytes(figures.moved),
    ];
  });
  return el("section.card.stages",
    el("h2", groups.some(([{ stages }]) => stages) ? "The stages side by side" : "The recorded ranks side by side"), legend(MEMORY_KINDS),
    table(["", "at the peak", ">peak memory", ...MEMORY_KINDS.map((kind) => `>${kind}`), ">collectives", ">moved"], rows),
    el("p.muted", "Each kind of memory is given at its own highest, so they can add up to more than the peak."));
}
