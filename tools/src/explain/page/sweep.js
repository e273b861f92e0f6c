// The view of a sweep: for each kernel, its time against one of the columns that the sweep varied.

/** The columns that hold results, and not the settings of a point. */
const RESULTS = new Set(
  "key candidate verdict kernel calls seconds seconds_before spread_percent percent_of_limit limit schedule".split(" "),
);
/** The columns that choose how a kernel runs. Any other changes its work or its machine, so those times are not compared. */
const CHOICES = new Set("isa form split tile rows prefetch stages threads without".split(" "));
const LINES = ["#1f62b8", "#c9540c", "#2e8b57", "#8a4fbf", "#b8860b", "#c2185b", "#00838f", "#5d6877"];
const BEST_ROWS = 10;

const inOrder = (values) => [...new Set(values)].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));

function sweepView() {
  const { columns, rows } = facts.sweep;
  const timed = rows
    .map((row) => Object.fromEntries(columns.map((column, at) => [column, row[at]])))
    .filter((row) => Number(row.seconds) > 0);
  if (timed.length === 0) return note("No row of this sweep has a time.");
  const varied = columns.filter((it) => !RESULTS.has(it) && inOrder(timed.map((row) => row[it])).length > 1);
  const axes = varied.filter((column) => column !== "block");
  const across = pick("across", axes, String, axes.find((column) => column === "tile") ?? axes.at(-1) ?? "kernel");
  const others = axes.filter((column) => column !== across);
  const lines = pick("lines", ["none", ...others], String, others.find((it) => CHOICES.has(it)) ?? "none");
  const menu = (key, title, options, current) =>
    html(
      "div",
      { class: `choices ${key}` },
      title,
      options.map((it) => link({ lines: null, [key]: it }, it === current, it)),
    );
  const apart = varied.filter((column) => !CHOICES.has(column) && column !== across && column !== lines);
  const titleOf = (row) => [row.kernel, ...apart.map((column) => `${column} ${row[column]}`)].join(", ");
  const section = (title) => {
    const own = timed.filter((row) => titleOf(row) === title).sort((a, b) => a.seconds - b.seconds);
    const cells = (row) => [
      ...axes.map((column) => row[column]),
      duration(Number(row.seconds)),
      ...["spread_percent", "percent_of_limit"].map((column) => (row[column] ? `${row[column]}%` : "–")),
    ];
    return [
      html("h3", {}, html("code", {}, title), html("small", {}, counted(own.length, "point"))),
      html(
        "div",
        { class: "columns" },
        sweepChart(own, across, lines),
        html("div", {}, table("best", [...axes, "time", "spread", "of limit"], own.slice(0, BEST_ROWS).map(cells), 0)),
      ),
    ];
  };
  return [
    menu("across", "across", axes, across),
    menu("lines", "a line for each", ["none", ...others], lines),
    !across || !lines
      ? absent("column", across ? "lines" : "across", "This sweep")
      : [
          note("Each dot is one point of the sweep, and a line joins the fastest. A table lists the fastest of its plot."),
          inOrder(timed.map(titleOf)).map(section),
        ],
  ];
}

/** `rows` come fastest first. */
function sweepChart(rows, across, lines) {
  const [width, height, left, right, top, bottom] = [620, 300, 74, 500, 12, 258];
  const [values, series] = [across, lines].map((column) => inOrder(rows.map((row) => row[column] ?? "")));
  const x = (row) => left + ((values.indexOf(row[across] ?? "") + 0.5) / values.length) * (right - left);
  const [least, most] = [rows[0].seconds / 1.15, rows.at(-1).seconds * 1.15];
  const y = (seconds) => bottom - (Math.log(seconds / least) / Math.log(most / least)) * (bottom - top);
  const line = (name, index) => {
    const [own, colour] = [rows.filter((row) => (row[lines] ?? "") === name), LINES[index % LINES.length]];
    const fastest = values.map((value) => own.find((row) => (row[across] ?? "") === value)).filter(Boolean);
    const dot = (row) =>
      svg(
        "circle",
        { cx: x(row), cy: y(row.seconds), r: 3, fill: colour, opacity: fastest.includes(row) ? 1 : 0.3 },
        svg("title", {}, Object.entries(row).map((pair) => pair.join(": ")).join("\n")),
      );
    return [
      svg("polyline", { points: fastest.map((row) => [x(row), y(row.seconds)]).join(" "), fill: "none", stroke: colour }),
      own.map(dot),
      name !== "" && svg("text", { x: right + 8, y: top + 12 + 15 * index, fill: colour }, `${lines} ${name}`),
    ];
  };
  return svg(
    "svg",
    { class: "chart sweep", viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": `Time against ${across}` },
    range(5)
      .map((step) => least * (most / least) ** (step / 4))
      .map((tick) => [
        svg("path", { class: "grid", d: `M${left},${y(tick)}H${right}` }),
        svg("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, duration(tick)),
      ]),
    values.map((value) => svg("text", { x: x({ [across]: value }), y: bottom + 16, "text-anchor": "middle" }, value)),
    svg("text", { x: (left + right) / 2, y: height - 6, "text-anchor": "middle" }, across),
    series.map(line),
  );
}
