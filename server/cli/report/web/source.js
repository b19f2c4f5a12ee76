// The user's files, with placements after names, and a hover on each expression.

const PYTHON_TOKEN = new RegExp([
  /(?<comment>#.*)/,
  /(?<string>"""[^]*?"""|'''[^]*?'''|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')/,
  /\b(?<keyword>and|as|assert|async|await|break|class|continue|def|del|elif|else|except|finally|for|from|global|if|import|in|is|lambda|nonlocal|not|or|pass|raise|return|try|while|with|yield|None|True|False)\b/,
  /\b(?<literal>\d[\d_.]*(?:e-?\d+)?)/,
].map((pattern) => pattern.source).join("|"), "g");

function drawSource({ target, rank, parameters }) {
  const files = part(target.files);
  const file = files.find((each) => each.path === parameters.get("file")) ?? files[0];
  if (!file) return el("p.empty", "None of your files ran.");
  const inFile = (item) => item.place?.file === file.path;
  const findings = target.findings.filter(inFile);
  const findingsEndingAt = groupBy(findings, (finding) => finding.place.endLine);
  const trafficAt = groupBy(part(rank.communication).rows.filter(inFile), (row) => row.place.line);

  const lines = file.lines.map((_, index) => {
    const number = index + 1;
    const line = sourceLine(file, number, findings);
    if (trafficAt.has(number)) line.append(trafficBadge(trafficAt.get(number)));
    if (number === Number(parameters.get("line"))) line.classList.add("wanted");
    return [line, (findingsEndingAt.get(number) ?? []).map((finding) =>
      el(`div.remark.${finding.severity}`, el("span.rule", finding.rule), " ", prose(finding.message)))];
  });
  const folder = commonFolder(files.map(({ path }) => path));
  return [
    el("div.files", files.map((each) =>
      el("a", { href: address("source", { file: each.path }), title: each.path, "aria-current": each === file && "page" },
        each.path.slice(folder.length)))),
    el("p.muted", `Point at an expression to see its placements, local shape and gradient on ${nameOfRank(rank)}.`),
    el("div.code.card", lines),
  ];
}

/** With its last slash; empty if the paths share none. */
function commonFolder(paths) {
  const folders = [...paths[0].matchAll(/\//g)].map(({ index }) => paths[0].slice(0, index + 1));
  return folders.findLast((folder) => paths.every((path) => path.startsWith(folder))) ?? "";
}

function trafficBadge(rows) {
  const details = rows.map((row) =>
    `${row.phase}: ${row.count} × ${row.kind} on ${row.axis}, each of ${spellBytes(row.each)}, ${spellBytes(row.moved)} moved${row.implicit ? " (implicit)" : ""}`);
  return el(rows.some((row) => row.implicit) ? "span.traffic.implicit" : "span.traffic", tip(details.join("\n")),
    `⇄ ${countOf(sum(rows, "count"), "collective")}, ${spellBytes(sum(rows, "moved"))} moved`);
}

/** For each line of a file, the tokens, hovers and hints on it, for the rank in view. */
function marksOf(file) {
  if (file.marks && file.marked === view.rank) return file.marks;
  const seen = view.rank && part(view.rank.source).find(({ path }) => path === file.path);
  file.marked = view.rank;
  file.marks = file.lines.map(() => ({ tokens: [], hovers: [], hints: [] }));
  let index = 0;
  let start = 0;
  for (const match of file.lines.join("\n").matchAll(PYTHON_TOKEN)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    let at = match.index;
    for (const text of match[0].split("\n")) {
      while (at > start + file.lines[index].length) start += file.lines[index++].length + 1;
      file.marks[index].tokens.push({ from: at - start, to: at - start + text.length, kind });
      at += text.length + 1;
    }
  }
  // The smallest first, so that the first one found at a column is the innermost.
  const extent = (hover) => (hover.endLine - hover.line) * 1e6 + hover.endColumn - hover.column;
  for (const hover of [...(seen?.hovers ?? [])].sort((one, other) => extent(one) - extent(other))) {
    for (let number = hover.line; number <= hover.endLine; number++) {
      file.marks[number - 1]?.hovers.push({ ...partOnLine(hover, file, number), text: hover.text });
    }
  }
  for (const hint of seen?.hints ?? []) file.marks[hint.line - 1]?.hints.push(hint);
  return file.marks;
}

function partOnLine(place, file, number) {
  const text = file.lines[number - 1];
  return {
    from: number === place.line ? place.column : text.length - text.trimStart().length,
    to: number === place.endLine ? place.endColumn : text.length,
  };
}

function sourceLine(file, number, findings) {
  const text = file.lines[number - 1];
  const { tokens, hovers, hints } = marksOf(file)[number - 1];
  const flaws = findings
    .filter(({ place }) => place.line <= number && number <= place.endLine)
    .map(({ place, severity }) => ({ ...partOnLine(place, file, number), severity }));
  const edges = [...tokens, ...hovers, ...flaws].flatMap(({ from, to }) => [from, to]);
  const cuts = [...new Set([0, text.length, ...edges, ...hints.map((hint) => hint.column)])];
  cuts.sort((one, other) => one - other);

  const pieces = cuts.slice(1).map((to, index) => {
    const from = cuts[index];
    const covering = (marks) => marks.find((mark) => mark.from <= from && to <= mark.to);
    const [token, hover, flaw] = [tokens, hovers, flaws].map(covering);
    const classes = [token?.kind, hover && "known", flaw && `flaw.${flaw.severity}`].filter(Boolean);
    const piece = text.slice(from, to);
    return [
      classes.length ? el(`span.${classes.join(".")}`, hover && tip(hover.text), piece) : piece,
      hints.filter((hint) => hint.column === to).map((hint) => el("span.hint", hover && tip(hover.text), hint.label)),
    ];
  });
  return el("div.line", { "data-number": number }, pieces);
}
