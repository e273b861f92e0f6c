// The memory plan: each buffer is a rectangle of offsets and launches.

/** The launches that the close-up shows. */
const CLOSE_UP = 28;
const COLOURS = [
  ...["#a9b4c2", "#7fb2e5", "#8fcf9a", "#f2b16b", "#b9a3e3", "#74cfcb", "#e8929a"],
  ...["#ddd06e", "#c9b8a3", "#eab4dc", "#5b8fd6", "#4fa866", "#d97d54", "#9a7bd0"],
];

function memoryView(plan) {
  const names = [...new Set(plan.blocks.map((block) => block.name))];
  const colourOf = (name) => COLOURS[names.indexOf(name) % COLOURS.length] ?? COLOURS.at(-1);
  const buffers = plan.memory.buffers.map(([offset, size, first, last, block, ...texts]) => {
    const [writer, type, readers] = texts.map((text) => facts.texts[text]);
    return { offset, size, first, last, writer, type, readers, colour: colourOf(plan.blocks[block]?.name) };
  });
  // Each layer has buffers like those of the others, so those that are alike get one row and one number.
  const kinds = [...Map.groupBy(buffers, ({ size, writer, type, readers }) => [size, writer, type, readers].join()).values()];
  kinds.sort((a, b) => b[0].size - a[0].size).forEach((alike, at) => alike.forEach((it) => (it.label = `#${at + 1}`)));
  const row = ([{ label, type, writer, readers, size }, ...others]) =>
    [label, html("code", {}, type), html("code", {}, writer), html("code", {}, readers), bytes(size), 1 + others.length];
  // The logits outlive the last launch.
  const end = largest(buffers, (buffer) => buffer.last + 1);
  const span = Math.min(CLOSE_UP, end);

  const whole = memoryChart(buffers, 0, end, 300);
  const [frame, closeUp] = [svg("rect", { class: "window", ...whole.area }), html("div", { class: "close-up" })];
  const slider = html("input", { type: "range", min: 0, max: end - span, value: 0, "aria-label": "First launch" });
  const move = () => {
    const start = Number(slider.value);
    fill(frame, { x: whole.x(start), width: whole.x(start + span) - whole.x(start) }, []);
    closeUp.replaceChildren(memoryChart(buffers, start, start + span, 480).element);
  };
  const onclick = (event) => {
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(whole.element.getScreenCTM().inverse());
    slider.value = ((point.x - whole.area.x) / whole.area.width) * end - span / 2;
    move();
  };
  fill(whole.element, { onclick }, [frame]);
  fill(slider, { oninput: move }, []);
  move();

  const { bytes: arena, peakLive } = plan.memory;
  const figures = `${counted(buffers.length, "buffer")} in ${bytes(arena)}; at most ${bytes(peakLive)} live at once`;
  return [
    html("h3", {}, "The arena through one step", html("small", {}, figures)),
    html(
      "div",
      { class: "legend" },
      "written in",
      names.map((name) => swatch({ style: `background: ${colourOf(name)}` }, name)),
    ),
    whole.element,
    html(
      "h3",
      {},
      "Close-up",
      html("small", {}, "click above or use the slider to move it; point at a buffer for its figures"),
      slider,
    ),
    closeUp,
    html("h3", {}, "Buffers by size", html("small", {}, "the close-up has their numbers")),
    table("buffers", ["number", "holds", "written by", "read by", "size", "buffers"], kinds.map(row), 4),
  ];
}

/** About `count` round numbers from `from` to `to`. */
function linearTicks(from, to, count) {
  const rough = Math.max(1, (to - from) / count);
  const step = [1, 2, 5, 10]
    .map((factor) => factor * 10 ** Math.floor(Math.log10(rough)))
    .find((step) => step >= rough);
  const first = Math.ceil(from / step);
  return range(Math.floor(to / step) - first + 1).map((index) => (first + index) * step);
}

/** The buffers that are live from the launch `start` to before `end`. */
function memoryChart(all, start, end, height) {
  const [width, left, right, top, bottom] = [1300, 76, 1288, 8, height - 38];
  const buffers = all.filter((buffer) => buffer.last >= start && buffer.first < end);
  const extent = largest(buffers, (buffer) => buffer.offset + buffer.size);
  const x = (launch) => left + ((Math.min(Math.max(launch, start), end) - start) / (end - start)) * (right - left);
  const y = (offset) => bottom - (offset / extent) * (bottom - top);
  const isClose = end - start <= CLOSE_UP;

  const rectangle = ({ offset, size, first, last, writer, label, colour, type }) => {
    const place = { x: x(first), y: y(offset + size) };
    const [wide, tall] = [x(last + 1) - place.x, Math.max(1, y(offset) - place.y)];
    const tooltip = `${type}\n${bytes(size)} at offset ${offset}\nlaunches ${first} to ${last}\nwritten by ${writer}`;
    const room = isClose ? Math.floor((wide - 6) / 6) : 0;
    const fitting = [`${label} ${writer}`, label].find((line) => line.length <= room);
    const lines = [fitting, bytes(size)].slice(0, Math.floor(tall / 13)).filter((line) => line?.length <= room);
    return svg(
      "g",
      { class: isClose ? "buffer outlined" : "buffer" },
      svg("title", {}, tooltip),
      svg("rect", { ...place, width: wide, height: tall, fill: colour }),
      lines.map((line, index) => svg("text", { x: place.x + 3, y: place.y + 11 + 12 * index }, line)),
    );
  };
  const element = svg(
    "svg",
    { class: "chart memory", viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": "Offset against launch" },
    linearTicks(0, extent, 7).map((tick) => [
      svg("path", { class: "grid", d: `M${left},${y(tick)}H${right}` }),
      svg("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, bytes(tick)),
    ]),
    linearTicks(start, end - 1, 14).map((tick) =>
      svg("text", { x: x(tick + 0.5), y: bottom + 16, "text-anchor": "middle" }, tick),
    ),
    svg("text", { x: (left + right) / 2, y: height - 4, "text-anchor": "middle" }, "launch"),
    svg("text", { transform: `translate(12,${(top + bottom) / 2}) rotate(-90)`, "text-anchor": "middle" }, "offset"),
    buffers.map(rectangle),
  );
  return { element, x, area: { x: left, y: top, width: right - left, height: bottom - top } };
}
