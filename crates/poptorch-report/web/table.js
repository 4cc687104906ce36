// A table that sorts and searches. Only one page of rows is in the document, so their number hardly matters.

const NATURAL = new Intl.Collator("en", { numeric: true });

/**
 * A column has a `title` and takes its `value` from a row. Numbers have a `format`, which may make an element. Text is
 * searched, and has a `style`. The rows come sorted by the column that is `sorted`, downwards. `total` describes the
 * rows that a search finds.
 */
function table({ label, columns, rows, pageSize = 15, total, sorts = true }) {
  let [ordered, found, page, texts] = [rows, rows, 0, null];
  const styleOf = (column) => column.style ?? (column.format ? "number" : "name");
  const body = element("tbody", {});
  const status = element("span", { class: "note", role: "status" });
  const search = element("input", {
    type: "search",
    placeholder: "Search",
    "aria-label": `Search ${label}`,
    oninput: filter,
  });
  const [previous, next] = [button("Previous", () => show(page - 1)), button("Next", () => show(page + 1))];
  const headers = columns.map((column, at) => {
    const order = column.sorted ? { "aria-sort": "descending" } : {};
    return element(
      "th",
      { scope: "col", class: styleOf(column), ...order },
      sorts ? button(column.title, () => sort(at)) : column.title,
    );
  });

  function sort(at) {
    const { value, format } = columns[at];
    const before = headers[at].getAttribute("aria-sort");
    const isDown = before ? before === "ascending" : Boolean(format);
    headers.forEach((header) => header.removeAttribute("aria-sort"));
    headers[at].setAttribute("aria-sort", isDown ? "descending" : "ascending");
    const compare = format ? (a, b) => a - b : NATURAL.compare;
    const keyed = rows.map((row) => [value(row), row]).sort(([a], [b]) => (isDown ? compare(b, a) : compare(a, b)));
    ordered = keyed.map(([, row]) => row);
    filter();
  }

  function filter() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const textOf = (row) =>
      columns
        .map((it) => (it.format ? "" : it.value(row)))
        .join(" ")
        .toLowerCase();
    if (words.length) texts ??= new Map(rows.map((row) => [row, textOf(row)]));
    found = words.length ? ordered.filter((row) => words.every((word) => texts.get(row).includes(word))) : ordered;
    show(0);
  }

  function show(wanted) {
    const last = Math.max(0, Math.ceil(found.length / pageSize) - 1);
    page = clamp(wanted, 0, last);
    const first = page * pageSize;
    const listed = found.slice(first, first + pageSize);
    const cell = (row, it) =>
      element("td", { class: styleOf(it) }, it.format ? it.format(it.value(row), row) : it.value(row));
    body.replaceChildren(
      ...listed.map((row) =>
        element(
          "tr",
          {},
          columns.map((column) => cell(row, column)),
        ),
      ),
    );
    const range = `${whole(first + 1)} to ${whole(first + listed.length)} of ${whole(found.length)}`;
    status.textContent = found.length ? range + (total ? `, with ${total(found)}` : "") : "Nothing matches";
    // A button that is really disabled would drop the keyboard's focus.
    previous.setAttribute("aria-disabled", page === 0);
    next.setAttribute("aria-disabled", page === last);
  }

  show(0);
  const grid = element("table", { "aria-label": label }, element("thead", {}, element("tr", {}, headers)), body);
  const tools = rows.length > pageSize ? controls(search, status, previous, next) : total && controls(search, status);
  return element("div", {}, tools, element("div", { class: "scroller" }, grid));
}

/** The section of a table that the page's maker added. As text, figures with units would sort wrongly. */
function textTable({ title, note: text, headings, rows }) {
  const column = (name, at) => {
    const value = (row) => row[at] ?? "";
    return { title: name, value, style: rows.every((row) => /^\d\S*( \S+)?$/.test(value(row))) ? "number" : "text" };
  };
  return section(
    title,
    text && note(text),
    rows.length > 0 && table({ label: title, columns: headings.map(column), rows, sorts: false }),
  );
}
