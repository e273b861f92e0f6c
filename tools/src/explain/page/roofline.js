// Kernels against a roofline, on logarithmic axes.

/** The least time for the work of `kernel` on a machine with these `limits`. */
const roofSeconds = (kernel, limits) => Math.max(kernel.bytes / limits.bandwidth, kernel.operations / limits.peak);

/** The powers of ten that span `values`, and where a value lies between `from` and `to`. */
function logAxis(values, from, to) {
  const powers = values.map(Math.log10).filter(Number.isFinite);
  const [low, high] = [Math.floor(Math.min(...powers) - 0.05), Math.ceil(Math.max(...powers) + 0.05)];
  const at = (value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from);
  const ticks = range(high - low + 1).map((step) => Number(`1e${low + step}`));
  return { at, ticks };
}

/** Moves each of `dots` outwards from its true place, until it touches no earlier one and `isInside` the chart. */
function spread(dots, isInside) {
  const isFree = (dot, others) =>
    isInside(dot) && others.every((other) => Math.hypot(dot.cx - other.cx, dot.cy - other.cy) >= dot.r + other.r);
  dots.forEach((dot, at) => {
    for (let turn = 1; turn < 5000 && !isFree(dot, dots.slice(0, at)); turn++) {
      const [distance, angle] = [3 * Math.sqrt(turn), 2.4 * turn];
      [dot.cx, dot.cy] = [dot.x + distance * Math.cos(angle), dot.y + distance * Math.sin(angle)];
    }
  });
  return dots;
}

/** `limits` have a `bandwidth`, a `peak`, and a `kind` that says where those come from. */
function roofline(kernels, limits, currentName) {
  const [width, height, left, right, top, bottom] = [620, 360, 74, 604, 12, 318];
  const total = sum(kernels, (kernel) => kernel.seconds);
  const points = kernels
    .map((kernel) => ({
      kernel,
      intensity: kernel.operations / kernel.bytes,
      rate: kernel.operations / kernel.seconds,
    }))
    .filter(({ intensity, rate }) => Number.isFinite(Math.log(intensity) + Math.log(rate)))
    .sort((a, b) => b.kernel.seconds - a.kernel.seconds);
  const roofs = points.some((point) => point.kernel.onHost) ? [limits, HOST] : [limits];
  const ridges = roofs.map(({ peak, bandwidth }) => peak / bandwidth);
  const intensities = [...ridges.flatMap((ridge) => [ridge / 4, ridge * 4]), ...points.map((point) => point.intensity)];
  const x = logAxis(intensities, left, right);
  const [least, most] = [x.ticks[0], x.ticks.at(-1)];
  const rates = roofs.flatMap(({ peak, bandwidth }) => [peak * 1.5, least * bandwidth * 1.2]);
  const y = logAxis([...rates, ...points.map((point) => point.rate)], bottom, top);

  const roof = ({ peak, bandwidth, kind }) => {
    const [start, corner, ridge] = [y.at(least * bandwidth), y.at(peak), x.at(peak / bandwidth)];
    const slope = (Math.atan2(corner - start, ridge - left) * 180) / Math.PI;
    const [rising, level] = [
      { transform: `translate(${left},${start}) rotate(${slope})`, x: 24, y: -16 },
      { x: right - 4, y: corner - 14, "text-anchor": "end" },
    ];
    return [
      svg("path", { class: "roof", d: `M${left},${start}L${ridge},${corner}H${x.at(most)}` }),
      svg("text", { class: "limit", ...rising }, `${kind} ${bytes(bandwidth)}/s`),
      svg("text", { class: "limit", ...level }, `${kind} ${operations(peak)}/s`),
    ];
  };
  const placed = (point) => {
    const [cx, cy] = [x.at(point.intensity), y.at(point.rate)];
    return { ...point, x: cx, y: cy, cx, cy, r: 3 + 16 * Math.sqrt(point.kernel.seconds / total) };
  };
  const dots = spread(points.map(placed), ({ cx, cy }) => cx >= left && cx <= right && cy >= top && cy <= bottom);
  const dot = ({ kernel: { name, seconds }, intensity, rate, cx, cy, r }) => {
    const figures = `${operations(intensity)}/B, ${operations(rate)}/s, ${percent(seconds / total)} of the time`;
    return svg(
      "a",
      { href: address({ kernel: name }) },
      svg("circle", { cx, cy, r, class: name === currentName && "current" }, svg("title", {}, `${name}\n${figures}`)),
    );
  };
  return svg(
    "svg",
    { class: "chart roofline", viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": "Roofline" },
    x.ticks.map((tick) => [
      svg("path", { class: "grid", d: `M${x.at(tick)},${top}V${bottom}` }),
      svg(
        "text",
        { x: x.at(tick), y: bottom + 16, "text-anchor": "middle" },
        tick < 1 ? tick : scaled(tick, ["", "k", "M", "G"]),
      ),
    ]),
    y.ticks.map((tick) => [
      svg("path", { class: "grid", d: `M${left},${y.at(tick)}H${right}` }),
      svg("text", { x: left - 6, y: y.at(tick) + 4, "text-anchor": "end" }, `${operations(tick)}/s`),
    ]),
    svg("text", { x: (left + right) / 2, y: height - 6, "text-anchor": "middle" }, "operations per byte read"),
    roofs.map(roof),
    dots.map((dot) => svg("path", { class: "leader", d: `M${dot.x},${dot.y}L${dot.cx},${dot.cy}` })),
    dots.map(dot),
  );
}
