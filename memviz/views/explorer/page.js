// The saved page. It follows canvas.js, and stands in for the kernel with frames made beforehand.

const content = JSON.parse(document.getElementById("content").textContent);
const { budget, caption, strategy } = document.getElementById("controls").elements;
const ON_THE_SLIDER = "the slider's plan";

function bytesOf(base64) {
  const letters = atob(base64);
  const bytes = new Uint8Array(letters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = letters.charCodeAt(at);
  return bytes;
}

async function unzip(base64) {
  const stream = new Blob([bytesOf(base64)]).stream().pipeThrough(new DecompressionStream("gzip"));
  const { names, drawing, ...rest } = await new Response(stream).json();
  drawing.columns.data = bytesOf(drawing.columns.data);
  return { names, frame: drawing, ...rest };
}

const model = {
  values: { look: content.look },
  listeners: {},
  get: (name) => model.values[name],
  on: (event, listener) => (model.listeners[event] = listener),
  set(name, value) {
    const isOtherView = name === "look" && value.view !== model.values.look.view;
    model.values[name] = value;
    model.listeners[`change:${name}`]?.();
    if (isOtherView) choose();
  },
  save_changes() {},
  send({ kind, row }) {
    if (kind !== "point") return;
    const distances = content.points.map((point) => Math.abs((point.row ?? Infinity) - row));
    [budget.value, strategy.value] = [distances.indexOf(Math.min(...distances)), ON_THE_SLIDER];
    choose();
  },
};

async function show(packed) {
  show.latest = packed;
  const { names, frame, kept, why } = await unzip(packed);
  if (show.latest !== packed) return;
  model.values.names = names;
  model.set("frame", frame);
  setMarkup(document.getElementById("why"), why);
  const column = [...document.querySelectorAll("thead th")].findIndex((th) => th.textContent === "Kept");
  const { rows } = document.querySelector("tbody");
  kept?.forEach((bytes, at) => (rows[at].cells[column].textContent = formatSize(bytes)));
}

function choose() {
  const point = content.strategies[strategy.value] ?? content.points[budget.valueAsNumber];
  caption.value = point.caption;
  budget.classList.toggle("off", strategy.value !== ON_THE_SLIDER);
  return show(point.frames[model.values.look.view] ?? point.frames.stack);
}

const darkness = matchMedia("(prefers-color-scheme: dark)");
(darkness.onchange = () => (document.body.dataset.jpThemeLight = !darkness.matches))();
for (const name of [ON_THE_SLIDER, ...Object.keys(content.strategies)]) strategy.add(new Option(name));
budget.max = content.points.length - 1;
budget.value = content.points.findIndex((point) => point.name === "as saved");
budget.oninput = () => {
  strategy.value = ON_THE_SLIDER;
  choose();
};
strategy.onchange = choose;
budget.form.hidden = !Object.keys(content.strategies).length;
await choose();
mount(model, document.getElementById("timeline"));
