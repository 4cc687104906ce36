// The timeline: a row for each IPU, in which each column of pixels shows how that stretch of time is spent.
//
// A routine's steps are stored once, however often it runs. A column is the difference of two running totals, so
// drawing takes as long for a million steps as for ten.

const ACTIVITY_SHADES = ["pink", "orange", "green", "purple", "brown", "blue"];
const ROW = { left: 104, right: 14, runs: 15, gap: 9, axis: 24 };

/** The steps of one run of a routine on one track. */
class Steps {
  constructor(rows) {
    this.list = rows.map(([start, length, layer, op, ...cycles]) => ({ start, length, layer, op, cycles }));
    this.totals = [ACTIVITY_SHADES.map(() => 0)];
    for (const { cycles } of this.list) this.totals.push(this.totals.at(-1).map((total, at) => total + cycles[at]));
  }

  /** How many have started by `offset` cycles into the run. */
  startedBy(offset) {
    return bisect(this.list.length, (at) => this.list[at].start <= offset);
  }

  /** Adds to `spent` the cycles of each activity in the first `offset` of a run. */
  addUpTo(offset, spent, isPooled) {
    const at = this.startedBy(offset) - 1;
    if (at < 0) return;
    const { start, length, cycles } = this.list[at];
    let rest = Math.min(offset - start, length);
    const share = rest / length;
    cycles.forEach((own, activity) => {
      const taken = isPooled ? own * share : Math.min(own, rest);
      spent[activity] += this.totals[at][activity] + taken;
      rest -= taken;
    });
  }
}

/** One row: evenly spaced runs of the routines that use its tiles. */
class Track {
  constructor(name, number, { routines, pooled }) {
    Object.assign(this, { name, isPooled: pooled > 1 });
    this.series = routines.flatMap((routine) => {
      const steps = new Steps(routine.spans[number]);
      const repeats = sum(routine.runs.map(([, count]) => count)) > 1;
      const series = ([first, count, start, period, cycles]) => ({
        routine,
        steps,
        repeats,
        first,
        count,
        start,
        period,
        cycles,
      });
      return steps.list.length ? routine.runs.map(series) : [];
    });
  }

  /** The cycles of each activity before `cycle`. */
  spentBy(cycle) {
    const spent = ACTIVITY_SHADES.map(() => 0);
    for (const { steps, count, start, period } of this.series) {
      if (cycle <= start) continue;
      const done = Math.min(count, Math.floor((cycle - start) / period));
      steps.totals.at(-1).forEach((total, at) => (spent[at] += total * done));
      if (done < count) steps.addUpTo(cycle - start - done * period, spent, this.isPooled);
    }
    return spent;
  }

  /** The runs that overlap the cycles `from` to `to`, but for those that come closer together than `finest`. */
  *runs(from, to, finest = 0) {
    for (const series of this.series.filter((it) => it.period >= finest)) {
      for (let nth = Math.max(0, Math.floor((from - series.start) / series.period)); nth < series.count; nth++) {
        const start = series.start + nth * series.period;
        if (start > to) break;
        if (start + series.cycles > from) yield { ...series, start, number: series.first + nth };
      }
    }
  }

  /** The run and the step at `cycle`, if there are any. */
  at(cycle) {
    const [run] = this.runs(cycle, cycle);
    const step = run?.steps.list[run.steps.startedBy(cycle - run.start) - 1];
    return { run, step: step && cycle - run.start < step.start + step.length ? step : undefined };
  }
}

function timeline(figures, tracks) {
  const { clock, names, activities } = figures;
  const total = Math.max(1, figures.cycles);
  const barHeight = tracks.length > 8 ? 20 : tracks.length > 2 ? 36 : 56;
  const pitch = ROW.runs + barHeight + ROW.gap;
  let [from, span, plotWidth, cursor, row, picture, grip] = [0, total, 1, null, 0, null, null];
  const xOf = (cycle) => ROW.left + (plotWidth * (cycle - from)) / span;
  const cycleOf = (x) => from + (span * clamp(x - ROW.left, 0, plotWidth)) / plotWidth;

  function paintActivities(pen, track, top) {
    fill(pen, "faint", ROW.left, top, plotWidth, barHeight);
    let before = track.spentBy(from);
    for (let x = 0; x < plotWidth; x++) {
      const after = track.spentBy(from + (span * (x + 1)) / plotWidth);
      let y = top + barHeight;
      for (let activity = after.length - 1; activity >= 0; activity--) {
        const height = (barHeight * (after[activity] - before[activity]) * plotWidth) / span;
        if (height > 0.01) fill(pen, ACTIVITY_SHADES[activity], ROW.left + x, (y -= height), 1, height);
      }
      before = after;
    }
  }

  function paintRuns(pen, track, top) {
    for (const { routine, repeats, start, cycles, number } of track.runs(from, from + span, (4 * span) / plotWidth)) {
      const [left, right] = [Math.max(xOf(start), ROW.left), Math.min(xOf(start + cycles), ROW.left + plotWidth)];
      fill(pen, "line", left, top, Math.max(right - left - 1, 0.5), ROW.runs - 1);
      const pass = routine.name.match(/^(forward|backward)/)?.[0];
      const short = pass ? [`${pass} ${number}`, pass[0].toUpperCase() + number] : [`${routine.name} ${number}`];
      const texts = repeats ? [...short, String(number)] : [routine.name];
      const text = texts.find((it) => pen.measureText(it).width + 2 < right - left);
      if (text) write(pen, text, (left + right - 1) / 2, top + ROW.runs / 2, "center", "text");
    }
  }

  function paintRows(pen, height) {
    tracks.forEach((track, at) => {
      const top = at * pitch + ROW.runs;
      const busy = sum(track.spentBy(total)) / total;
      write(pen, track.name, 0, top + barHeight / 2 - 15, "left", "text");
      write(pen, `${percent(busy)} busy`, 0, top + barHeight / 2);
      paintActivities(pen, track, top);
    });
    const digits = clamp(Math.ceil(Math.log10((from + span) / span)) + 3, 3, 12);
    for (const seconds of ticks(from / clock, (from + span) / clock, plotWidth / 120)) {
      const x = xOf(seconds * clock);
      fill(pen, "muted", x, height - ROW.axis - 5, 1, 5);
      write(pen, time(seconds, digits), x, height - ROW.axis + 10, x > ROW.left + plotWidth - 30 ? "right" : "center");
    }
    pen.font = "10px system-ui, sans-serif";
    tracks.forEach((track, at) => paintRuns(pen, track, at * pitch));
  }

  function paint(pen, width, height) {
    plotWidth = Math.max(1, width - ROW.left - ROW.right);
    // A move of the cursor alone is drawn over a copy.
    const key = [from, span, pen.canvas.width, color("text")].join();
    if (picture?.key === key) pen.putImageData(picture.image, 0, 0);
    else {
      paintRows(pen, height);
      picture = { key, image: pen.getImageData(0, 0, pen.canvas.width, pen.canvas.height) };
    }
    if (cursor === null) return;
    fill(pen, "muted", xOf(cursor), 0, 1, height - ROW.axis);
    fill(pen, "text", xOf(cursor) - 1, row * pitch, 3, pitch - ROW.gap);
  }

  function describe() {
    if (cursor === null)
      return "Point at it, or use the arrow keys, to see what runs. Zoom with + and −, a double click or Ctrl and the wheel; then drag.";
    const { run, step } = tracks[row].at(cursor);
    const where = `${tracks[row].name} at ${time(cursor / clock, 5)}`;
    if (!step) return `${where}: idle, waiting for other tiles.`;
    const parts = step.cycles.flatMap((cycles, at) => (cycles ? [`${activities[at]} ${time(cycles / clock)}`] : []));
    const among = tracks[row].isPooled ? " and its neighbours" : "";
    const batch = run.repeats ? `, micro-batch ${run.number}` : "";
    return `${where}, in ${run.routine.name}${batch}: ${opName(names[step.op], names[step.layer])}${among} (${parts.join(", ")}).`;
  }

  function show(start, length) {
    span = clamp(length, Math.min(total, 200), total);
    from = clamp(start, 0, total - span);
    if (cursor !== null) cursor = clamp(cursor, from, from + span);
  }

  function zoom(factor) {
    const fixed = cursor ?? from + span / 2;
    const length = clamp(span / factor, Math.min(total, 200), total);
    show(fixed - ((fixed - from) * length) / span, length);
  }

  function point(x, y, { type, buttons }) {
    if (type === "pointerdown") grip = cycleOf(x);
    else if (buttons && grip !== null) show(from + grip - cycleOf(x), span);
    [cursor, row] = [cycleOf(x), clamp(Math.floor(y / pitch), 0, tracks.length - 1)];
  }

  function press({ key, shiftKey }) {
    if (ARROWS[key] || key === "Home" || key === "End") {
      const [across, down] = ARROWS[key] ?? [key === "End" ? Infinity : -Infinity, 0];
      const wanted = clamp((cursor ?? from) + across * span * (shiftKey ? 0.1 : 0.005), 0, total - 1);
      show(clamp(from, wanted - span, wanted), span);
      [cursor, row] = [wanted, clamp(row + down, 0, tracks.length - 1)];
      return true;
    }
    const factor = { "+": 2, "=": 2, "-": 0.5, 0: 1 / total }[key];
    if (factor) zoom(factor);
    return Boolean(factor);
  }

  const label = "Timeline. The arrows move in time and between IPUs, plus and minus zoom, and 0 shows it all.";
  const { node, canvas, draw } = drawing({
    label,
    height: () => tracks.length * pitch + ROW.axis,
    paint,
    point,
    press,
    describe,
  });
  const zooming = (factor) => () => {
    zoom(factor);
    draw();
  };
  canvas.addEventListener("dblclick", zooming(4));
  // The wheel alone scrolls the page.
  const wheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zooming(event.deltaY < 0 ? 1.3 : 1 / 1.3)();
  };
  canvas.addEventListener("wheel", wheel, { passive: false });

  const spent = tracks.map((track) => track.spentBy(total));
  const used = activities.flatMap((name, at) => (spent.some((it) => it[at]) ? [[name, ACTIVITY_SHADES[at]]] : []));
  const buttons = [
    button("Zoom in", zooming(2)),
    button("Zoom out", zooming(0.5)),
    button("Show all", zooming(1 / total)),
  ];
  return [
    controls(legend([...used.reverse(), [figures.microBatches ? "idle (bubble)" : "idle", "faint"]]), buttons),
    node,
  ];
}
