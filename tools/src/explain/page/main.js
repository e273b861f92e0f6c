// The heading, the choice of plan and view, and redrawing when the address changes.

const VIEWS = { blocks: blocksView, kernels: kernelsView, memory: memoryView };
if (facts.measured) VIEWS.measured = measuredView;

function heading() {
  const model = facts.model;
  document.title = `${model.name} · dsc explain`;
  const figures = [
    counted(model.layers, "layer"),
    `for ${model.target}`,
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
    `reads ${bytes(sum(plan.kernels, (kernel) => kernel.bytes))} and does `,
    `${operations(sum(plan.kernels, (kernel) => kernel.operations))}. The cost model expects ${duration(plan.seconds)} `,
    `at a nominal ${bytes(bandwidth)}/s, ${operations(peak)}/s and ${duration(launchSeconds)} a launch.`,
  );
}

function render() {
  const isChosen = (plan) => String(plan.rows) === chosen().rows && plan.entry === (chosen().entry ?? "main");
  const plan = facts.plans.find(isChosen) ?? facts.plans[0];
  const view = Object.keys(VIEWS).find((name) => name === chosen().view) ?? "blocks";
  // A profile is of phases, each of which may use several plans.
  const hasPlan = view !== "measured";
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
  document.querySelector("main").replaceChildren(html("div", {}, hasPlan && stepSummary(plan), VIEWS[view](plan)));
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
