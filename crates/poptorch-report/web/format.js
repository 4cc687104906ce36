// Numbers as text.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

const whole = (value) => WHOLE.format(value);
const counted = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;
const rounded = (value, digits = 3) => String(Number(value.toPrecision(digits)));
const percent = (share) => (Math.abs(share) >= 10 ? `${whole(100 * share)}%` : `${(100 * (share || 0)).toFixed(1)}%`);

/** `value` in the largest of `units` that it has one of. Each unit is `base` times the one before. */
function scaled(value, base, units, digits = 3) {
  let at = 0;
  for (; Math.abs(value) >= base && at < units.length - 1; at++) value /= base;
  return `${value >= 10 ** digits ? whole(value) : rounded(value, digits)} ${units[at]}`;
}

const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const flops = (value) => scaled(value, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"]);
const time = (seconds, digits) => (seconds ? scaled(seconds * 1e9, 1000, ["ns", "µs", "ms", "s"], digits) : "0");

const sum = (values) => values.reduce((total, value) => total + value, 0);
const most = (values) => values.reduce((high, value) => Math.max(high, value), -Infinity);
const least = (values) => values.reduce((low, value) => Math.min(low, value), Infinity);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

/** How many of the first `count` positions pass `isBefore`, which holds up to some position and not after it. */
function bisect(count, isBefore) {
  let low = 0;
  while (low < count) {
    const middle = (low + count) >> 1;
    if (isBefore(middle)) low = middle + 1;
    else count = middle;
  }
  return low;
}

/** About `count` round values from `low` to `high`, no closer than `finest`. */
function ticks(low, high, count, { isBinary = false, finest = 0 } = {}) {
  const rough = Math.max((high - low) / count, finest);
  if (!(rough > 0)) return [low];
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = isBinary ? 2 ** Math.ceil(Math.log2(rough)) : power * [1, 2, 5, 10].find((by) => by * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, at) => (first + at) * step || 0);
}
