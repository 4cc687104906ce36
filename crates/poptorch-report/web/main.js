// Puts the page together.

function themeButton() {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const settings = document.documentElement.dataset;
  const isDark = () => (settings.theme ? settings.theme === "dark" : prefersDark.matches);
  const text = () => (isDark() ? "Light theme" : "Dark theme");
  const update = () => {
    toggle.textContent = text();
    repaint();
  };
  const toggle = button(text(), () => {
    settings.theme = isDark() ? "light" : "dark";
    update();
  });
  prefersDark.addEventListener("change", update);
  return toggle;
}

function main() {
  const [about, figures] = ["about", "figures"].map((id) => JSON.parse(document.getElementById(id).textContent));
  const page = { ipu: ipuPage, cpu: cpuPage, curves: curvesPage }[figures.kind](figures);
  const facts = [...about.facts, ...(page.facts ?? [])];
  const sentences = [...(page.hints ?? []), ...about.hints];
  const sections = [...about.tables.map(textTable), sentences.length > 0 && hints(sentences), ...page.sections].filter(
    Boolean,
  );
  const link = (it, at) => {
    it.id = `section-${at + 1}`;
    return element("a", { href: `#${it.id}` }, it.firstChild.textContent);
  };
  document.title = `${about.title} – poptorch report`;
  document.querySelector("nav").append(element("b", {}, "poptorch"), ...sections.map(link), themeButton());
  document.querySelector("main").append(
    element("h1", {}, about.title),
    element(
      "dl",
      {},
      facts.map(([name, text]) => element("div", {}, element("dt", {}, name), element("dd", {}, text))),
    ),
    element("div", { class: "cards" }, page.cards),
    ...sections,
    element("footer", {}, page.footer),
  );
  repaint();
}

main();
