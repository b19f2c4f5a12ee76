// The parameters, and what any rank holds of each. shard_picture.js draws them.

const MAX_PICTURES = 200;

function drawShards({ target, rank, parameters }) {
  const cards = el("div.pictures");
  const caption = el("span.muted");
  function list() {
    const typed = parameters.get("holder") || String(rank.number);
    const holder = /^\d+$/.test(typed) && Number(typed) < target.worldSize ? Number(typed) : undefined;
    const recorded = holder !== undefined && recordedLike(view, holder);
    const shards = recorded && part(recorded.shards);
    const matching = shards ? shards.parameters.filter((each) => passesFilter(each.name) || namesOf(each.name).some(passesFilter)) : [];
    caption.replaceChildren(!recorded ? "" : [
      shards.meshes.length > 0 && `Mesh ${shards.meshes.join(", ")}.`,
      `Numbers are ranks; the outlined slices are those of rank ${holder}${recorded.stages && ` (${recorded.stages})`}.`,
    ].filter(Boolean).join(" "));
    cards.replaceChildren(...matching.slice(0, MAX_PICTURES).map((each) => parameterCard(each, holder, recorded.number)));
    if (matching.length > MAX_PICTURES) cards.append(el("p.muted", `and ${matching.length - MAX_PICTURES} more`));
    if (matching.length > 0) return;
    cards.append(el("p.empty",
      holder === undefined ? `The ranks are 0 to ${target.worldSize - 1}.`
        : !recorded ? `No rank of the same stage as rank ${holder} was recorded.`
        : shards.parameters.length === 0 ? `Rank ${holder} had no parameters.` : `Rank ${holder} has no parameter of that name.`));
  }
  list();
  return [
    el("div.toolbar", searchField("Filter by name", "filter", list),
      el("label.muted", "rank ", searchField("Look up a rank", "holder", list, { type: "search", inputmode: "numeric", size: 14 })), caption),
    cards,
  ];
}

/** The names that "blocks.[0 to 31].norm.weight" stands for. */
function namesOf(name) {
  const run = /\[(\d+) to (\d+)\]/.exec(name);
  if (!run) return [name];
  return Array.from({ length: run[2] - run[1] + 1 }, (_, index) => name.replace(run[0], Number(run[1]) + index)).flatMap(namesOf);
}

/** The [begin, end) intervals of a dimension that are held at a coordinate on its axes. */
function heldAt(parameter, { size, axes, pieces, flat }, coordinate) {
  const index = axes.reduce((ordinal, axis, each) => ordinal * parameter.axes[axis].size + coordinate[each], 0);
  if (!flat) return part(pieces)[index];
  const [begin, end] = [index, index + 1].map((shard) => Math.max(0, Math.min(size, shard * flat.shard - flat.offset)));
  return begin < end ? [[begin, end]] : [];
}

function spellIntervals(intervals) {
  const spans = intervals.map(([begin, end]) => `${begin}:${end}`);
  return (spans.length > 4 ? [...spans.slice(0, 2), "…", spans.at(-1)] : spans).join(" + ");
}

function parameterCard(parameter, holder, recorded) {
  const { name, repeats, shape, placements, bytes, itemBytes, axes, dimensions } = parameter;
  const parts = name.split(".");
  const positions = axes.map((axis) => (axis.stride ? positionOn(axis, holder) : holder === recorded ? axis.position : -1));
  let holding = `Rank ${holder} holds all ${spellBytes(bytes)}`;
  if (positions.includes(-1)) {
    holding = `The place of rank ${holder} in this mesh is not known`;
  } else if (dimensions.some((dimension) => dimension.axes.length > 0)) {
    const held = dimensions.map((dimension) => heldAt(parameter, dimension, dimension.axes.map((axis) => positions[axis])));
    const lengths = held.map((intervals) => total(intervals.map(([begin, end]) => end - begin)));
    const slices = held.map((intervals, index) => (lengths[index] === dimensions[index].size ? ":" : spellIntervals(intervals)));
    const local = lengths.reduce((product, length) => product * length, itemBytes);
    holding = local === 0 ? `Rank ${holder} holds nothing of its ${spellBytes(bytes)}`
      : [`Rank ${holder} holds `, el("code", `${dimensions[0].flat ? "flatten()" : ""}[${slices.join(", ")}]`), ", ", el("span.unbroken", `${spellBytes(local)} of ${spellBytes(bytes)}`)];
  }
  return el("article.card.parameter",
    el("p.owner", parts.slice(0, -2).join(".")),
    el("h3", el("code", parts.slice(-2).join(".")), el("span.hint", shape), repeats > 1 && el("span.hint", `×${repeats}`)),
    el("p", placements || "not distributed"),
    dimensions.length > 0 && shardPicture(parameter, holder, positions),
    el("p.muted.holding", holding));
}
