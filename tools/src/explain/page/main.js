// The heading, the choice of plan and view, and redrawing when the address changes.

const VIEWS = { blocks: blocksView, kernels: kernelsView, memory: memoryView };
if (facts.measured) VIEWS.measured = measuredView;
if (facts.sweep) VIEWS.sweep = sweepView;

function heading() {
  const model = facts.model;
  document.title = `${model.name} · dsc explain`;
  const figures = [
    model.layers > 0 && counted(model.layers, "layer"),
    `for ${model.target}`,
    model.ranks && `one rank of ${model.ranks}`,
    model.placement,
    `${model.weights} weights, ${model.activations} activations, ${model.cache} cache`,
    `${counted(model.maxBatch, "sequence")} of ${counted(model.maxContext, "token")}`,
    !model.fused && "fusion off",
    model.invariant && "invariant",
    `dsc ${model.version}`,
  ];
  return [html("h1", {}, model.name), note(figures.filter(Boolean).join(" · "))];
}

function stepSummary(plan) {
  const { bandwidth, peak, launchSeconds } = facts.nominal;
  return note(
    `A step of ${counted(plan.rows, "row")} at depth ${plan.depth} has ${counted(plan.launches, "launch", "launches")}, `,
    `reads ${bytes(sum(plan.kernels, (kernel) => kernel.typical.bytes))} and does `,
    `${operations(sum(plan.kernels, (kernel) => kernel.typical.operations))}. The cost model expects ${duration(plan.seconds)} `,
    `at a nominal ${bytes(bandwidth)}/s, ${operations(peak)}/s and ${duration(launchSeconds)} a launch.`,
  );
}

function render() {
  const isChosen = (plan) => String(plan.rows) === chosen().rows && plan.entry === (chosen().entry ?? "main");
  const plan = chosen().rows === undefined ? facts.plans[0] : facts.plans.find(isChosen);
  const view = pick("view", Object.keys(VIEWS), String, facts.sweep ? "sweep" : "blocks");
  // A profile or a sweep may use several plans.
  const hasPlan = view !== "measured" && view !== "sweep";
  const planLink = (other, index) => {
    const isChunk = index > 0 && other === facts.plans.findLast((plan) => plan.entry === "main");
    return link(
      { ...placeOf(other), way: null },
      other === plan,
      counted(other.rows, "row"),
      isChunk && html("small", {}, "chunk"),
      other.entry !== "main" && html("small", {}, other.entry.replace("_", " ")),
    );
  };
  document.querySelector("nav").replaceChildren(
    html(
      "div",
      { class: "choices views" },
      Object.keys(VIEWS).map((name) => link({ view: name }, name === view, name)),
    ),
    html("div", { class: "choices plans" }, hasPlan && ["plan for", facts.plans.map(planLink)]),
  );
  const contents = () => {
    if (!view) return absent("view", "view", "This report");
    if (!hasPlan) return VIEWS[view]();
    return plan ? [stepSummary(plan), VIEWS[view](plan)] : absent("plan whose count of rows is", "rows", "This report");
  };
  document.querySelector("main").replaceChildren(html("div", {}, contents()));
}

let shown = chosen();
addEventListener("hashchange", () => {
  render();
  // A kernel may be chosen far down its table, and its source is at the top.
  if (chosen().view !== shown.view || chosen().kernel !== shown.kernel) scrollTo(0, 0);
  shown = chosen();
});
fill(document.querySelector("header"), {}, heading());
render();
