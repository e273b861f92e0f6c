// The views of kernels: by the cost model for one plan, and as a profile measured them.

const NOMINAL = { ...facts.nominal, kind: "nominal" };

const slowestFirst = (kernels) => [...kernels].sort((a, b) => b.seconds - a.seconds);
/** A GPU times a kernel together with those beside it in its launch. */
const nameOfCompiled = (kernel) =>
  [kernel.compiled, ...(kernel.beside ?? [])].map((number) => facts.kernelNames[number]).join(" + ");
const orDash = (value, format) => (value > 0 && Number.isFinite(value) ? format(value) : "–");

/** The kernel that the reader chose, or else the first. */
const currentOf = (kernels) => kernels.find((kernel) => nameOfCompiled(kernel) === chosen().kernel) ?? kernels[0];

const kernelLink = (kernel, current) =>
  link({ kernel: nameOfCompiled(kernel) }, kernel === current, nameOfCompiled(kernel));

/** The share of their time that each of `kernels` takes, as a bar. */
function shareBars(kernels) {
  const [total, most] = [sum(kernels, (kernel) => kernel.seconds), largest(kernels, (kernel) => kernel.seconds)];
  return (kernel) => (kernel ? bar(kernel.seconds / most, percent(kernel.seconds / total)) : "–");
}

function kernelsView(plan) {
  const kernels = slowestFirst(plan.kernels);
  const [current, share] = [currentOf(kernels), shareBars(kernels)];
  const phases = facts.measured?.phases.filter((phase) => facts.plans[phase.plan] === plan) ?? [];
  const bound = (kernel) =>
    kernel.operations / kernel.bytes < NOMINAL.peak / NOMINAL.bandwidth ? "reading" : "computing";
  const row = (kernel) => [
    kernelLink(kernel, current),
    kernel.calls,
    orDash(kernel.bytes / kernel.calls, bytes),
    orDash(kernel.operations / kernel.calls, operations),
    orDash(roofSeconds(kernel, NOMINAL) / kernel.calls, (seconds) => `${duration(seconds)} ${bound(kernel)}`),
    duration(kernel.seconds / kernel.calls),
    share(kernel),
    ...phases.map((phase) =>
      shareBars(phase.kernels)(phase.kernels.find((timed) => nameOfCompiled(timed) === nameOfCompiled(kernel))),
    ),
  ];
  const headings = ["kernel", "calls", "bytes", "operations", "nominal roof", "estimate", "estimated share"];
  return [
    html(
      "div",
      { class: "columns overview" },
      html(
        "section",
        {},
        html("h3", {}, "Roofline", html("small", {}, "nominal figures, not measured")),
        roofline(kernels, NOMINAL, nameOfCompiled(current)),
        note(
          "A dot grows with its kernel's share of the step. Kernels that multiply with no weight or cache have none.",
        ),
      ),
      sourceSection(plan, current),
    ),
    html(
      "h3",
      {},
      counted(kernels.length, "kernel"),
      html("small", {}, "figures are for one call; bytes are of weights and caches"),
    ),
    table("kernels", [...headings, ...phases.map((phase) => `measured share, ${phase.name}`)], kernels.map(row)),
  ];
}

function measuredView() {
  const { device, threads, isa, peak, bandwidth, phases } = facts.measured;
  const phase = phases.find((phase) => phase.name === chosen().phase) ?? phases[0];
  const limits = peak && bandwidth ? { peak, bandwidth, kind: "measured" } : NOMINAL;
  const kernels = slowestFirst(phase.kernels);
  const [current, share] = [currentOf(kernels), shareBars(kernels)];
  const row = (kernel) => [
    kernelLink(kernel, current),
    duration(kernel.seconds),
    orDash(kernel.bytes, bytes),
    orDash(kernel.operations, operations),
    orDash(kernel.bytes / kernel.seconds, (rate) => `${bytes(rate)}/s`),
    orDash(kernel.operations / kernel.seconds, (rate) => `${operations(rate)}/s`),
    orDash(kernel.shareOfLimit ?? roofSeconds(kernel, limits) / kernel.seconds, percent),
    share(kernel),
  ];
  const headings = [
    "kernel",
    "time",
    "bytes",
    "operations",
    "read rate",
    "arithmetic",
    `of ${limits.kind} roof`,
    "share",
  ];
  const inPlan = (plan) => plan.kernels.find((kernel) => kernel.compiled === current.compiled);
  const plan = [facts.plans[phase.plan], ...facts.plans].find(inPlan);
  const entry = (other) =>
    link(
      { phase: other.name },
      other === phase,
      other.name,
      html("small", {}, `${other.tokensPerSecond.toFixed(1)} tokens/s`),
    );
  const machine = isa ? `${device}, ${counted(threads, "thread")}, ${isa}` : device;
  return [
    html("div", { class: "choices phases" }, phases.map(entry)),
    html(
      "div",
      { class: "columns overview" },
      html(
        "section",
        {},
        html("h3", {}, "Roofline", html("small", { class: "device" }, `measured on ${machine}`)),
        roofline(kernels, limits, nameOfCompiled(current)),
        note(
          "A dot grows with its kernel's share of the time. Weights that stay in a cache can put one above the roof.",
        ),
      ),
      sourceSection(plan, inPlan(plan)),
    ),
    html("h3", {}, counted(kernels.length, "kernel"), html("small", {}, "figures are for the whole run")),
    table("kernels", headings, kernels.map(row)),
  ];
}

/** The text of one of the kernels of `plan`, at the stage that the reader chose. */
function sourceSection(plan, kernel) {
  const [stage, text] = kernel.sources.find(([stage]) => stage === chosen().stage) ?? kernel.sources[0];
  const users = plan.blocks.filter((block) => block.ways[0].kernels.some((used) => used.compiled === kernel.compiled));
  const blockLink = (block) =>
    link({ view: "blocks", ...placeOf(plan), block: blockLabel(plan, block), way: null }, false, blockLabel(plan, block));
  return html(
    "section",
    { class: "source" },
    html(
      "h3",
      {},
      html("code", {}, nameOfCompiled(kernel)),
      users.length > 0 &&
        html(
          "small",
          {},
          "in ",
          users.map((block, index) => [index > 0 && ", ", blockLink(block)]),
        ),
    ),
    html(
      "div",
      { class: "choices stages" },
      kernel.sources.map(([other]) => link({ stage: other }, other === stage, other)),
    ),
    html("pre", { tabindex: 0 }, facts.texts[text]),
  );
}
