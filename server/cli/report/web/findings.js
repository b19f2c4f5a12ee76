// The first tab: the headline figures, what could not be checked, and the findings.

function drawFindings(target) {
  const clean = target.findings.length === 0 && target.failures.length === 0;
  return [
    target.communication && headlineFigures(target),
    target.failures.map((failure) => findingCard(target, failure)),
    target.findings.map((finding) => findingCard(target, finding)),
    clean && el("p.empty", "No findings."),
  ];
}

function headlineFigures(target) {
  const figure = (tab, value, caption, tone = "plain") =>
    el(`a.figure.${tone}`, { href: address(tab) }, el("strong", value), el("span", caption));
  const bySeverity = groupBy(target.findings, (finding) => finding.severity);
  const counts = [...bySeverity].map(([severity, findings]) => countOf(findings.length, severity));
  const rows = trainingRows(target);
  const peak = target.memory.peak.bytes.reduce((total, bytes) => total + bytes);
  const verdict = target.failures.length
    ? figure("findings", "Incomplete", counts.join(", ") || "not all was checked", "error")
    : figure("findings", counts[0] ?? "Clean", counts.slice(1).join(", ") || "on the recorded ranks",
        target.findings[0]?.severity ?? "clean");
  return el("div.figures",
    verdict,
    figure("communication", countOf(sum(rows, "count"), "collective"),
      `in ${countOf(target.communication.steps, "step")}, set-up aside`),
    figure("communication", spellBytes(sum(rows, "moved")), "moved by rank 0"),
    figure("memory", spellBytes(peak), "peak memory on rank 0"));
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
    el("dl",
      finding.related.map((related) => footnote("also",
        [placeLink(related.place), " ", quotation(target, related.place), " ", prose(related.message)])),
      finding.notes.map((note) => footnote("note", prose(note))),
      finding.help.map((help) => footnote("help", prose(help))),
      finding.url && footnote("see", link),
      finding.ranks && footnote("ranks", finding.ranks)));
}

function fileAt(target, place) {
  return place?.line && target.source?.find((each) => each.path === place.file);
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
