// The saved page. It follows canvas.js, and stands in for the kernel with frames made beforehand.

const content = JSON.parse(document.getElementById("content").textContent);
const { budget, caption, strategy } = document.getElementById("controls").elements;
const FRONTIER = "along the frontier";

function bytesOf(base64) {
  const letters = atob(base64);
  const bytes = new Uint8Array(letters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = letters.charCodeAt(at);
  return bytes;
}

async function unzip(base64) {
  const stream = new Blob([bytesOf(base64)]).stream().pipeThrough(new DecompressionStream("gzip"));
  const { names, drawing, kept } = await new Response(stream).json();
  drawing.columns.data = bytesOf(drawing.columns.data);
  return { names, frame: drawing, kept };
}

const model = {
  values: { look: content.look },
  listeners: {},
  get: (name) => model.values[name],
  on: (event, listener) => (model.listeners[event] = listener),
  set(name, value) {
    model.values[name] = value;
    model.listeners[`change:${name}`]?.();
  },
  save_changes() {},
  send({ kind, row }) {
    const distances = content.points.map((point) => Math.abs(point.row - row));
    if (kind === "point") choosePoint(distances.indexOf(Math.min(...distances)));
  },
};

async function show(packed) {
  show.latest = packed;
  const { names, frame, kept } = await unzip(packed);
  if (show.latest !== packed) return;
  model.values.names = names;
  model.set("frame", frame);
  const column = [...document.querySelectorAll("thead th")].findIndex((th) => th.textContent === "Kept");
  const { rows } = document.querySelector("tbody");
  kept?.forEach((bytes, at) => (rows[at].cells[column].textContent = formatSize(bytes)));
}

function choosePoint(at) {
  [budget.value, strategy.value] = [at, FRONTIER];
  caption.value = formatSize(content.points[at].peak);
  show(content.points[at].frame);
}

function chooseStrategy() {
  if (strategy.value === FRONTIER) return choosePoint(budget.valueAsNumber);
  caption.value = "off the frontier";
  return show(content.strategies[strategy.value]);
}

const darkness = matchMedia("(prefers-color-scheme: dark)");
(darkness.onchange = () => (document.body.dataset.jpThemeLight = !darkness.matches))();
for (const name of [...Object.keys(content.strategies), FRONTIER]) strategy.add(new Option(name));
strategy.value = "as saved";
Object.assign(budget, { max: content.points.length - 1, value: 0 });
budget.oninput = () => choosePoint(budget.valueAsNumber);
strategy.onchange = chooseStrategy;
budget.form.hidden = !content.points.length;
await chooseStrategy();
render({ model, el: document.getElementById("timeline") });
