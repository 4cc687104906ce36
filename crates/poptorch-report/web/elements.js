// The parts that every page is made of. Strings become text nodes, and nothing is ever parsed as HTML.

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else made.setAttribute(name, value);
  }
  made.append(...children.flat().filter(Boolean));
  return made;
}

const note = (text) => element("p", { class: "note" }, text);
const heading = (text) => element("h3", {}, text);
const button = (text, onclick) => element("button", { type: "button", onclick }, text);
const controls = (...children) => element("div", { class: "controls" }, ...children);
const columns = (...sides) =>
  element(
    "div",
    { class: "columns" },
    sides.map((side) => element("div", {}, side)),
  );
const section = (title, ...children) => element("section", {}, element("h2", {}, title), ...children);

/** One headline figure. `mood` is "good" or "bad". */
function card(title, figure, detail, mood = "") {
  return element("div", { class: `card ${mood}` }, title, element("strong", {}, figure), detail);
}

/** `entries` are pairs of a text and a colour, or a list of colours for a ramp. */
function legend(entries) {
  const swatch = (color) =>
    Array.isArray(color)
      ? { class: "ramp", style: `background: linear-gradient(to right, var(--${color[0]}), var(--${color[1]}))` }
      : { style: `background: var(--${color})` };
  const entry = ([text, color]) => element("span", {}, element("i", swatch(color)), text);
  return element("div", { class: "legend" }, entries.map(entry));
}

/** A stacked bar of `parts`, which are pairs of a value and a colour. It is full at `full`. */
function bar(parts, full) {
  const part = ([value, color]) =>
    element("i", { style: `width: ${(100 * value) / full}%; background: var(--${color})` });
  return element("div", { class: "bar" }, parts.filter(([value]) => value > 0).map(part));
}

/** A bar chart, whose `rows` have a `name`, the `parts` of a bar and a `text`. */
function bars(rows) {
  const full = most(rows.map((row) => sum(row.parts.map(([value]) => value))));
  const cells = ({ name, parts, text }) => [
    element("span", { title: name }, name),
    bar(parts, full),
    element("span", {}, text),
  ];
  return element("div", { class: "bars" }, rows.flatMap(cells));
}

/** Buttons that choose among `views`, which are pairs of a name and a function that makes the view. */
function switcher(views) {
  const shown = element("div", {});
  const show = (chosen) => {
    buttons.forEach((it, at) => it.setAttribute("aria-pressed", at === chosen));
    shown.replaceChildren(...[views[chosen][1]()].flat());
  };
  const buttons = views.map(([name], at) => button(name, () => show(at)));
  show(0);
  return element("div", {}, controls(buttons), shown);
}

/** A list of sentences, in which flags and what stands between backticks are set as code. */
function hints(sentences) {
  const piece = (text, at) => (at % 2 ? element("code", {}, text.replaceAll("`", "")) : text);
  const item = (text) => element("li", {}, text.split(/(`[^`]+`|--[a-z][^,)]*)/).map(piece));
  return section("What to try next", element("ul", {}, sentences.map(item)));
}

/** Says so if a table has only the first `shown` of `count` rows. */
function shortfall(shown, count, which) {
  return shown < count && note(`To keep the page small, these are the ${whole(shown)} ${which} of ${whole(count)}.`);
}
