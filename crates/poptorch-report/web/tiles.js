// The map of the tiles: a square for each, shaded by how full it is at its peak.

const TILE_SHADES = 32;
const MAP = { gap: 16, caption: 22 };

/** Gives the colour that is some share of the way between two of the style sheet's. */
function ramp(...ends) {
  const [from, to] = ends.map((name) =>
    color(name)
      .match(/[\d.]+/g)
      .map(Number),
  );
  const mixed = (share) => `rgb(${from.map((value, at) => value + (to[at] - value) * share)})`;
  const shades = Array.from({ length: TILE_SHADES + 1 }, (_, at) => mixed(at / TILE_SHADES));
  return (share) => shades[Math.round(TILE_SHADES * share)];
}

/** `choose` is told of each tile that the cursor comes to. */
function tileMap({ ipus, tilesPerIpu, tileBytes, room, worstTile }, describe, choose) {
  // The shapes are such that 1,472 tiles make full lines.
  const columns = Math.ceil(Math.sqrt(tilesPerIpu * (ipus === 1 ? 5.75 : ipus === 2 ? 2.78 : 1.43)));
  const lines = Math.ceil(tilesPerIpu / columns);
  const fullest = Array.from({ length: ipus }, (_, ipu) =>
    most(tileBytes.slice(ipu * tilesPerIpu, (ipu + 1) * tilesPerIpu)),
  );
  let [cursor, abreast, side, pitch] = [worstTile, 1, 1, [1, 1]];

  function height(width) {
    abreast = clamp(Math.floor(width / 260), 1, Math.min(ipus, 4));
    side = clamp(Math.floor((width - MAP.gap * (abreast - 1)) / abreast / columns), 1, 28);
    pitch = [(width + MAP.gap) / abreast, lines * side + MAP.caption + 6].map(Math.floor);
    return Math.ceil(ipus / abreast) * pitch[1];
  }

  function corner(tile) {
    const [ipu, own] = [Math.floor(tile / tilesPerIpu), tile % tilesPerIpu];
    const [x, y] = [(ipu % abreast) * pitch[0], Math.floor(ipu / abreast) * pitch[1] + MAP.caption];
    return [x + (own % columns) * side, y + Math.floor(own / columns) * side];
  }

  function paint(pen) {
    const [within, over] = [ramp("empty-tile", "full-tile"), ramp("just-over", "bad")];
    const size = Math.floor(side) - (side > 3 ? 1 : 0);
    tileBytes.forEach((held, tile) => {
      pen.fillStyle = held > room ? over((held - room) / (tileBytes[worstTile] - room)) : within(held / room);
      pen.fillRect(...corner(tile), size, size);
    });
    fullest.forEach((held, ipu) => {
      const [x, y] = corner(ipu * tilesPerIpu);
      write(pen, `IPU ${ipu}: fullest tile ${percent(held / room)}`, x, y - 11, "left", held > room ? "bad" : "text");
    });
    const [x, y] = corner(cursor);
    for (const [shade, lineWidth] of [
      ["card", 4],
      ["text", 2],
    ]) {
      Object.assign(pen, { strokeStyle: color(shade), lineWidth });
      pen.strokeRect(x - 1, y - 1, size + 2, size + 2);
    }
  }

  function moveTo(tile) {
    cursor = clamp(tile, 0, tileBytes.length - 1);
    choose(cursor);
  }

  function point(x, y) {
    const ipu = Math.floor(y / pitch[1]) * abreast + Math.floor(x / pitch[0]);
    const [column, line] = [x % pitch[0], (y % pitch[1]) - MAP.caption].map((offset) => Math.floor(offset / side));
    const own = line * columns + column;
    if (ipu < ipus && line >= 0 && column < columns && own < tilesPerIpu) moveTo(ipu * tilesPerIpu + own);
  }

  function press({ key }) {
    const move = ARROWS[key]
      ? ARROWS[key][0] + ARROWS[key][1] * columns
      : { PageUp: -tilesPerIpu, PageDown: tilesPerIpu }[key];
    if (move || key === "Home") moveTo(move ? cursor + move : worstTile);
    return Boolean(move) || key === "Home";
  }

  const label = "Map of the tiles. The arrows choose a tile, Page Up and Page Down an IPU, and Home the fullest tile.";
  const { node, canvas, draw } = drawing({ label, height, paint, point, press, describe: () => describe(cursor) });
  canvas.addEventListener("pointerleave", () => {
    if (document.activeElement !== canvas) moveTo(worstTile);
    draw();
  });
  return node;
}
