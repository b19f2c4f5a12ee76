// The frame of the page. What is shown follows from the address, so links and history work.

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

  function show() {
    const parameters = new URLSearchParams(location.hash.slice(1));
    const target = targets[Number(parameters.get("target"))] ?? targets[0];
    const names = Object.keys(tabs).filter((name) => target[name]);
    const tab = names.find((name) => name === parameters.get("tab")) ?? names[0];
    const chooser = el("select",
      { "aria-label": "Target", onchange: () => (location.hash = address(tab, { target: chooser.selectedIndex })) },
      targets.map((each) => el("option", { selected: each === target }, each.name)));

    hideTooltip();
    document.querySelector("header").replaceChildren(
      el("div.title", el("span.brand", "shardlens"),
        targets.length > 1 ? chooser : el("h1", target.name), el("span.muted", target.run)),
      el("nav", names.map((name) =>
        el("a", { href: address(name), "aria-current": name === tab && "page" }, name))));
    const cutShort = target.failures.length > 0 && tab !== "findings";
    document.querySelector("main").replaceChildren(el(`div.${tab}-tab`,
      cutShort && el("p.banner", "This run is incomplete. ", el("a", { href: address("findings") }, "See why.")),
      tabs[tab](target, parameters)));
    scrollTo(0, 0);
    document.querySelector(".line.wanted")?.scrollIntoView({ block: "center" });
  }

  addEventListener("hashchange", show);
  show();
});
