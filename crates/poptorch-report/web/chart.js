// Curves on two axes, with a cursor that runs along the first.

const MARGIN = { left: 70, right: 14, top: 20, bottom: 38 };

/**
 * A series has `points`, as [x, y] in order of x, and a `shade`. It may have a `name`, `dots`, an `area` shade under it,
 * or a `band` shade between each point's third and fourth value. `limit` is a level and `marks` are places along x, each
 * with a `text`. `describe` tells of a point of the first series, by its position. The levels start at 0 unless
 * the chart `isTight`, which one that `isLog` must be.
 */
function chart({
  label,
  series,
  xTitle,
  format,
  isBinary,
  isLog,
  isTight,
  limit,
  marks = [],
  start = 0,
  describe,
  height = 240,
}) {
  const main = series[0].points;
  const levels = series.flatMap((it) => it.points.flatMap((point) => point.slice(1))).concat(limit ? [limit.y] : []);
  const warp = isLog ? Math.log10 : (y) => y;
  const [lowest, high] = [least(levels), most(levels)].map(warp);
  const low = isTight ? lowest - (0.04 * (high - lowest) || 0.5) : Math.min(0, lowest);
  const span = (high - low) * 1.05 || 1;
  const [first, last] = [least(series.map((it) => it.points[0][0])), most(series.map((it) => it.points.at(-1)[0]))];
  let [cursor, plotWidth] = [start, 1];
  const bottom = height - MARGIN.bottom;
  const xOf = (x) => MARGIN.left + plotWidth * (last > first ? (x - first) / (last - first) : 0.5);
  const yOf = (y) => bottom - ((bottom - MARGIN.top) * (warp(y) - low)) / span;
  const place = ([x, y]) => [xOf(x), yOf(y)];

  function levelTicks() {
    if (!isLog) return ticks(low, low + span, 5, { isBinary });
    if (span < 1) return ticks(10 ** low, 10 ** (low + span), 5);
    const powers = ticks(Math.floor(low), low + span, 6, { finest: 1 });
    const all = powers.flatMap((power) => (span < 3 ? [1, 2, 5] : [1]).map((by) => by * 10 ** power));
    return all.filter((y) => warp(y) >= low && warp(y) <= low + span);
  }

  function shade(pen, outline, name) {
    pen.fillStyle = color(name);
    pen.beginPath();
    outline.forEach(([x, y]) => pen.lineTo(x, y));
    pen.fill();
  }

  function dot(pen, point, name, radius) {
    pen.fillStyle = color(name);
    pen.beginPath();
    pen.arc(...place(point), radius, 0, 2 * Math.PI);
    pen.fill();
  }

  function paint(pen, width) {
    plotWidth = width - MARGIN.left - MARGIN.right;
    const across = (y) => [
      [MARGIN.left, yOf(y)],
      [MARGIN.left + plotWidth, yOf(y)],
    ];
    const upright = (x, top) => [
      [xOf(x), top],
      [xOf(x), bottom],
    ];
    for (const y of levelTicks()) {
      stroke(pen, across(y), "line");
      write(pen, format(y), MARGIN.left - 8, yOf(y), "right");
    }
    ticks(first, last, plotWidth / 90, { finest: 1 }).forEach((x) =>
      write(pen, whole(x), xOf(x), bottom + 12, "center"),
    );
    write(pen, xTitle, MARGIN.left + plotWidth / 2, bottom + 30, "center");
    for (const { points, area, band } of series) {
      if (area) shade(pen, [[xOf(first), bottom], ...points.map(place), [xOf(last), bottom]], area);
      const edge = (at) => points.map((point) => place([point[0], point[at]]));
      if (band) shade(pen, [...edge(2), ...edge(3).reverse()], band);
    }
    for (const { points, shade: name, dots, thin } of series) {
      stroke(pen, points.map(place), name, thin ? 1 : 2);
      if (points.length === 1 || (dots && points.length < 80)) points.forEach((point) => dot(pen, point, name, 3));
    }
    marks.forEach(({ x, text }, at) => {
      stroke(pen, upright(x, 2), "muted", 1, [2, 3]);
      const room = xOf(marks[at + 1]?.x ?? last) - xOf(x);
      if (pen.measureText(text).width + 6 < room) write(pen, text, xOf(x) + 4, 8);
    });
    if (limit) {
      stroke(pen, across(limit.y), "bad", 1.5, [6, 4]);
      callout(pen, limit.text, MARGIN.left + plotWidth - 2, yOf(limit.y) - 10, "right", "bad");
    }
    stroke(pen, upright(main[cursor][0], MARGIN.top), "text");
    dot(pen, main[cursor], "text", 3.5);
  }

  function point(x) {
    const after = Math.min(
      bisect(main.length, (at) => xOf(main[at][0]) < x),
      main.length - 1,
    );
    cursor = after > 0 && x - xOf(main[after - 1][0]) < xOf(main[after][0]) - x ? after - 1 : after;
  }

  function press({ key, shiftKey }) {
    const stride = shiftKey ? Math.ceil(main.length / 20) : 1;
    const move = { ArrowLeft: -stride, ArrowRight: stride, Home: -Infinity, End: Infinity }[key];
    if (move) cursor = clamp(cursor + move, 0, main.length - 1);
    return Boolean(move);
  }

  const keys = `${label}. The left and right arrows move along it.`;
  const { node } = drawing({
    label: keys,
    height: () => height,
    paint,
    point,
    press,
    describe: () => describe(cursor),
  });
  const named = series.filter((it) => it.name).map((it) => [it.name, it.shade]);
  return element("div", {}, named.length > 0 && legend(named), node);
}
