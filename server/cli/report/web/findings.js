// The first tab: the headline figures, what could not be checked, and the findings.

function drawFindings({ target }) {
  const isWhole = target.failures.length === 0 && !target.ranks.some((rank) => rank.stopped);
  return [
    target.ranks.length > 0 && headlineFigures(target, isWhole),
    target.failures.map((failure) => findingCard(target, failure)),
    target.findings.map((finding) => findingCard(target, finding)),
    stageTable(view),
    isWhole && target.findings.length === 0 && el("p.empty", "No findings."),
  ];
}

/** Each figure is that of the recorded rank on which it is worst. */
function headlineFigures(target, isWhole) {
  const figure = (href, value, caption, tone = "plain") =>
    el(`a.figure.${tone}`, { href }, el("strong", value), el("span", caption));
  const ofWorst = (tab, measure, spell, words) => {
    const rank = worstRank(target, measure);
    const isWorse = target.ranks.some((other) => measure(other) < measure(rank));
    const who = `rank ${rank.number}${rank.stages && ` (${rank.stages})`}`;
    return figure(address(tab, { rank: rank.number }), spell(measure(rank)),
      `${words} ${isWorse ? `${who}, the highest` : target.ranks.length > 1 ? "each recorded rank" : who}`);
  };
  const bySeverity = groupBy(target.findings, (finding) => finding.severity);
  const counts = [...bySeverity].map(([severity, findings]) => countOf(findings.length, severity));
  const verdict = isWhole
    ? figure(address("findings"), counts[0] ?? "Clean", counts.slice(1).join(", ") || "on the recorded ranks",
        target.findings[0]?.severity ?? "clean")
    : figure(address("findings"), target.failures.length ? "Incomplete" : "Stopped early", counts.join(", ") || "not all was checked", "error");
  return el("div.figures",
    verdict,
    ofWorst("communication", (rank) => rank.figures.count, (count) => countOf(count, "collective"),
      `in ${countOf(target.ranks[0].figures.steps, "step")} on`),
    ofWorst("communication", (rank) => rank.figures.moved, spellBytes, "moved by"),
    ofWorst("memory", peakOf, spellBytes, "peak memory on"));
}

/** A hang: for the ranks that halt alike, their last calls and the one in which they wait. */
function laneDiagram(lanes) {
  const call = (kind, { message, place }, rank) =>
    el(`div.call.${kind}`, el("span", kind === "waits" && "waits in ", prose(message)), placeLink(place, rank));
  return el("div.lanes", lanes.map(({ ranks, passed, stand, waits }) => el("div.lane",
    el("strong", nameRanks(ranks)),
    el("div.track", passed.map((each) => call("passed", each, ranks[0])), call(waits ? "waits" : "leaves", stand, ranks[0])))));
}

function findingCard(target, finding) {
  const footnote = (kind, content) => [el("dt", kind), el("dd", content)];
  const link = finding.url.startsWith("https://") ? el("a", { href: finding.url }, finding.url) : finding.url;
  return el(`article.card.finding.${finding.severity}`,
    el("div.heading",
      el("span.badge", finding.rule ? finding.severity : "not checked"),
      el("span.rule", finding.rule), placeLink(finding.place)),
    el("h3", prose(finding.message)),
    excerpt(target, finding),
    finding.lanes.length > 0 && laneDiagram(finding.lanes),
    el("dl",
      finding.related.map((related) => footnote("also",
        [placeLink(related.place), " ", quotation(target, related.place), " ", prose(related.message)])),
      finding.notes.map((note) => footnote("note", prose(note))),
      finding.help.map((help) => footnote("help", prose(help))),
      finding.url && footnote("see", link),
      finding.ranks && footnote("ranks", finding.ranks)));
}

function fileAt(target, place) {
  return place?.line && part(target.files).find((each) => each.path === place.file);
}

/** The code of a place, as far as it stands on its first line. */
function quotation(target, place) {
  const file = fileAt(target, place);
  if (!file || place.line > file.lines.length) return null;
  const { from, to } = partOnLine(place, file, place.line);
  return from < to && el("code", file.lines[place.line - 1].slice(from, to));
}

function excerpt(target, finding) {
  const { place } = finding;
  const file = fileAt(target, place);
  const label = finding.label && el("p.label", prose(finding.label));
  if (!file) return label;
  const last = Math.min(place.endLine, place.line + 5, file.lines.length);
  const lines = [];
  for (let number = place.line; number <= last; number++) {
    lines.push(sourceLine(file, number, [finding]));
  }
  return [el("div.code", lines), label];
}
