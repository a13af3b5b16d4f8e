// Painting one frame of the timeline. A scene is the frame, the window onto it, and the theme.

const MARGIN = { left: 58, right: 8, top: 36, bottom: 34 };
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

function unitOf(bytes) {
  const power = Math.min(Math.max(Math.floor(Math.log2(Math.abs(bytes) || 1) / 10), 0), 5);
  return [UNITS[power], 1024 ** power];
}

// A half goes to the even digit, as in Python, so that a size reads the same everywhere.
const DECIMALS = [0, 1, 2].map(
  (digits) =>
    new Intl.NumberFormat("en-US", {
      minimumFractionDigits: digits,
      maximumFractionDigits: digits,
      roundingMode: "halfEven",
      useGrouping: false,
    }),
);

function formatSize(bytes) {
  const [unit, scale] = unitOf(bytes);
  const value = bytes / scale;
  return `${DECIMALS[scale === 1 ? 0 : value < 100 ? 2 : 1].format(value)} ${unit}`;
}

function ticks(low, high, count, finest = 0) {
  const rough = (high - low) / count;
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((m) => m * decade >= rough) * decade, finest);
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step) - first + 1;
  return Array.from({ length }, (_, n) => +((first + n) * step).toPrecision(12));
}

function packed(colour, lighten = 0) {
  const channels = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
  const [r, g, b] = channels.map((value) => Math.round(value + (255 - value) * lighten));
  return ((255 << 24) | (b << 16) | (g << 8) | r) >>> 0;
}

/** The fullest step within each column of pixels, so that zooming out never hides a peak. */
function columnSteps(scene, columns, curve) {
  const [from, to] = [scene.window.from, scene.window.to].map((at) => (at * curve.length) / scene.frame.steps);
  const steps = new Int32Array(columns);
  for (let column = 0; column < columns; column++) {
    const first = Math.floor(from + ((to - from) * column) / columns);
    const end = Math.floor(from + ((to - from) * (column + 1)) / columns);
    let best = first;
    for (let step = first + 1; step < end; step++) if (curve[step] > curve[best]) best = step;
    steps[column] = best;
  }
  return steps;
}

function firstAtLeast(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** For a tensor, the colours of its body and of its upper edge. */
function palette(scene, rows) {
  const { roles, bytes, preview } = scene.frame;
  const shades = [0, 0.16, 0.4, 0.6].map((by) => scene.colours.map((each) => packed(each, by)));
  const [edge, lit] = shades.slice(2);
  const outlined = preview ? Infinity : (3 * scene.ratio * (scene.top - scene.bottom)) / rows;
  return (entry) => {
    const body = entry === scene.selected ? lit : shades[preview ? 0 : entry & 1];
    const faded = scene.matches && !scene.matches[entry];
    return [body, bytes[entry] > outlined && body !== lit ? edge : body].map((shade) =>
      faded ? (shade[roles[entry]] & 0x00ffffff) | 0x30000000 : shade[roles[entry]] | 0,
    );
  };
}

/** The image, with a column in each of its rows, and which tensor each pixel shows, or -1. */
function rasterize(scene, columns, rows) {
  const { starts, ends, bytes, floors, curve } = scene.frame;
  const [steps, coloursOf] = [columnSteps(scene, columns, curve), palette(scene, rows)];
  const [image, owners] = [new ImageData(rows, columns), new Int32Array(columns * rows).fill(-1)];
  const [pixels, stacked] = [new Int32Array(image.data.buffer), new Float64Array(columns)];
  const [scale, bottom] = [rows / (scene.top - scene.bottom), scene.bottom];
  const row = (height) => (height <= 0 ? 0 : height >= rows ? rows : (height + 0.5) | 0);
  const inPool = scene.view === "pool";
  const invisible = 0.5 / scale / starts.length; // all of those together are under half a pixel
  for (let entry = 0; entry < starts.length; entry++) {
    const size = bytes[entry];
    if (size < invisible) continue;
    const [body, edge] = coloursOf(entry);
    const end = firstAtLeast(steps, ends[entry]);
    for (let x = firstAtLeast(steps, starts[entry]); x < end; x++) {
      const floor = (inPool ? floors[entry] : stacked[x]) - bottom;
      stacked[x] += size;
      const first = (x + 1) * rows - row((floor + size) * scale);
      for (let at = (x + 1) * rows - row(floor * scale) - 1; at >= first; at--) {
        owners[at] = entry;
        pixels[at] = at === first ? edge : body;
      }
    }
  }
  return { image, owners, columns, rows };
}

function paint(canvas, scene) {
  const { frame, theme, ratio, width, height } = scene;
  [canvas.width, canvas.height] = [Math.round(width * ratio), Math.round(height * ratio)];
  const pen = canvas.getContext("2d");
  const area = {
    left: MARGIN.left,
    top: MARGIN.top,
    width: Math.max(width - MARGIN.left - MARGIN.right, 1),
    height: height - MARGIN.top - MARGIN.bottom,
  };
  const { from, to } = scene.window;
  const x = (step) => area.left + ((step - from) / (to - from)) * area.width;
  const y = (size) => area.top + ((scene.top - size) / (scene.top - scene.bottom)) * area.height;
  const line = (x0, y0, x1, y1, colour, dash = []) => {
    pen.strokeStyle = colour;
    pen.setLineDash(dash);
    pen.beginPath();
    pen.moveTo(x0, y0);
    pen.lineTo(x1, y1);
    pen.stroke();
  };
  const text = (words, x0, y0, colour, align) => {
    Object.assign(pen, { fillStyle: colour, textAlign: align });
    pen.fillText(words, x0, y0);
  };
  const trace = (curve) => {
    const steps = columnSteps(scene, Math.ceil(area.width), curve);
    pen.beginPath();
    pen.moveTo(area.left, y(0));
    steps.forEach((step, column) => pen.lineTo(area.left + column, y(curve[step])));
    pen.lineTo(area.left + area.width, y(0));
  };
  const right = area.left + area.width;
  const floor = area.top + area.height;

  function axes() {
    const [unit, scale] = unitOf(scene.top / 2);
    for (const tick of ticks(scene.bottom / scale, scene.top / scale, 5)) {
      line(area.left, y(tick * scale), right, y(tick * scale), theme.faint);
      text(tick.toLocaleString("en"), area.left - 6, y(tick * scale), theme.muted, "right");
    }
    for (const tick of ticks(from, to, Math.max(area.width / 110, 2), 1)) {
      text(tick.toLocaleString("en"), Math.min(x(tick), right - 8), floor + 10, theme.muted, "center");
    }
    text(frame.stepLabel, area.left + area.width / 2, floor + 26, theme.muted, "center");
    pen.save();
    pen.rotate(-Math.PI / 2);
    text(`${frame.heading} memory (${unit})`, -area.top - area.height / 2, 8, theme.muted, "center");
    pen.restore();
  }

  function bands(all, middle, colour) {
    for (const band of all) {
      const [start, end] = [Math.max(x(band.start), area.left), Math.min(x(band.end), right)];
      if (end <= start) continue;
      line(start + 1.5, middle + 8, end - 1.5, middle + 8, theme.rule);
      if (start > area.left) line(start, area.top, start, floor, theme.faint);
      if (pen.measureText(band.label).width < end - start - 2) {
        text(band.label, (start + end) / 2, middle, colour, "center");
      }
    }
  }

  function eachBlock(draw) {
    frame.blockFloors.forEach((bottom, at) => {
      draw(x(frame.blockStarts[at]), y(bottom), x(frame.blockEnds[at]), y(bottom + frame.blockBytes[at]));
    });
  }

  function level(size, words, colour, dash, align, other) {
    const arrow = size > scene.top ? "↑ " : size < scene.bottom ? "↓ " : "";
    if (!arrow) line(area.left, y(size), right, y(size), colour, dash);
    const isCrossed = other > size && y(size) - y(other) < 16;
    const at = Math.min(Math.max(y(size) + (isCrossed ? 9 : -8), area.top + 8), floor - 8);
    const label = arrow + words;
    const anchor = { left: area.left + 5, right: right - 5 }[align];
    Object.assign(pen, { strokeStyle: theme.paper, lineWidth: 3, lineJoin: "round", textAlign: align });
    pen.setLineDash([]);
    pen.strokeText(label, anchor, at);
    pen.lineWidth = 1;
    text(label, anchor, at, colour, align);
  }

  pen.scale(ratio, ratio);
  Object.assign(pen, { font: `11px ${theme.font}`, textBaseline: "middle" });
  axes();
  bands(frame.phases, 8, theme.ink);
  bands(frame.stages, 25, theme.muted);
  const failed = x(frame.failures.at(-1) + 0.5);
  if (area.left <= failed && failed <= right) text("out of memory", failed, 28, theme.bad, "right");
  pen.beginPath();
  pen.rect(area.left, area.top, area.width, area.height);
  pen.clip();

  pen.fillStyle = theme.ghost;
  if (scene.view === "pool") {
    pen.beginPath();
    eachBlock((x0, y0, x1, y1) => pen.rect(x0, y0, x1 - x0, y1 - y0));
    pen.fill();
  } else if (frame.plain) {
    trace(frame.plain);
    pen.fill();
  }
  const raster = rasterize(scene, Math.ceil(area.width * ratio), Math.ceil(area.height * ratio));
  const layer = new OffscreenCanvas(raster.rows, raster.columns);
  layer.getContext("2d").putImageData(raster.image, 0, 0);
  pen.save();
  pen.transform(0, 1, 1, 0, area.left, area.top);
  pen.drawImage(layer, 0, 0, raster.rows / ratio, raster.columns / ratio);
  pen.restore();
  if (scene.view === "pool") {
    eachBlock((x0, y0, x1, y1) => y0 - y1 > 3 && line(x0, y0, x1, y0, theme.paper));
  }
  if (frame.pinned && scene.view !== "pool") {
    trace(frame.pinned);
    pen.strokeStyle = theme.pinned;
    pen.stroke();
  }

  for (const step of frame.failures) line(x(step + 0.5), area.top, x(step + 0.5), floor, theme.bad, [4, 2]);
  line(x(frame.peakStep + 0.5), y(frame.peak), x(frame.peakStep + 0.5), floor, theme.ink, [1, 3]);
  if (frame.room !== null) {
    const colour = frame.fits === null ? theme.muted : frame.fits ? theme.good : theme.bad;
    level(frame.room, frame.roomLabel, colour, [], "left", frame.peak);
  }
  level(frame.peak, `${frame.peakLabel} ${formatSize(frame.peak)}`, theme.ink, [5, 3], "right", frame.room);
  return { ...raster, area };
}
