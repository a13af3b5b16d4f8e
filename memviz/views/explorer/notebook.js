// What only a notebook has: a kernel that may not answer, controls, and shortcuts of its own.

const DOUBTS = {
  gone: "The kernel has stopped or restarted, so this no longer follows the controls. Run the cell again.",
  away: "The kernel cannot be reached, so this may not match the controls.",
  typing: "A typed value is not taken yet. Press Enter.",
  busy: "The kernel is busy, so this may not match the controls yet.",
};
// Every move of a slider makes the kernel busy, so that shows only after so many milliseconds.
const [PATIENCE, STILL_BUSY] = [250, Symbol()];
const ENDINGS = ["dead", "restarting", "autorestarting", "terminating"];
const EDITING_KEYS = /^([acvxyz]|Arrow.*|Backspace|Delete|Home|End)$/;

/** JupyterLab would take keys such as `d d` for its own. It keeps Ctrl+S, Shift+Enter and Esc. */
function isOurs({ target, key, ctrlKey, metaKey, altKey, shiftKey }) {
  if (key === "Escape") return target.matches("[data-zoomed]");
  if (ctrlKey || metaKey || altKey) return target.matches("input") && EDITING_KEYS.test(key);
  return !(shiftKey && key === "Enter");
}

/** Greys the figures, and says why, whenever they may not be those of the controls. */
class Doubt {
  constructor(model, element) {
    Object.assign(this, { element, kernel: model.widget_manager.kernel, isTyping: false, isGone: false });
    this.notice = add(element, "div", "memviz-doubt", { role: "status" });
    this.show = this.show.bind(this);
    // Front ends other than JupyterLab may not tell of their kernel.
    this.signals = ["statusChanged", "connectionStatusChanged", "disposed"].map((name) => this.kernel?.[name]);
    this.signals.forEach((signal) => signal?.connect(this.show));
    this.show();
  }

  show(_, news) {
    const { kernel } = this;
    const isBusy = kernel?.status === "busy";
    this.isGone ||= ENDINGS.includes(news) || Boolean(kernel?.isDisposed) || kernel?.status === "dead";
    const causes = {
      gone: this.isGone,
      away: (kernel?.connectionStatus ?? "connected") !== "connected",
      typing: this.isTyping,
      busy: isBusy && (news === STILL_BUSY || this.wasLongBusy),
    };
    this.wasLongBusy = causes.busy;
    clearTimeout(this.timer);
    if (isBusy && !causes.busy) this.timer = setTimeout(this.show, PATIENCE, null, STILL_BUSY);
    const cause = Object.keys(causes).find((name) => causes[name]) ?? "";
    if (cause !== this.element.dataset.doubt) this.element.dataset.doubt = cause;
    if (cause && this.notice.textContent !== DOUBTS[cause]) this.notice.textContent = DOUBTS[cause];
  }

  noteTyping({ target, type }) {
    if (!target.matches(".memviz-controls input")) return;
    this.isTyping = type === "input";
    this.show();
  }

  end() {
    clearTimeout(this.timer);
    this.signals.forEach((signal) => signal?.disconnect(this.show));
  }
}

async function render({ model: view, el }) {
  const model = await view.widget_manager.get_model(view.get("canvas").replace("IPY_MODEL_", ""));
  const [unmount, doubt, ending] = [mount(model, el), new Doubt(model, el), new AbortController()];
  const within = (type, listener) =>
    window.addEventListener(type, (event) => el.closest(".memviz")?.contains(event.target) && listener(event), {
      capture: true,
      signal: ending.signal,
    });
  const beginGesture = ({ target }) => {
    if (!doubt.isGone && target.closest(".memviz-controls")) model.send({ kind: "gesture" });
  };
  within("keydown", (event) => {
    const isSuppressed = event.target.toggleAttribute("data-lm-suppress-shortcuts", isOurs(event));
    if (isSuppressed) return;
    event.stopPropagation = () => {}; // ipywidgets' fields would stop every key
    if (event.key === "Escape") el.closest(".jp-Cell")?.focus({ preventScroll: true });
  });
  // A key's message follows its change, which would otherwise have to wait for the kernel's answer.
  for (const type of ["keyup", "pointerdown"]) within(type, beginGesture);
  for (const type of ["input", "change", "focusout"]) within(type, (event) => doubt.noteTyping(event));
  model.send({ kind: "shown" });
  return () => {
    ending.abort();
    doubt.end();
    unmount();
  };
}

export default { render };
