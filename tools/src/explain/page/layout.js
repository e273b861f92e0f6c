// Lays out a directed acyclic graph in layers, from top to bottom.

const SWEEPS = 12;

/**
 * Gives each of `nodes` an `x` and a `y` for its top left corner. Each has a `width`, a `height`, and `inputs` that are
 * earlier nodes. Either all have a `rank`, or none. Returns the size of the whole, and a path for each edge.
 */
function layOut(nodes, gap) {
  const layers = layered(nodes);
  untangle(layers);
  align(layers, gap.x);
  straighten(layers, gap.x);

  const slots = layers.flat();
  const left = Math.min(...slots.map((slot) => slot.centre - slot.width / 2));
  let top = 0;
  for (const layer of layers) {
    const height = largest(layer, (slot) => slot.node?.height ?? 0);
    for (const slot of layer) Object.assign(slot, { centre: slot.centre - left, top, bottom: top + height });
    // Edges that go far sideways need more room to be told apart.
    const sideways = largest(layer, (slot) =>
      largest(slot.below, (next) => Math.abs(next.centre - left - slot.centre)),
    );
    top += height + gap.y + Math.min(gap.y, sideways / 16);
  }
  const edges = [];
  for (const slot of slots.filter((slot) => slot.node)) {
    Object.assign(slot.node, { x: slot.centre - slot.width / 2, y: slot.top });
    edges.push(...routesInto(slot));
  }
  const width = largest(slots, (slot) => slot.centre + slot.width / 2);
  return { width, height: largest(slots, (slot) => slot.bottom), edges };
}

/** Each node comes just above its first user, so that side chains lie next to what they feed. */
function ranks(nodes) {
  const rank = new Map(nodes.map((node) => [node, node.rank]));
  if (nodes.every((node) => node.rank !== undefined)) return rank;
  for (const node of nodes)
    rank.set(
      node,
      largest(node.inputs, (input) => rank.get(input) + 1),
    );
  const latest = new Map();
  for (const node of [...nodes].reverse()) {
    rank.set(node, latest.get(node) ?? rank.get(node));
    for (const input of node.inputs) latest.set(input, Math.min(latest.get(input) ?? Infinity, rank.get(node) - 1));
  }
  return rank;
}

/** A slot for each node, and one in each layer that its value passes. Long edges from one node thus share a line. */
function layered(nodes) {
  const [rank, layers, lines] = [ranks(nodes), [], new Map()];
  const add = (layer, node, above) => {
    const slot = { node, width: node?.width ?? 0, above, below: [] };
    above.forEach((earlier) => earlier.below.push(slot));
    (layers[layer] ??= []).push(slot);
    return slot;
  };
  const passing = (node, layer) => {
    const line = lines.get(node);
    while (rank.get(node) + line.length <= layer) line.push(add(rank.get(node) + line.length, null, [line.at(-1)]));
    return line[layer - rank.get(node)];
  };
  for (const node of nodes) {
    const above = [...new Set(node.inputs)].map((input) => passing(input, rank.get(node) - 1));
    lines.set(node, [add(rank.get(node), node, above)]);
  }
  return layers.filter(Boolean);
}

const mean = (slots, value) => sum(slots, value) / slots.length;

/**
 * Orders each layer by the mean place of its neighbours, up and down in turn, and keeps the order that crosses least.
 */
function untangle(layers) {
  const number = (layer) => layer.forEach((slot, place) => (slot.place = place));
  const crossings = (layer) => {
    const ends = layer.flatMap((slot) => slot.below.map((next) => next.place).sort((a, b) => a - b));
    return sum(range(ends.length), (index) => ends.slice(0, index).filter((end) => end > ends[index]).length);
  };
  layers.forEach(number);
  let best = { count: Infinity };
  for (const sweep of range(2 * SWEEPS)) {
    const [order, side] = sweep % 2 ? [layers, "above"] : [[...layers].reverse(), "below"];
    for (const layer of order) {
      // Those with no neighbour on this side keep their places.
      const key = (slot) => mean(slot[side], (other) => other.place);
      const moving = layer.filter((slot) => slot[side].length).sort((a, b) => key(a) - key(b));
      layer.forEach((slot, place) => slot[side].length && (layer[place] = moving.shift()));
      number(layer);
    }
    const count = sum(layers, crossings);
    if (count < best.count) best = { count, layers: layers.map((layer) => [...layer]) };
  }
  layers.splice(0, layers.length, ...best.layers);
}

/** Draws each slot towards its neighbours. Passing lines pull hardest, so that they come out straight. */
function align(layers, gap) {
  const pull = (a, b) => (a.node || b.node ? 1 : 6);
  layers.flat().forEach((slot) => (slot.centre = 0));
  for (const sweep of range(8 * SWEEPS)) {
    for (const layer of sweep % 2 ? layers : [...layers].reverse()) {
      const wish = (slot) => {
        const others = [...slot.above, ...slot.below];
        const weight = sum(others, (other) => pull(slot, other));
        if (weight === 0) return { centre: 0, weight: 0.01 };
        return { centre: sum(others, (other) => pull(slot, other) * other.centre) / weight, weight };
      };
      settle(layer, layer.map(wish), gap);
    }
  }
}

/** The least distance between the centres of two neighbours. */
const apart = (a, b, gap) => (a.width + b.width) / 2 + (a.node || b.node ? gap : gap / 2);

/** Makes each passing line upright for as many layers as its neighbours leave room. */
function straighten(layers, gap) {
  const room = new Map();
  for (const layer of layers) {
    layer.forEach((slot, place) => {
      const [left, right] = [layer[place - 1], layer[place + 1]];
      room.set(slot, () => ({
        low: left ? left.centre + apart(left, slot, gap) : -Infinity,
        high: right ? right.centre - apart(slot, right, gap) : Infinity,
      }));
    });
  }
  const next = (slot) => slot.below.find((below) => !below.node);
  for (const source of layers.flat().filter((slot) => slot.node)) {
    for (let slot = next(source); slot;) {
      const run = [];
      let [low, high] = [-Infinity, Infinity];
      for (; slot; slot = next(slot)) {
        const own = room.get(slot)();
        if (run.length && (own.low > high || own.high < low)) break;
        [low, high] = [Math.max(low, own.low), Math.min(high, own.high)];
        run.push(slot);
      }
      const centre = Math.min(
        Math.max(
          mean(run, (member) => member.centre),
          low,
        ),
        high,
      );
      run.forEach((member) => (member.centre = centre));
    }
  }
}

/** The least-squares places that keep the slots in order and apart: those that collide move on as one run. */
function settle(layer, wishes, gap) {
  const [offsets, runs] = [[], []];
  layer.forEach((slot, index) => {
    const before = layer[index - 1];
    offsets.push(before ? offsets.at(-1) + apart(before, slot, gap) : 0);
    let run = { first: index, start: wishes[index].centre - offsets[index], weight: wishes[index].weight };
    while (runs.length && runs.at(-1).start > run.start) {
      const last = runs.pop();
      const weight = last.weight + run.weight;
      run = { first: last.first, start: (last.start * last.weight + run.start * run.weight) / weight, weight };
    }
    runs.push(run);
  });
  layer.forEach((slot, index) => (slot.centre = runs.findLast((run) => run.first <= index).start + offsets[index]));
}

/** The edges that end at `slot`. They arrive side by side, in the order that they come from. */
function routesInto(slot) {
  const above = [...slot.above].sort((a, b) => a.centre - b.centre);
  const spacing = Math.min(24, slot.width / (above.length + 1));
  return above.map((last, index) => {
    const line = [last];
    while (!line[0].node) line.unshift(line[0].above[0]);
    const end = { centre: slot.centre + (index - (above.length - 1) / 2) * spacing, top: slot.top - 4 };
    const steps = line.map((from, step) => {
      const to = line[step + 1] ?? end;
      const middle = (from.bottom + to.top) / 2;
      return `V${from.bottom}C${from.centre},${middle} ${to.centre},${middle} ${to.centre},${to.top}`;
    });
    const path = `M${line[0].centre},${line[0].top + line[0].node.height}${steps.join("")}`;
    return { from: line[0].node, to: slot.node, path, tip: { x: end.centre, y: slot.top } };
  });
}
