// Building blocks of all tabs. Text reaches the page only as text nodes, never as markup.

/** el("a.link.wide", {href, onclick}, "text", child, [children]); null and false are left out. */
function el(selector, ...parts) {
  return fill((tag) => document.createElement(tag), selector, parts);
}

function svg(selector, ...parts) {
  return fill((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, parts);
}

function fill(create, selector, parts) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  element.classList.add(...classes);
  for (const part of parts.flat(Infinity)) {
    if (part === null || part === undefined || part === false || part === "") continue;
    if (part instanceof Node || typeof part !== "object") {
      element.append(part);
      continue;
    }
    for (const [name, value] of Object.entries(part)) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (value !== null && value !== false) element.setAttribute(name, value);
    }
  }
  return element;
}

function spellBytes(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  let unit = 0;
  for (; bytes >= 1024 && unit < units.length - 1; unit++) bytes /= 1024;
  return `${Number(bytes.toFixed(bytes < 100 ? 1 : 0))} ${units[unit]}`;
}

function spellSeconds(seconds) {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${Number((seconds * scale).toPrecision(3))} ${unit}`;
}

function countOf(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function total(numbers) {
  return numbers.reduce((all, number) => all + number, 0);
}

function sum(items, field) {
  return total(items.map((item) => item[field]));
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

/** The colour of the nth series, as the variable that the style sheet reads. */
function seriesStyle(index) {
  return `--series: var(--series-${index % 8})`;
}

function legend(names) {
  return el("div.legend", names.map((name, index) => el("span", { style: seriesStyle(index) }, name)));
}

/** A message, with what stands in backticks as code. */
function prose(text) {
  return text.split(/`([^`]*)`/).map((part, index) => (index % 2 ? el("code", part) : part));
}

/** `columns` are headings; one that starts with ">" is a number's. */
function table(columns, rows) {
  const kind = (index) => (columns[index].startsWith(">") ? ".number" : "");
  return el("div.scroll", el("table",
    el("thead", el("tr", columns.map((name, index) => el(`th${kind(index)}`, name.replace(">", ""))))),
    el("tbody", rows.map((row) => el("tr", row.map((cell, index) => el(`td${kind(index)}`, cell)))))));
}

function placeLink(place, rank = view.rank?.number ?? 0) {
  if (!place) return null;
  const href = address("source", { rank, file: place.file, line: place.line });
  return el("a.place", { href }, place.line ? `${place.file}:${place.line}` : place.file);
}

/** A field whose text stands in the address, so that a link or the way back keeps it. */
function searchField(label, key, onChange, attributes = { type: "search" }) {
  function oninput({ target }) {
    view.parameters.set(key, target.value);
    history.replaceState(null, "", address(view.tab, Object.fromEntries(view.parameters)));
    onChange();
  }
  return el("input", attributes, { placeholder: label, "aria-label": label, value: view.parameters.get(key), oninput });
}

/** Whether a name has what the filter holds, which may be written as `named_parameters()` does. */
function passesFilter(name) {
  const wrappers = /(?<=^|\.)(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(\.|$)/g;
  const wanted = (view.parameters.get("filter") ?? "").trim().replace(wrappers, "");
  return name.toLowerCase().includes(wanted.toLowerCase());
}

function showTooltip(event, ...content) {
  const tooltip = document.getElementById("tooltip");
  tooltip.replaceChildren(...content);
  tooltip.hidden = false;
  const { width, height } = tooltip.getBoundingClientRect();
  const fitsBelow = event.clientY + 20 + height < innerHeight;
  tooltip.style.left = `${Math.max(8, Math.min(event.clientX + 12, innerWidth - width - 24))}px`;
  tooltip.style.top = `${Math.max(8, fitsBelow ? event.clientY + 20 : event.clientY - height - 14)}px`;
}

function hideTooltip() {
  document.getElementById("tooltip").hidden = true;
}

/** Attributes that give an element a tooltip. */
function tip(text) {
  return { onmousemove: (event) => showTooltip(event, text), onmouseleave: hideTooltip };
}
