// The frame of the page. What is shown follows from the address, so links and history work.

const parsedParts = new Map();

/** A piece of the report's data, by its number. */
function part(number) {
  if (!parsedParts.has(number)) parsedParts.set(number, JSON.parse(document.getElementById(`part-${number}`).textContent));
  return parsedParts.get(number);
}

/** The target, the recorded rank and the tab that the address asks for, with its other parameters. */
let view;

/** The address of a tab of the target and rank in view, with that tab's own parameters. */
function address(tab, parameters = {}) {
  return `#${new URLSearchParams({ target: view.target.name, rank: view.rank?.number ?? 0, tab, ...parameters })}`;
}

addEventListener("DOMContentLoaded", () => {
  const targets = JSON.parse(document.getElementById("data").textContent);
  const tabs = {
    findings: drawFindings,
    source: drawSource,
    communication: drawCommunication,
    memory: drawMemory,
    timeline: drawTimeline,
    shards: drawShards,
    graph: drawGraph,
  };
  const scrolled = new Map();
  const placeOfView = () => JSON.stringify([view.target.name, view.tab, view.parameters.get("module"), view.parameters.get("file")]);
  const scrollers = () => [document.scrollingElement, ...document.querySelectorAll(".stage > .scroll")];

  function chooser(label, options, chosen, addressOf) {
    return el("select", { "aria-label": label, onchange: (event) => (location.hash = addressOf(event.target.selectedIndex)) },
      options.map((text, index) => el("option", { selected: index === chosen }, text)));
  }

  function show() {
    if (view) scrolled.set(placeOfView(), scrollers().map((each) => [each.scrollLeft, each.scrollTop]));
    const parameters = new URLSearchParams(location.hash.slice(1));
    const target = targets.find(({ name }) => name === parameters.get("target")) ?? targets[0];
    const rank = target.ranks.find(({ number }) => number === Number(parameters.get("rank"))) ?? target.ranks[0];
    const names = rank ? Object.keys(tabs) : ["findings"];
    const tab = names.find((name) => name === parameters.get("tab")) ?? names[0];
    view = { target, rank, tab, parameters, earlier: view?.parameters };

    const others = Object.fromEntries([...parameters].filter(([key]) => key !== "holder"));
    hideTooltip();
    document.querySelector("header").replaceChildren(
      el("div.title", el("span.brand", "shardlens"),
        targets.length > 1
          ? chooser("Target", targets.map(({ name }) => name), targets.indexOf(target), (index) => address(tab, { target: targets[index].name, rank: 0 }))
          : el("h1", target.name),
        target.ranks.length > 1 && chooser("Rank", target.ranks.map(nameOfRank), target.ranks.indexOf(rank),
          (index) => address(tab, { ...others, rank: target.ranks[index].number })),
        el("span.muted", target.run)),
      el("nav", names.map((name) =>
        el("a", { href: address(name), "aria-current": name === tab && "page" }, name))));
    document.querySelector("main").replaceChildren(el(`div.${tab}-tab`, stopBanners(view), tabs[tab](view)));
    scrollers().forEach((each, index) => each.scrollTo(...(scrolled.get(placeOfView())?.[index] ?? [0, 0])));
    if (!scrolled.has(placeOfView())) revealFirstBox();
    const chosen = document.querySelector(".files [aria-current]");
    if (chosen) chosen.parentNode.scrollTop = chosen.offsetTop;
    document.querySelector(".line.wanted")?.scrollIntoView({ block: "center" });
  }

  addEventListener("hashchange", show);
  show();
});
