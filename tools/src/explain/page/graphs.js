// Draws graphs of operations, and graphs of kernels that hold those.

/** Of the monospaced font that graphs use, in pixels. */
const LETTER = 6.65;
const LINE = 14;
const MARGIN = 8;

const textWidth = (lines) => LETTER * largest(lines, (line) => line.length);

/** The values of the graph with this number: each an operation with its operands. */
function valuesOf(number) {
  const { values, results } = facts.graphs.graphs[number];
  return values.map(([operation, ...operands], index) => ({
    ...facts.graphs.operations[operation],
    operands,
    index,
    isResult: results.includes(index),
  }));
}

const mnemonic = (value) => value.text.split(" ")[0];
const paramIndex = (value) => (mnemonic(value) === "param" ? Number(value.text.split(" ")[1]) : null);
/** Views and scalars cost nothing, and would double the size of a picture. */
const isFree = (value) => value.kind === "view" || value.kind === "scalar";
const isWork = (value) => !isFree(value) && paramIndex(value) === null;

/** The end of a tensor's name, which tells it from the others of its layer. */
const shortName = (name) =>
  name
    .replace(/\.weight$/, "")
    .replace(/^.*?layers\.\d+\./, "")
    .replace("experts.0.", "experts.*.");

/** What to call the parameter of `block` with this index, in a picture and in full. */
function paramName(block, value, index) {
  const full = facts.texts[block.paramNames[index]];
  const plain = `${{ weight: "table", cache: "cache" }[value.kind] ?? "input"} ${index}`;
  return full ? { short: shortName(full), full } : { short: plain, full: plain };
}

/** A drawing is `{ width, height, element }`. This one is of `nodes`, each a drawing with `inputs`. */
function connected(nodes, gap) {
  const { width, height, edges } = layOut(nodes, gap);
  for (const edge of edges) {
    const arrow = svg("path", { class: "tip", d: `M${edge.tip.x},${edge.tip.y}l-3,-5h6z` });
    edge.element = svg("g", { class: "edge" }, svg("path", { d: edge.path }), arrow);
  }
  const placed = nodes.map((node) => {
    const own = edges.filter((edge) => edge.from === node || edge.to === node);
    const light = (isOn) => () => own.forEach((edge) => edge.element.classList.toggle("lit", isOn));
    const transform = `translate(${node.x},${node.y})`;
    return svg("g", { transform, onmouseenter: light(true), onmouseleave: light(false) }, node.element);
  });
  return {
    width,
    height,
    element: svg(
      "g",
      {},
      edges.map((edge) => edge.element),
      placed,
    ),
  };
}

/** A long type is broken before its shape, as wide boxes make wide pictures. */
function typeLines(type) {
  const short = type.replace(/ (fixed|stack)\[/, "[");
  return short.length > 22 ? short.split(/(?=\[)| (?=cache)/) : [short];
}

/** A box with a `label`, and a `type` below it if there is one. */
function box(classes, label, type, tooltip) {
  const lines = type ? [label, ...typeLines(type)] : [label];
  const [width, height] = [textWidth(lines) + 12, lines.length * LINE + 5];
  const text = (line, index) =>
    svg("text", { x: width / 2, y: LINE * (index + 1) - 1, class: index > 0 && "detail" }, line);
  const parts = [svg("title", {}, tooltip), svg("rect", { width, height, rx: 4 }), lines.map(text)];
  return { width, height, element: svg("g", { class: `node ${classes}` }, parts) };
}

/** The graph with this number. `nameOf` names its parameters. Unless `showsAll`, edges go straight through views. */
function operationGraph(number, nameOf, showsAll) {
  const [values, nodes, standIns] = [valuesOf(number), [], []];
  for (const value of values) {
    const operands = value.operands.map((operand) => standIns[operand]);
    if (!showsAll && isFree(value) && !value.isResult) {
      standIns.push(operands[0] ?? String(Number(Number(value.text.split(" ")[1]).toPrecision(4))));
      continue;
    }
    const inputs = operands.filter((operand) => typeof operand !== "string");
    const name = paramIndex(value) === null ? null : nameOf(value, paramIndex(value));
    const shown = operands.map((operand) => (typeof operand === "string" ? operand : "·"));
    const heading = value.kind === "hero" ? mnemonic(value) : value.text.split(" func ")[0];
    const label = name?.short ?? (inputs.length < operands.length ? `${heading}(${shown.join(", ")})` : heading);
    const statement = [name?.full ?? value.text, value.operands.map((operand) => `%${operand}`).join(", ")];
    const tooltip = `%${value.index} = ${statement.join(" ").trim()} : ${value.type}`;
    const isTyped = value.isResult || !["map", "view", "scalar"].includes(value.kind);
    const classes = value.isResult ? `${value.kind} result` : value.kind;
    nodes.push({ ...box(classes, label, isTyped && value.type, tooltip), inputs });
    standIns.push(nodes.at(-1));
  }
  return connected(nodes, { x: 12, y: 14 });
}

/** What a kernel computes, as counts of operations in lines of at most `room` letters. */
function contents(kernel, room) {
  const counts = new Map();
  const work = valuesOf(kernel.graph).filter(isWork);
  for (const value of [
    ...work.filter((value) => value.kind !== "map"),
    ...work.filter((value) => value.kind === "map"),
  ]) {
    counts.set(mnemonic(value), (counts.get(mnemonic(value)) ?? 0) + 1);
  }
  const lines = [];
  for (const word of [...counts].map(([name, count]) => (count > 1 ? `${name}×${count}` : name))) {
    if (lines.length && lines.at(-1).length + word.length < room) lines.push(`${lines.pop()} ${word}`);
    else lines.push(word);
  }
  return lines;
}

const isNewKernel = (block, kernel) => !block.ways[0].kernels.some((taken) => taken.graph === kernel.graph);

/** A kernel's box, which holds the drawing `inside` if it is open, and else a list of its operations. */
function kernelBox(kernel, inside, isNew, toggle) {
  const [name, figures] = [kernel.name, `launch ${kernel.launch}`];
  const lines = inside ? [] : contents(kernel, Math.max(24, name.length + 2));
  const heading = 2 * LINE + 7;
  const width = Math.max(textWidth([`+ ${name}`, figures, ...lines]), inside?.width ?? 0) + 2 * MARGIN;
  const height = heading + (inside ? inside.height + 2 * MARGIN : lines.length * LINE + MARGIN);
  const title = svg("text", { x: MARGIN, y: LINE, class: "name" }, name);
  const source = kernel.isInPlan && address({ view: "kernels", kernel: name });
  const element = svg(
    "g",
    { class: isNew ? "kernel new" : "kernel", onclick: (event) => event.target.closest("a") || toggle() },
    svg("rect", { width, height, rx: 6, class: "frame" }),
    svg("path", { d: `M0,${heading}H${width}`, class: "rule" }),
    source ? svg("a", { href: source }, title) : title,
    svg("text", { x: width - MARGIN - LETTER, y: LINE, class: "detail" }, inside ? "−" : "+"),
    svg("text", { x: MARGIN, y: 2 * LINE, class: "detail" }, figures),
    lines.map((line, index) => svg("text", { x: MARGIN, y: heading + LINE * (index + 1) }, line)),
    inside && svg("g", { transform: `translate(${(width - inside.width) / 2},${heading + MARGIN})` }, inside.element),
  );
  return { width, height, element };
}

/** The kernels of one `way` to compute `block`, a launch to a layer. Those in the set `open` show their graphs. */
function kernelGraph(block, way, { open, showsAll, redraw }) {
  const [nodes, params] = [[], new Map()];
  for (const value of valuesOf(block.graph).filter((value) => value.kind === "input" && paramIndex(value) !== null)) {
    const [index, { short, full }] = [paramIndex(value), paramName(block, value, paramIndex(value))];
    const readers = way.kernels.filter((kernel) => kernel.inputs.some((input) => input.param === index));
    if (readers.length === 0) continue;
    const rank = Math.min(...readers.map((kernel) => kernel.launch));
    params.set(index, { ...box("input", short, value.type, full), inputs: [], rank });
  }
  for (const [index, kernel] of way.kernels.entries()) {
    const nameOf = (value, param) => {
      const input = kernel.inputs[param];
      if ("param" in input) return paramName(block, value, input.param);
      const writer = way.kernels[input.kernel];
      return { short: `from launch ${writer.launch}`, full: `from ${writer.name}` };
    };
    const inside = open.has(kernel) && operationGraph(kernel.graph, nameOf, showsAll);
    const toggle = () => redraw(open.delete(kernel) || open.add(kernel));
    const inputs = kernel.inputs.map((input) => nodes[input.kernel] ?? params.get(input.param)).filter(Boolean);
    nodes.push({ ...kernelBox(kernel, inside, isNewKernel(block, kernel), toggle), inputs, rank: kernel.launch + 1 });
    if (way.results.some((result) => result.kernel === index)) nodes.at(-1).element.classList.add("result");
  }
  return connected([...params.values(), ...nodes], { x: 16, y: 24 });
}

/**
 * Puts a drawing in `pane`. It shrinks a little to fit beside another, and takes a row of its own if that is too
 * little.
 */
function show(pane, label, { width, height, element }) {
  const viewBox = `-4 -4 ${width + 8} ${height + 8}`;
  const style = `max-width: ${width + 8}px; min-width: ${0.7 * width}px`;
  pane.replaceChildren(svg("svg", { class: "graph", viewBox, style, role: "group", "aria-label": label }, element));
  pane.parentElement.style.flexBasis = `${Math.max(400, 0.85 * width + 24)}px`;
}
