// The views of kernels: by the cost model for one plan, and as a profile measured them.

const NOMINAL = { ...facts.nominal, kind: "nominal" };
const HOST = facts.host && { ...facts.host, kind: "host's nominal" };

const slowestFirst = (kernels) => [...kernels].sort((a, b) => b.seconds - a.seconds);
const orDash = (value, format) => (value > 0 && Number.isFinite(value) ? format(value) : "–");
const kernelLink = (kernel, current) => link({ kernel: kernel.name }, kernel === current, kernel.name);

/** The limits of whatever runs `kernel`, if its device has these `limits`. */
const limitsOf = (kernel, limits) => (kernel.onHost ? HOST : limits);

/** The share of their time that each of `kernels` takes, as a bar. */
function shareBars(kernels) {
  const [total, most] = [sum(kernels, (kernel) => kernel.seconds), largest(kernels, (kernel) => kernel.seconds)];
  return (kernel) => (kernel ? bar(kernel.seconds / most, percent(kernel.seconds / total)) : "–");
}

const roofSection = (kernels, limits, current, subtitle, remark) =>
  html(
    "section",
    {},
    html("h3", {}, "Roofline", subtitle),
    roofline(kernels, limits, current?.name),
    note("A dot grows with its kernel's share of the time, and one that would be hidden is moved aside. ", remark),
  );

function kernelsView(plan) {
  const kernels = slowestFirst(plan.kernels);
  const [current, share] = [pick("kernel", kernels, (kernel) => kernel.name, kernels[0]), shareBars(kernels)];
  const phases = facts.measured?.phases.filter((phase) => facts.plans[phase.plan] === plan) ?? [];
  const roof = (kernel) => {
    const limits = limitsOf(kernel, NOMINAL);
    const bound = kernel.operations / kernel.bytes < limits.peak / limits.bandwidth ? "reading" : "computing";
    return orDash(roofSeconds(kernel, limits), (seconds) => `${duration(seconds)} ${bound}`);
  };
  const row = (kernel) => [
    kernelLink(kernel, current),
    kernel.calls,
    orDash(kernel.bytes, bytes),
    orDash(kernel.operations, operations),
    roof(kernel),
    duration(kernel.seconds),
    share(kernel),
    ...phases.map((phase) => shareBars(phase.kernels)(phase.kernels.find((timed) => timed.name === kernel.name))),
  ];
  const headings = ["kernel", "calls", "bytes", "operations", "nominal roof", "estimate", "estimated share"];
  const dots = kernels.map((kernel) => ({ ...kernel, ...kernel.typical }));
  const subtitle = html("small", {}, `nominal figures at depth ${plan.depth}, not measured`);
  const whose = plan.isTimed ? `; the estimate is at depth ${plan.depth}, and the rest is for the profile's mean step` : "";
  return [
    html(
      "div",
      { class: "columns overview" },
      roofSection(dots, NOMINAL, current, subtitle, "Kernels that multiply with no weight or cache have none."),
      current ? sourceSection(plan, current) : absentKernel("This plan"),
    ),
    html("h3", {}, counted(kernels.length, "kernel"), html("small", {}, `figures are for all calls in a step${whose}`)),
    table("kernels", [...headings, ...phases.map((phase) => `measured share, ${phase.name}`)], kernels.map(row)),
  ];
}

/** Says that the chosen kernel is not `here`, and which plans have it. */
function absentKernel(here) {
  const plans = facts.plans.filter((plan) => plan.kernels.some((kernel) => kernel.name === chosen().kernel));
  const planLink = (plan) => [" ", link({ view: "kernels", ...placeOf(plan) }, false, counted(plan.rows, "row"))];
  return absent("kernel", "kernel", here, plans.length > 0 && [" It is in the plans for", plans.map(planLink), "."]);
}

function measuredView() {
  const { device, threads, isa, peak, bandwidth, phases } = facts.measured;
  const phase = pick("phase", phases, (phase) => phase.name, phases[0]);
  const entry = (other) =>
    link(
      { phase: other.name },
      other === phase,
      other.name,
      html("small", {}, `${other.tokensPerSecond.toFixed(1)} tokens/s`),
    );
  const menu = html("div", { class: "choices phases" }, phases.map(entry));
  if (!phase) return [menu, absent("phase", "phase", "The profile")];

  const limits = peak && bandwidth ? { peak, bandwidth, kind: "measured" } : NOMINAL;
  const kernels = slowestFirst(phase.kernels);
  // A GPU times a kernel together with those beside it in its launch.
  const beside = kernels.find((timed) => timed.names.includes(chosen().kernel));
  const [current, share] = [pick("kernel", kernels, (timed) => timed.name, kernels[0]) ?? beside, shareBars(kernels)];
  const row = (kernel) => [
    kernelLink(kernel, current),
    Number((kernel.calls / phase.steps).toPrecision(3)),
    orDash(kernel.bytes / phase.steps, bytes),
    orDash(kernel.operations / phase.steps, operations),
    duration(kernel.seconds / phase.steps),
    orDash(kernel.bytes / kernel.seconds, (rate) => `${bytes(rate)}/s`),
    orDash(kernel.operations / kernel.seconds, (rate) => `${operations(rate)}/s`),
    orDash(kernel.shareOfLimit ?? roofSeconds(kernel, limitsOf(kernel, limits)) / kernel.seconds, percent),
    share(kernel),
  ];
  const headings = ["kernel", "calls", "bytes", "operations", "time", "read rate", "arithmetic"];
  const source = () => {
    const name = current.names.includes(chosen().kernel) ? chosen().kernel : current.names[0];
    const inPlan = (plan) => plan.kernels.find((kernel) => kernel.name === name);
    const plan = [facts.plans[phase.plan], ...facts.plans].find(inPlan);
    return sourceSection(plan, inPlan(plan));
  };
  const machine = isa ? `${device}, ${counted(threads, "thread")}, ${isa}` : device;
  const subtitle = html("small", { class: "device" }, `measured on ${machine}`);
  const steps = `the mean of ${counted(phase.steps, "step")}, at depths ${phase.depths[0]} to ${phase.depths[1]}`;
  return [
    menu,
    html(
      "div",
      { class: "columns overview" },
      roofSection(kernels, limits, current, subtitle, "Weights that stay in a cache can put one above the roof."),
      current ? source() : absentKernel("This phase"),
    ),
    html("h3", {}, counted(kernels.length, "kernel"), html("small", {}, `figures are for all calls in a step: ${steps}`)),
    table("kernels", [...headings, `of ${limits.kind} roof`, "share"], kernels.map(row)),
  ];
}

/** The text of one of the kernels of `plan`, at the stage that the reader chose. */
function sourceSection(plan, kernel) {
  const source = pick("stage", kernel.sources, ([stage]) => stage, kernel.sources[0]);
  const use = ({ block, calls, seconds }, index) => [
    index > 0 && "; ",
    link({ view: "blocks", ...placeOf(plan), block: plan.blocks[block].label, way: null }, false, plan.blocks[block].label),
    ` ×${calls}, ${duration(seconds / calls)} each`,
  ];
  return html(
    "section",
    { class: "source" },
    html("h3", {}, html("code", {}, kernel.name), html("small", { class: "uses" }, "in ", kernel.blocks.map(use))),
    html(
      "div",
      { class: "choices stages" },
      kernel.sources.map((other) => link({ stage: other[0] }, other === source, other[0])),
    ),
    source ? html("pre", { tabindex: 0 }, facts.texts[source[1]]) : absent("stage", "stage", "This kernel"),
  );
}
