// The view of one kind of block: its costs, its rules, and its graph before and after fusion.

const RULE_MEANINGS = {
  neutral: "times one or plus zero does nothing",
  "idle-view": "a view that changes nothing goes",
  inverse: "an operation undoes the one before it",
  "slice-joined": "a slice of a join needs only one side",
  "absorb-projections": "project queries, not cached positions",
  "attend-by-length": "long and short sequences attend apart",
  "split-positions": "attend to parts of the cache at once",
  "sort-choices": "sort rows by their expert",
  "map-sorted": "do element-wise work in sorted order",
  "stay-sorted": "stay sorted between two products",
  store: "a kernel fills a value's buffer",
  compute: "compute a value at a place in a kernel",
  load: "a use reads the buffer",
  "inline-free": "a view is computed where it is used",
  fuse: "a use computes the value itself",
};

/** They last while the reader goes from block to block. */
const graphOptions = { showsAll: false, opensAll: false };

function blocksView(plan) {
  const dearest = plan.blocks.reduce((a, b) => (b.seconds > a.seconds ? b : a));
  const block = pick("block", plan.blocks, (block) => block.label, dearest);
  const entry = (other) =>
    link({ block: other.label, way: null }, other === block, other.label, html("small", {}, `×${other.calls}`));
  const firstUse = (block) => plan.blocks.findIndex((other) => other.name === block.name);
  const byName = [...plan.blocks].sort((a, b) => firstUse(a) - firstUse(b));
  const menu = html("div", { class: "choices blocks" }, byName.map(entry));
  if (!block) return [menu, absent("block", "block", "This plan")];

  const way = pick("way", block.ways, (way) => String(block.ways.indexOf(way)), block.ways[0]);
  const time = `${duration(block.seconds / block.calls)} each, ${percent(block.seconds / plan.seconds)} of the step`;
  const [first, last] = block.layers;
  return [
    menu,
    html("h2", {}, block.label, html("small", {}, `${counted(block.calls, "call")}, ${time}`)),
    note(first === last ? `It is in layer ${first}` : `It is in layers ${first} to ${last}`, `, and gives ${block.gives}.`),
    html("div", { class: "columns choice" }, html("section", {}, costs(block, way)), html("section", {}, rules(block))),
    way ? beforeAndAfter(block, way) : absent("form", "way", "This block"),
  ];
}

/** A `ratio` as a change. */
function relative(ratio) {
  if (ratio >= 2) return `×${ratio.toFixed(1)}`;
  if (Math.abs(ratio - 1) < 1e-4) return "< 0.01%";
  return `${ratio < 1 ? "−" : "+"}${Number(Math.abs(100 * (ratio - 1)).toPrecision(2))}%`;
}

/** The kernels that only this `way` has, without the block's name. */
function novelties(block, way) {
  const names = way.kernels.filter((kernel) => isNewKernel(block, kernel)).map((kernel) => kernel.name);
  if (names.length === 0 && way !== block.ways[0]) return "none; tiled or joined otherwise";
  return names.map((name) => name.replace(`${block.name}_`, "")).join(", ");
}

function costs(block, shown) {
  const taken = block.ways[0].cost;
  const most = largest([block.unfused, ...block.ways.map((way) => way.cost)], (cost) => cost.seconds);
  const figures = (cost) => {
    const against = cost === taken ? "" : relative(cost.seconds / taken.seconds);
    return [cost.kernels, cost.launches, against, bar(cost.seconds / most, duration(cost.seconds))];
  };
  const rows = block.ways.map((way, index) => [
    html(
      "div",
      { class: "form", title: novelties(block, way) },
      link({ way: index }, way === shown, index === 0 ? `taken: ${way.origin}` : way.origin),
      html("small", {}, novelties(block, way)),
    ),
    ...figures(way.cost),
  ]);
  return [
    html("h3", {}, "Costs of the alternatives"),
    table(
      "costs",
      ["form, and its own kernels", "kernels", "launches", "change", "one call alone, nominal"],
      [...rows, ["unfused", ...figures(block.unfused)]],
    ),
    [...new Set(block.ways.filter((way) => way.cost.seconds < taken.seconds).map((way) => way.whyNot))].map((reason) =>
      html("p", { class: "note reason" }, `A form that costs less is not taken: ${reason}.`),
    ),
    note(block.ways.length > 1 ? "Choose a form to draw it below." : "The search found no close form."),
  ];
}

function rules(block) {
  const [fired, idle] = [true, false].map((has) => block.rules.filter(([, times]) => times > 0 === has));
  const row = ([name, times]) => [html("code", {}, name), RULE_MEANINGS[name] ?? "", times];
  return [
    html("h3", {}, "Rules that fired"),
    table("rules", ["rule", "what it offers", "times"], fired.map(row), 2),
    note(
      `The e-graph has ${block.nodes} nodes in ${block.classes} classes.`,
      idle.length > 0 && ` Not fired: ${idle.map(([name]) => name).join(", ")}.`,
    ),
  ];
}

function beforeAndAfter(block, way) {
  const [before, after] = ["before", "after"].map((name) => html("div", { class: `pane ${name}` }));
  const open = new Set();
  const drawAfter = () => {
    const drawing = kernelGraph(block, way, { open, showsAll: graphOptions.showsAll, redraw: drawAfter });
    show(after, "The block after fusion", drawing);
  };
  const draw = () => {
    way.kernels.forEach((kernel) => (graphOptions.opensAll ? open.add(kernel) : open.delete(kernel)));
    const drawing = operationGraph(
      block.graph,
      (value, index) => paramName(block, value, index),
      graphOptions.showsAll,
    );
    show(before, "The block before fusion", drawing);
    drawAfter();
  };
  const option = (key, text) => {
    const onchange = (event) => draw((graphOptions[key] = event.target.checked));
    return html("label", {}, html("input", { type: "checkbox", checked: graphOptions[key], onchange }), text);
  };

  const values = valuesOf(block.graph);
  const size = `${counted(values.filter(isWork).length, "operation")}, ${values.filter(isFree).length} views and scalars`;
  const cut = `${counted(way.cost.kernels, "kernel")} in ${counted(way.cost.launches, "launch", "launches")}`;
  const graphs = html(
    "div",
    { class: "graphs" },
    html("section", {}, html("h3", {}, "Before fusion", html("small", {}, size)), before),
    html("section", {}, html("h3", {}, "After fusion", html("small", {}, `${cut}; click one to open it`)), after),
  );
  draw();
  const kinds = {
    input: "input",
    weight: "weight",
    cache: "cache",
    hero: "hero",
    map: "element-wise",
    other: "other",
  };
  return [
    html(
      "div",
      { class: "legend" },
      option("showsAll", "draw views and scalars"),
      option("opensAll", "open all kernels"),
      Object.entries({ ...kinds, result: "result" }).map(([kind, text]) => swatch({ class: kind }, text)),
      way !== block.ways[0] && swatch({ class: "new" }, "not in the form taken"),
    ),
    graphs,
  ];
}
