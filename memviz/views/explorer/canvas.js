// The timeline as a widget: hovering, zooming, searching and the keyboard. It follows paint.js.

const HEIGHT = 340;
const FEWEST_STEPS = 8;
// Shares of the whole, so that the window stays put when a plan changes the number of steps.
const WHOLE = { left: 0, right: 1, bottom: 0, top: 1 };
const [KEPT, RECOMPUTED, SHORT_LIVED] = [0, 1, 3];
const GESTURES = "Ctrl+scroll zooms (with Shift, memory), drag pans, Esc resets.";
const KEYS = "Arrows pan and choose a tensor, Enter keeps or drops it, + and - zoom, 0 shows all.";

function unpack({ layout, data: { buffer, byteOffset } }) {
  const columns = {};
  for (const [name, kind, length] of layout) {
    const Column = { i1: Int8Array, i2: Int16Array, i4: Int32Array, f8: Float64Array }[kind];
    columns[name] = new Column(buffer.slice(byteOffset, (byteOffset += length * Column.BYTES_PER_ELEMENT)));
  }
  return columns;
}

function add(parent, tag, className, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), { className }, properties));
}

/** Replaces only the nodes that differ, since laying out the rest again would slow the sliders. */
function setMarkup(element, markup = "") {
  if (element.markup === markup) return;
  element.markup = markup;
  const patch = (old, fresh) => {
    const children = [...fresh.childNodes];
    if (old.childNodes.length !== children.length) return old.replaceChildren(...children);
    [...old.childNodes].forEach((child, at) => {
      if (child.isEqualNode(children[at])) return;
      if (child.cloneNode().isEqualNode(children[at].cloneNode())) patch(child, children[at]);
      else child.replaceWith(children[at]);
    });
  };
  patch(element, Object.assign(element.cloneNode(), { innerHTML: markup }));
}

function readTheme(element) {
  const style = getComputedStyle(element);
  const names = ["ink", "muted", "faint", "rule", "ghost", "paper", "pinned", "good", "bad", "kept"];
  const colours = names.map((name) => [name, style.getPropertyValue(`--mv-${name}`).trim()]);
  return { ...Object.fromEntries(colours), font: style.fontFamily };
}

class TimelineView {
  constructor(model, element) {
    Object.assign(this, { model, element });
    this.selected = -1;
    this.build();
    this.listen();
    this.receive();
    this.draw();
  }

  /** The view, the window and whether it is fitted. Python keeps them, for what it saves. */
  get look() {
    return this.model.get("look");
  }

  set look(changes) {
    this.model.set("look", { ...this.look, ...changes });
    this.model.save_changes();
  }

  get isZoomed() {
    return Object.entries(WHOLE).some(([edge, share]) => this.look[edge] !== share);
  }

  build() {
    this.element.classList.add("memviz-timeline");
    this.above = add(this.element, "div", "memviz-above");
    const columns = add(this.element, "div", "memviz-columns");
    const main = add(columns, "div", "memviz-main");
    const side = add(columns, "div", "memviz-side");
    const plans = add(side, "div", "memviz-plans");
    [this.chart, this.marks] = [add(plans, "div", ""), add(plans, "div", "memviz-marks")];
    this.beside = add(side, "div", "");
    const bar = add(main, "div", "memviz-bar");
    const button = (textContent, title, changes) =>
      add(bar, "button", "memviz-tool", { textContent, title, onclick: () => (this.look = changes()) });
    this.buttons = {
      stack: button("Lifetimes", "Every tensor, stacked up to the memory curve", () => ({ view: "stack" })),
      pool: button("Pool", "The allocator's blocks over time; grey is idle", () => ({ view: "pool" })),
      fitted: button("Fit to plan", "Scale to this plan alone", () => ({ fitted: !this.look.fitted })),
    };
    this.search = add(bar, "input", "memviz-search", { type: "search", placeholder: "Find a layer" });
    this.search.ariaLabel = "Find a layer";
    this.found = add(bar, "span", "memviz-found");
    this.legend = add(bar, "span", "memviz-legend");
    const stage = add(main, "div", "memviz-stage");
    this.canvas = add(stage, "canvas", "", { tabIndex: 0, role: "application" });
    this.canvas.style.height = `${HEIGHT}px`;
    this.tip = add(stage, "div", "memviz-tip", { hidden: true, role: "status" });
    this.hint = add(main, "div", "memviz-hint");
  }

  listen() {
    const { canvas } = this;
    canvas.onpointerdown = (event) => {
      this.grip = { x: event.offsetX, y: event.offsetY, look: this.look, moved: false };
      // Or JupyterLab would focus the cell, and take the keys that follow as its own commands.
      event.preventDefault();
      canvas.focus({ preventScroll: true });
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointerenter = canvas.onfocus = this.search.onfocus = () => this.askForDetails();
    canvas.onpointermove = (event) => (this.grip ? this.drag(event) : this.hover(event));
    canvas.onpointerup = (event) => {
      if (event.button === 0 && this.grip && !this.grip.moved) this.toggle(this.entryAt(event));
      this.grip = null;
    };
    canvas.onpointerleave = canvas.onblur = () => this.select(-1);
    canvas.onkeydown = (event) => this.press(event);
    canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    this.search.oninput = () => {
      this.match();
      this.draw();
    };
    this.search.addEventListener("keydown", (event) => {
      if (event.key === "Enter") this.nextMatch();
      if (event.key === "Escape") this.look = WHOLE;
    });
    this.chart.addEventListener("click", ({ target }) => {
      const row = target.closest("[data-point]")?.dataset.point;
      if (row) this.model.send({ kind: "point", row: Number(row) });
    });
  }

  receive() {
    const frame = { ...this.model.get("steady"), ...this.model.get("frame") };
    [this.names, this.frame] = [this.model.get("names"), { ...frame, ...unpack(frame.columns) }];
    for (const part of ["above", "chart", "marks", "beside"]) setMarkup(this[part], frame[part]);
    this.hasAsked = false;
    if (this.search.value || this.canvas.matches(":hover, :focus")) this.askForDetails();
    this.buttons.fitted.hidden = !this.frame.plain;
    this.buttons.pool.hidden = !(this.frame.hasPool || this.frame.getsPool);
    const click = this.frame.editable ? ", click to keep or drop" : "";
    this.hint.textContent = `Hover for details${click}. ${GESTURES}`;
    this.select(-1);
    this.match();
    // At once, since a slider sends its next value only when the last is answered.
    if (this.width) this.paintNow();
  }

  askForDetails() {
    if (this.frame.preview && !this.hasAsked) this.model.send({ kind: "details" });
    this.hasAsked = true;
  }

  draw() {
    this.pending ??= requestAnimationFrame(() => {
      this.pending = null;
      // Read only here, since reading them after a change makes the browser lay out the page.
      [this.width, this.theme] = [this.canvas.clientWidth, readTheme(this.element)];
      if (this.width) this.paintNow();
    });
  }

  paintNow() {
    const { frame, look, theme } = this;
    const view = frame.preview || !frame.hasPool ? "stack" : look.view;
    const ceiling = frame.ceilings[view][Number(look.fitted)];
    const colours = frame.roleKeys.map((key, at) => (at === KEPT && theme.kept) || key.colour);
    this.painted = paint(this.canvas, {
      ...{ frame, view, theme, colours, selected: this.selected, matches: this.matches },
      ...{ width: this.width, height: HEIGHT, ratio: Math.min(devicePixelRatio, 2) },
      ...{ bottom: look.bottom * ceiling, top: look.top * ceiling },
      window: { from: look.left * frame.steps, to: look.right * frame.steps },
    });
    this.showLegend(colours, view, theme);
    for (const [name, button] of Object.entries(this.buttons)) {
      button.ariaPressed = String(name === "fitted" ? look.fitted : name === view);
    }
    this.canvas.ariaLabel = `Memory over the step, peak ${formatSize(frame.peak)}. ${KEYS}`;
    this.canvas.toggleAttribute("data-zoomed", this.isZoomed);
    Object.assign(this.canvas.dataset, { peak: frame.peak, window: `${look.left} ${look.right}` });
  }

  showLegend(colours, view, theme) {
    const keys = this.frame.legend.map((role) => [this.frame.roleKeys[role].label, colours[role]]);
    if (view === "pool" || this.frame.plain) keys.push([view === "pool" ? "idle" : "no plan", theme.ghost]);
    if (this.frame.pinned && view !== "pool") keys.push([this.frame.pinnedLabel, theme.pinned]);
    if (this.legendKeys === String(keys)) return;
    this.legendKeys = String(keys);
    this.legend.replaceChildren();
    for (const [textContent, colour] of keys) {
      add(this.legend, "span", "", { textContent }).style.setProperty("--swatch", colour);
    }
  }

  entryAt({ offsetX, offsetY }) {
    if (!this.painted || this.frame.preview) return -1;
    const { owners, columns, rows, area } = this.painted;
    const x = Math.floor(((offsetX - area.left) / area.width) * columns);
    const y = Math.floor(((offsetY - area.top) / area.height) * rows);
    return x < 0 || x >= columns || y < 0 || y >= rows ? -1 : owners[x * rows + y];
  }

  hover(event) {
    this.select(this.entryAt(event), event.offsetX, event.offsetY);
  }

  select(entry, x, y = MARGIN.top) {
    this.tip.hidden = entry < 0;
    if (entry !== this.selected) {
      this.selected = entry;
      this.draw();
    }
    if (entry < 0) return;
    x ??= this.canvas.clientWidth / 2;
    this.tip.replaceChildren();
    this.describe(entry).forEach((textContent) => add(this.tip, "div", "", { textContent }));
    const [width, height] = [this.tip.offsetWidth, this.tip.offsetHeight];
    const left = x + 14 + width > this.canvas.clientWidth ? x - 14 - width : x + 14;
    this.tip.style.translate = `${Math.max(left, 0)}px ${Math.max(y - height - 8, 0)}px`;
  }

  describe(entry) {
    const { frame, names } = this;
    const [role, reader] = [frame.roles[entry], frame.readers[entry]];
    const step = `${frame.again[reader] ? "recomputing " : ""}${names.steps[frame.stepNames[reader]]}`;
    return [
      names.buffers[frame.names[entry]],
      [frame.typeTexts[frame.types[entry]], formatSize(frame.bytes[entry])].filter(Boolean).join(", "),
      `steps ${frame.starts[entry]} to ${frame.ends[entry] - 1}`,
      `${frame.roleKeys[role].label}: ${frame.reasonTexts[frame.reasons[entry]].replace("{}", () => step)}`,
      this.canToggle(entry) ? `Click to ${role === KEPT ? "drop and recompute" : "keep"} it` : "",
    ];
  }

  canToggle(entry) {
    return this.frame.editable && [KEPT, RECOMPUTED, SHORT_LIVED].includes(this.frame.roles[entry]);
  }

  toggle(entry) {
    const { roles, starts, stepNames } = this.frame;
    if (!this.canToggle(entry)) return;
    this.model.send({ kind: "toggle", layer: stepNames[starts[entry]], keep: roles[entry] !== KEPT });
  }

  match() {
    const query = this.frame.preview ? "" : this.search.value.trim().toLowerCase();
    const hits = query && this.names.buffers.map((name) => name.toLowerCase().includes(query));
    this.matches = query ? Uint8Array.from(this.frame.names, (name) => hits[name]) : null;
    this.found.textContent = query ? `${this.matches.reduce((a, b) => a + b, 0)} found` : "";
  }

  nextMatch() {
    const after = this.matches?.indexOf(1, this.selected + 1) ?? -1;
    const entry = after >= 0 ? after : (this.matches?.indexOf(1) ?? -1);
    if (entry < 0) return;
    const { starts, ends, steps } = this.frame;
    const margin = Math.max((ends[entry] - starts[entry]) / 4, 20);
    const [left, right] = [(starts[entry] - margin) / steps, (ends[entry] + margin) / steps];
    this.setZoom({ ...WHOLE, left, right });
    this.select(entry);
  }

  setZoom({ left, right, bottom, top }) {
    const clamp = (low, high, least) => {
      const span = Math.min(Math.max(high - low, least), 1);
      const start = Math.min(Math.max((low + high - span) / 2, 0), 1 - span);
      return [start, start + span];
    };
    [left, right] = clamp(left, right, FEWEST_STEPS / this.frame.steps);
    [bottom, top] = clamp(bottom, top, 1e-4);
    this.look = { left, right, bottom, top };
  }

  scale(low, high, about, factor) {
    const { look } = this;
    const pivot = look[low] + about * (look[high] - look[low]);
    const moved = (edge) => pivot + (look[edge] - pivot) * factor;
    this.setZoom({ ...look, [low]: moved(low), [high]: moved(high) });
  }

  pan({ left, right, bottom, top }, across, up) {
    const [dx, dy] = [across * (right - left), up * (top - bottom)];
    this.setZoom({ left: left + dx, right: right + dx, bottom: bottom + dy, top: top + dy });
  }

  wheel(event) {
    // A bare wheel belongs to the notebook, which must still scroll past the timeline.
    if (!(event.ctrlKey || event.metaKey) || !this.painted) return;
    event.preventDefault();
    const { area } = this.painted;
    const factor = Math.exp((event.deltaY || event.deltaX) / 400);
    if (event.shiftKey) this.scale("bottom", "top", 1 - (event.offsetY - area.top) / area.height, factor);
    else this.scale("left", "right", (event.offsetX - area.left) / area.width, factor);
  }

  drag({ offsetX, offsetY }) {
    const [dx, dy] = [offsetX - this.grip.x, offsetY - this.grip.y];
    this.grip.moved ||= Math.hypot(dx, dy) > 3;
    if (!this.grip.moved) return;
    this.select(-1);
    this.pan(this.grip.look, -dx / this.painted.area.width, dy / this.painted.area.height);
  }

  /** The next tensor up or down the middle column. */
  climb(direction) {
    if (this.frame.preview) return;
    const { owners, columns, rows } = this.painted;
    const column = Array.from({ length: rows }, (_, y) => owners[(columns >> 1) * rows + rows - 1 - y]);
    const visible = [...new Set(column)].filter((entry) => entry >= 0);
    const next = Math.min(Math.max(visible.indexOf(this.selected) + direction, 0), visible.length - 1);
    this.select(visible[next] ?? -1);
  }

  press(event) {
    const showAll = () => this.setZoom(WHOLE);
    const zoomIn = () => this.scale("left", "right", 0.5, 0.5);
    const action = {
      ArrowLeft: () => this.pan(this.look, -0.2, 0),
      ArrowRight: () => this.pan(this.look, 0.2, 0),
      ArrowUp: () => this.climb(1),
      ArrowDown: () => this.climb(-1),
      Enter: () => this.toggle(this.selected),
      "+": zoomIn,
      "=": zoomIn,
      "-": () => this.scale("left", "right", 0.5, 2),
      0: showAll,
      Escape: this.isZoomed && showAll, // or else it is the notebook's
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || (event.shiftKey && event.key === "Enter")) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  }
}

/** Returns a function that takes it down again. */
function mount(model, element) {
  const timeline = new TimelineView(model, element);
  const [receive, draw] = [() => timeline.receive(), () => timeline.draw()];
  const listeners = Object.entries({ "change:frame": receive, "change:steady": receive, "change:look": draw });
  listeners.forEach((each) => model.on(...each));
  const watchers = [new ResizeObserver(draw), new MutationObserver(draw)];
  watchers[0].observe(element);
  watchers[1].observe(document.body, { attributes: true, childList: true }); // a change of theme
  return () => {
    watchers.forEach((watcher) => watcher.disconnect());
    listeners.forEach((each) => model.off(...each));
  };
}
