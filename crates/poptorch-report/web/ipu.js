// The page of a step on IPUs.

const opName = (op, layer) => (layer ? `${op} of ${layer}` : op);
const capital = (text) => text[0].toUpperCase() + text.slice(1);

function ipuPage(figures) {
  const tracks = figures.timeline.tracks.map((name, number) => new Track(name, number, figures.timeline));
  return {
    facts: [["Target", figures.target]],
    cards: ipuCards(figures, tracks),
    hints: figures.hints,
    sections: [
      memorySection(figures),
      livenessSection(figures),
      timelineSection(figures, tracks),
      opsSection(figures),
      tensorsSection(figures),
    ],
    footer: "These are estimates from a model of the IPU, not measurements on one.",
  };
}

function ipuCards(
  { tileBytes, worstTile, tilesOver, room, cycles, clock, tflops, ipus, microBatches, activityCycles, offChip },
  tracks,
) {
  const worst = tileBytes[worstTile];
  const busy = sum(tracks.filter((track) => /\d$/.test(track.name)).map((track) => sum(track.spentBy(cycles))));
  const pipeline = microBatches && counted(microBatches, "micro-batch", "micro-batches");
  return [
    tilesOver
      ? card(
          "Memory",
          "Does not fit",
          `${whole(tilesOver)} of ${counted(tileBytes.length, "tile")} over the limit`,
          "bad",
        )
      : card(
          "Memory",
          "Fits",
          `${bytes(sum(tileBytes))} of ${bytes(room * tileBytes.length)}${offChip ? `, and ${bytes(offChip)} off chip` : ""}`,
          "good",
        ),
    card("Fullest tile", percent(worst / room), `${bytes(worst)} of ${bytes(room)}`),
    card(tilesOver ? "Time, if it did fit" : "Time", time(cycles / clock), `${whole(cycles)} cycles`),
    card("Arithmetic", `${rounded(tflops)} TFLOP/s`, `${percent(activityCycles.at(-1) / cycles)} spent computing`),
    ipus > 1 &&
      card("IPUs idle", percent(cycles && Math.max(0, 1 - busy / ipus / cycles)), pipeline ?? "with no pipeline"),
  ];
}

function tileName({ ipus, tilesPerIpu }, tile) {
  return ipus > 1 ? `tile ${tile} (IPU ${Math.floor(tile / tilesPerIpu)})` : `tile ${tile}`;
}

function memorySection(figures) {
  const { tileBytes, tileMemory, memoryKinds, room, worstTile, tilesPerIpu } = figures;
  const describe = (tile) => {
    const held = tileBytes[tile];
    const spare = held > room ? `${bytes(held - room)} too much` : `${bytes(room - held)} to spare`;
    return `${capital(tileName(figures, tile))} needs ${bytes(held)}, which is ${percent(held / room)}: ${spare}.`;
  };
  const contents = element("div", {});
  const choose = (wanted) => {
    const ipuOf = (tile) => Math.floor(tile / tilesPerIpu);
    const tile =
      wanted in tileMemory ? wanted : Number(Object.keys(tileMemory).find((it) => ipuOf(it) === ipuOf(wanted)));
    const kinds = memoryKinds.map((name, at) => ({ name, held: tileMemory[tile][at] })).filter(({ held }) => held);
    const rows = kinds
      .sort((a, b) => b.held - a.held)
      .map(({ name, held }) => ({ name, parts: [[held, "blue"]], text: bytes(held) }));
    contents.replaceChildren(
      heading(`What fills ${tileName(figures, tile)}${tile === worstTile ? ", the fullest" : ""}`),
      bars(rows),
    );
  };
  choose(worstTile);
  const order = tileBytes.map((_, tile) => tile).sort((a, b) => tileBytes[b] - tileBytes[a]);
  const curve = chart({
    label: "Memory of each tile, fullest first",
    series: [{ points: order.map((tile, rank) => [rank + 1, tileBytes[tile]]), shade: "blue", area: "pale" }],
    xTitle: "tiles, fullest first",
    format: bytes,
    isBinary: true,
    limit: { y: room, text: `limit, ${bytes(room)}` },
    describe: (rank) => describe(order[rank]),
  });
  return section(
    "Memory",
    note(
      "Each square is a tile at its own peak, and the model fits only if every tile does. Point at one to see what fills it.",
    ),
    legend([
      ["empty to full", ["empty-tile", "full-tile"]],
      ["just over the limit to furthest over", ["just-over", "bad"]],
    ]),
    tileMap(figures, describe, choose),
    columns([heading("Every tile against the limit"), curve], contents),
  );
}

function livenessSection(figures) {
  const { liveness, names, alwaysAlive, peakMoment, atPeak, worstTile } = figures;
  if (!liveness.length) return null;
  const peak = liveness.findIndex(([moment]) => moment === peakMoment);
  const opAt = (at) => opName(names[liveness[at][2]], names[liveness[at][1]]);
  const { routines } = figures.timeline;
  const view = (column) => () =>
    chart({
      label: "Temporary memory over the step",
      series: [{ points: liveness.map((point) => [point[0], point[column]]), shade: "blue", area: "pale", thin: true }],
      xTitle: "steps of the program, in order",
      format: bytes,
      isBinary: true,
      marks:
        routines.length > 1
          ? routines.map(({ firstMoment, name }) => ({ x: firstMoment, text: name.split(" from ")[0] }))
          : [],
      start: peak,
      describe: (at) =>
        `Step ${whole(liveness[at][0])}${at === peak ? ", where the fullest tile peaks" : ""}: ${opAt(at)}. ` +
        `${bytes(liveness[at][3])} on all tiles, and at most ${bytes(liveness[at][4])} on one.`,
    });
  const onTile = { title: "On this tile", value: (row) => row[7], format: bytes, sorted: true };
  return section(
    "Liveness",
    note(
      `Activations, gradients and buffers come and go, as drawn here. Another ${bytes(alwaysAlive)} is always alive: weights, state, stashes and code.`,
    ),
    switcher([
      ["On all tiles", view(3)],
      ["Most on one tile", view(4)],
    ]),
    heading("Alive at the peak"),
    note(
      `${capital(tileName(figures, worstTile))} is fullest in ${opAt(peak)}. It then holds a share of these tensors, besides code and operand buffers.`,
    ),
    shortfall(atPeak.rows.length, atPeak.count, "largest"),
    table({
      label: "tensors alive at the peak",
      columns: [...tensorColumns(names), { title: "In all", value: (row) => row[4], format: bytes }, onTile],
      rows: atPeak.rows,
      pageSize: 10,
      total: (rows) => `${bytes(sum(rows.map(onTile.value)))} on this tile`,
    }),
  );
}

function tensorColumns(names) {
  // Most names begin with that of the layer which made the tensor.
  const named = (name, layer) => (name.startsWith(layer) ? name : `${name}, from ${layer}`);
  return [
    { title: "Tensor", value: (row) => named(names[row[0]], names[row[1]]) },
    { title: "Type", value: (row) => names[row[2]], style: "word" },
    { title: "Kind", value: (row) => names[row[3]], style: "word" },
  ];
}

function timelineSection(figures, tracks) {
  const { pooled } = figures.timeline;
  const bubbles =
    " Gaps are the pipeline's bubbles: it fills, waits for its slowest IPU, and drains. F3 and B3 are the forward and backward pass of micro-batch 3; the last stage does both at once.";
  return section(
    "Timeline",
    note(`Where steps are too short to see, a column shows their mix.${figures.microBatches ? bubbles : ""}`),
    pooled > 1 && note(`To keep the page small, steps are drawn ${whole(pooled)} at a time. A trace has each one.`),
    timeline(figures, tracks),
  );
}

function opsSection({ ops, opCount, names, activities, clock }) {
  const rows = ops.map(([layer, op, ...rest]) => {
    const spent = rest.slice(0, activities.length);
    return { layer: names[layer], op: names[op], spent, cycles: sum(spent), work: rest.at(-2), moved: rest.at(-1) };
  });
  const all = sum(rows.map((row) => row.cycles));
  const duration = (cycles) => time(cycles / clock);
  const activity = (name) => ({
    title: capital(name),
    value: (row) => row.spent[activities.indexOf(name)],
    format: duration,
  });
  const mix = (_, row) => bar(row.spent.map((cycles, at) => [cycles, ACTIVITY_SHADES[at]]).reverse(), rows[0].cycles);
  return section(
    "Ops",
    note("Each layer's time over all its runs, forward and backward. Search for a name to add up a part of the model."),
    shortfall(ops.length, opCount, "costliest"),
    table({
      label: "ops",
      columns: [
        { title: "Layer", value: (row) => row.layer },
        { title: "Op", value: (row) => row.op, style: "word" },
        { title: "Time", value: (row) => row.cycles, format: duration, sorted: true },
        { title: "Share", value: (row) => row.cycles / all, format: percent },
        { title: "Spent on", value: (row) => row.cycles, format: mix, style: "word" },
        ...["compute", "exchange", "sync"].map(activity),
        { title: "Exchanged", value: (row) => row.moved, format: bytes },
        { title: "Arithmetic", value: (row) => row.work, format: flops },
      ],
      rows,
      total: (found) => `${percent(sum(found.map((row) => row.cycles)) / all)} of the ops' time`,
    }),
  );
}

function tensorsSection({ largest, names }) {
  return section(
    "Tensors",
    shortfall(largest.rows.length, largest.count, "largest"),
    table({
      label: "tensors",
      columns: [
        ...tensorColumns(names),
        { title: "Size", value: (row) => row[4], format: bytes, sorted: true },
        { title: "Tiles", value: (row) => row[5], format: whole },
        { title: "Most on one", value: (row) => row[6], format: bytes },
      ],
      rows: largest.rows,
      pageSize: 10,
      total: (rows) => `${bytes(sum(rows.map((row) => row[4])))} in all`,
    }),
  );
}
