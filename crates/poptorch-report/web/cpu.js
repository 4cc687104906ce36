// The page of a step on the CPU. Its times are in nanoseconds.

const nanoseconds = (value) => time(value / 1e9);
const perSecond = (format, value) => `${format(value)}/s`;
const againstFloor = ({ taken, floor }) => [
  [Math.min(taken, floor), "blue"],
  [taken - floor, "orange"],
];

function cpuPage(figures) {
  const { names, bandwidths, flopsPerSecond } = figures;
  const ops = figures.ops.map(([place, layer, op, types, taken, arithmetic, data, work, moved]) => {
    const [floor, bound] = arithmetic > data ? [arithmetic, "arithmetic"] : [data, "bandwidth"];
    return { place, layer: names[layer], op: names[op], types: names[types], taken, floor, bound, work, moved };
  });
  const kinds = figures.kinds.map(([name, [count, taken, floor]]) => ({
    name: `${name} × ${whole(count)}`,
    taken,
    floor,
  }));
  const [taken, floor] = [sum(kinds.map((it) => it.taken)), sum(kinds.map((it) => it.floor))];
  const [cached, uncached] = [bandwidths[0], bandwidths.at(-1)].map(([, rate]) => perSecond(bytes, rate));
  const furthest = ops.filter((op) => op.taken > op.floor).sort((a, b) => b.taken - b.floor - (a.taken - a.floor));
  const chartOf = (rows) =>
    bars(
      rows.map((it) => ({
        name: it.name ?? opName(it.op, it.layer),
        parts: againstFloor(it),
        text: nanoseconds(it.taken),
      })),
    );
  const share =
    floor > taken ? "above the time, so other work spoiled the measured rates" : `${percent(floor / taken)} of the time`;
  return {
    cards: [
      card("Time in ops", nanoseconds(taken), counted(figures.opCount, "op")),
      card("Floor", nanoseconds(floor), share),
      card(
        "Arithmetic",
        perSecond(flops, (1e9 * figures.flops) / taken || 0),
        `of ${perSecond(flops, flopsPerSecond)} measured here`,
      ),
      card("Bandwidth measured here", uncached, `and ${cached} in cache`),
    ],
    hints: cpuHints(ops, furthest[0], taken),
    sections: [
      section(
        "Time against the floor",
        note(
          "An op's floor is the time of its arithmetic or of its data, whichever is longer, at the best rates measured on this machine.",
        ),
        legend([
          ["floor", "blue"],
          ["time above the floor", "orange"],
        ]),
        columns(
          [heading("By kind of op"), chartOf(kinds.sort((a, b) => b.taken - a.taken))],
          [heading("Furthest above the floor"), chartOf(furthest.slice(0, 10))],
        ),
      ),
      cpuOpsSection(ops, figures.opCount, taken),
    ],
    footer:
      "Times are medians. An op can beat its floor by skipping arithmetic, as Winograd convolutions and masked attention do.",
  };
}

function cpuHints(ops, furthest, taken) {
  const share = (test) => sum(ops.filter(test).map((op) => op.taken)) / taken;
  const [short, arithmetic] = [share((op) => op.taken < 5000), share((op) => op.bound === "arithmetic")];
  return [
    short > 0.3 &&
      `Ops of under 5 µs take ${percent(short)} of the time, mostly in starting. A larger batch (--batch-size) spreads that over more rows.`,
    arithmetic > 0.5 &&
      `Arithmetic limits ${percent(arithmetic)} of the time. More threads (--threads) help, and on some CPUs so do products in bf16 (--option product_precision=bf16).`,
    arithmetic <= 0.5 &&
      `Bandwidth limits ${percent(1 - arithmetic)} of the time. If that is weights and their updates, a larger batch (--batch-size) does more for each pass over them.`,
    furthest &&
      furthest.taken - furthest.floor > 0.03 * taken &&
      `The most to gain in one op is ${percent((furthest.taken - furthest.floor) / taken)} of the time, in op ${whole(furthest.place)}, a ${furthest.op}.`,
  ].filter(Boolean);
}

function cpuOpsSection(ops, count, taken) {
  return section(
    "Ops",
    note(
      "An op is one pass over the data, with whatever was fused into it. Search for a name to add up a part of the model.",
    ),
    shortfall(ops.length, count, "slowest"),
    table({
      label: "ops",
      columns: [
        { title: "Order", value: (op) => op.place, format: whole },
        { title: "Layer", value: (op) => op.layer },
        { title: "Op", value: (op) => op.op, style: "word" },
        { title: "Types", value: (op) => op.types, style: "types" },
        { title: "Time", value: (op) => op.taken, format: nanoseconds, sorted: true },
        { title: "Floor", value: (op) => op.floor, format: nanoseconds },
        {
          title: "Against the floor",
          value: (op) => op.taken - op.floor,
          format: (_, op) => bar(againstFloor(op), ops[0].taken),
          style: "word",
        },
        { title: "Floor / time", value: (op) => op.floor / Math.max(1, op.taken), format: percent },
        { title: "Limit", value: (op) => op.bound, style: "word" },
      ],
      rows: ops,
      total: (found) => `${percent(sum(found.map((op) => op.taken)) / taken)} of the time`,
    }),
  );
}
