// A drawing that follows the page's width and theme, and that the pointer and the keyboard can explore.

const drawings = new Set();
const palette = new Map();
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** The present value of a colour of the style sheet. */
function color(name) {
  if (!palette.has(name)) {
    const probe = document.body.appendChild(element("i", { style: `color: var(--${name})` }));
    palette.set(name, getComputedStyle(probe).color);
    probe.remove();
  }
  return palette.get(name);
}

function repaint() {
  palette.clear();
  drawings.forEach((draw) => draw());
}

/**
 * `height(width)` sizes it and `paint(pen, width, height)` draws it. `point(x, y, event)` and `press(event)` move its
 * cursor; the second returns whether the key meant anything. `describe()` says in words what is under the cursor.
 */
function drawing({ label, height, paint, point, press, describe }) {
  const canvas = element("canvas", { tabindex: 0, role: "application", "aria-label": label });
  const readout = element("p", { class: "readout", "aria-live": "polite" });
  const draw = () => {
    const width = canvas.clientWidth;
    if (!width) return;
    const high = height(width);
    Object.assign(canvas, { width: width * devicePixelRatio, height: high * devicePixelRatio });
    canvas.style.height = `${high}px`;
    const pen = canvas.getContext("2d", { willReadFrequently: true });
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
    paint(pen, width, high);
    readout.textContent = describe();
  };
  for (const kind of ["pointermove", "pointerdown"]) {
    canvas.addEventListener(kind, (event) => {
      point(event.offsetX, event.offsetY, event);
      draw();
    });
  }
  canvas.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !press(event)) return;
    event.preventDefault();
    draw();
  });
  // Drawing sets the height, which may not be done while sizes are being observed.
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(canvas);
  drawings.add(draw);
  return { canvas, draw, node: element("div", {}, canvas, readout) };
}

function write(pen, text, x, y, align = "left", shade = "muted") {
  Object.assign(pen, { textAlign: align, fillStyle: color(shade) });
  pen.fillText(text, x, y);
}

/** Text with a halo, which can be read on top of a curve. */
function callout(pen, text, x, y, align, shade) {
  Object.assign(pen, { textAlign: align, strokeStyle: color("card"), lineWidth: 4, lineJoin: "round" });
  pen.strokeText(text, x, y);
  write(pen, text, x, y, align, shade);
}

function stroke(pen, points, shade, width = 1, dashes = []) {
  Object.assign(pen, { strokeStyle: color(shade), lineWidth: width, lineJoin: "round" });
  pen.setLineDash(dashes);
  pen.beginPath();
  points.forEach(([x, y]) => pen.lineTo(x, y));
  pen.stroke();
  pen.setLineDash([]);
}

function fill(pen, shade, x, y, width, height) {
  pen.fillStyle = color(shade);
  pen.fillRect(x, y, width, height);
}
