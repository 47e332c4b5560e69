// Curves over epochs or steps, with a read-out, a log scale and zoom, for pointer and keyboard.

import { fill, h, patch, svg } from "../dom.js";
import { count, measure } from "../format.js";
import { card, swatch } from "../widgets.js";
import { Frame } from "./frame.js";
import { nearestIndex, thin } from "./scales.js";

const MAX_READOUT_ROWS = 9;
const MAX_DOTS = 30;
const MIN_DRAG_PIXELS = 8;
const READOUT_REACH_PIXELS = 6;
const UNIT_NAMES = { epoch: "Epoch", step: "Step" };

export class LineChart {
  #series = [];
  #zoom = null;
  /** `{x}` in the chart's unit and, if it is the pointer's, `y` in pixels. */
  #cursor = null;
  #dragStart = null;
  #marks = svg("g");
  #legend = h("div.legend");

  /** The page's address remembers the scale, under the chart's `title`. */
  constructor(page, title) {
    const logged = () => page.query.get("log")?.split(",") ?? [];
    this.isLog = logged().includes(title);
    this.frame = new Frame(title, page.signal, () => this.#draw());
    const toggle = () => {
      this.isLog = !this.isLog;
      log.ariaPressed = String(this.isLog);
      const others = logged().filter((name) => name !== title);
      page.remember("log", (this.isLog ? [...others, title] : others).join(","));
      this.#draw();
    };
    const log = h("button.quiet", { "aria-pressed": String(this.isLog), onclick: toggle }, "Log scale");
    this.reset = h("button.quiet", { hidden: true, onclick: () => this.#zoomTo(null) }, "Reset zoom");
    this.element = card(title, this.frame.element, this.#legend, this.reset, this.frame.outliersButton, log);
    this.element.classList.add("chart");
    this.#listen(this.frame.element);
  }

  /** Each series is `{label, color, x, y}`, with `x` rising, and perhaps a `look`: dashed, faint or bold. */
  show(series, { unit, mark, hasLegend, placeholder = "Nothing has been measured yet." }) {
    if (unit !== this.unit) this.#zoom = this.#cursor = null;
    this.#series = series.filter(({ x }) => x.length);
    Object.assign(this, { unit, mark, placeholder });
    const entries = this.#series.map(({ label, color }) => h("span", swatch(color), label));
    patch(this.#legend, hasLegend && entries, entries.length > 0 && h("span", `by ${unit}`));
    this.#draw();
  }

  #isDrawable = (value) => value !== null && (!this.isLog || value > 0);

  #draw() {
    const { frame } = this;
    if (!frame.element.clientWidth) return;
    if (!this.#series.length) return frame.drawMessage(this.placeholder ?? "");
    const first = Math.min(...this.#series.map(({ x }) => x[0]));
    const last = Math.max(...this.#series.map(({ x }) => x.at(-1)));
    if (this.#zoom?.[0] >= last) this.#zoom = null;
    this.reset.hidden = !this.#zoom;
    const [from, to] = (this.span = this.#zoom ?? [first, last]);
    const values = [];
    const spans = this.#series.map(({ x, y }) => {
      let [start, end] = [nearestIndex(x, from), nearestIndex(x, to)];
      if (x[start] < from) start++;
      if (x[end] > to) end--;
      for (let index = start; index <= end; index++) if (this.#isDrawable(y[index])) values.push(y[index]);
      return [start, end];
    });
    if (!values.length) return frame.drawMessage(this.isLog ? "No value above zero." : "No finite value.");
    frame.drawAxes({ low: from, high: to, whole: true }, frame.yAxisOf(values, this.isLog));
    this.paths = this.#series.map((series, index) => this.#curve(series, ...spans[index]));
    const faintFirst = this.paths.toSorted((a, b) => b.matches(".faint") - a.matches(".faint"));
    frame.canvas.append(this.#markLine(), ...faintFirst, this.#marks);
    this.#drawCursor();
  }

  #curve({ x, y, color, look }, start, end) {
    const { toX, toY } = this.frame;
    const runs = thin(y, start, end, (index) => Math.floor(toX(x[index])), this.#isDrawable);
    const point = (index) => `${toX(x[index]).toFixed(1)} ${toY(y[index]).toFixed(1)}`;
    // A point between two gaps has no line to show it.
    const isSparse = end - start < MAX_DOTS && this.#series.length <= 4;
    const dots = runs.filter((run) => isSparse || run.length === 1).flat();
    return svg(
      "g.series",
      { style: `color: ${color}`, class: look },
      svg("path.line", { d: runs.map((run) => `M${run.map(point).join("L")}`).join("") }),
      svg("path.dots", { d: dots.map((index) => `M${point(index)}h0`).join("") }),
      runs.flat().map((index) => this.frame.outlierMark(toX(x[index]), y[index])),
    );
  }

  #markLine() {
    const { mark, span, frame } = this;
    if (!mark || mark.x < span[0] || mark.x > span[1]) return svg("g");
    const { top, bottom, left, right } = frame.box;
    const x = frame.toX(mark.x);
    const isRight = x > (left + right) / 2;
    const place = { x: x + (isRight ? -6 : 6), y: top + 9, "text-anchor": isRight ? "end" : "start" };
    return svg("g", svg("line.mark", { x1: x, x2: x, y1: top, y2: bottom }), svg("text", place, mark.label));
  }

  #drawCursor() {
    const { frame } = this;
    if (!frame.box) return;
    if (!this.#cursor) {
      frame.readout.hidden = true;
      for (const path of this.paths) path.classList.remove("near");
      return fill(this.#marks);
    }
    const wanted = Math.min(Math.max(this.#cursor.x, this.span[0]), this.span[1]);
    const points = this.#series.map(({ x, y, label, color }, index) => {
      const at = nearestIndex(x, wanted);
      return { x: x[at], value: y[at], label, color, path: this.paths[index] };
    });
    const at = points.reduce((a, b) => (Math.abs(b.x - wanted) < Math.abs(a.x - wanted) ? b : a)).x;
    const x = frame.toX(at);
    // Two jobs seldom have points at the same steps, and a pointer cannot hit one step of thousands.
    const reach = this.unit === "step" ? READOUT_REACH_PIXELS : 0;
    const here = points.filter((point) => Math.abs(frame.toX(point.x) - x) <= reach);
    for (const point of here) if (point.x !== at) point.label += ` at ${count(point.x)}`;
    const distance = ({ value }) =>
      this.#isDrawable(value) ? Math.abs(frame.toY(value) - (this.#cursor.y ?? frame.box.bottom)) : 1e9;
    const closest = here.toSorted((a, b) => distance(a) - distance(b)).slice(0, MAX_READOUT_ROWS);
    const near = points.length > 2 && closest[0];
    for (const point of points) point.path.classList.toggle("near", point === near);
    const rows = closest
      .toSorted((a, b) => b.value - a.value)
      .map((point) => ({ ...point, text: measure(point.value), isNear: point === near }));
    const dots = closest.filter(({ value }) => this.#isDrawable(value));
    const { top, bottom } = frame.box;
    const from = this.#dragStart === null ? x : frame.toX(this.#dragStart);
    fill(
      this.#marks,
      svg("rect.drag", { x: Math.min(from, x), width: Math.abs(x - from), y: top, height: bottom - top }),
      svg("line.cursor", { x1: x, x2: x, y1: top, y2: bottom }),
      dots.map((dot) => svg("circle.point", { cx: frame.toX(dot.x), cy: frame.toY(dot.value), r: 4, style: `color: ${dot.color}` })),
    );
    if (here.length > rows.length) rows.push({ label: `and ${here.length - rows.length} more` });
    frame.showReadout(x, `${UNIT_NAMES[this.unit]} ${count(at)}`, rows);
  }

  /** The nearest point of any series beyond `from`, to the right if `side` is 1 and to the left if -1. */
  #nextPoint(from, side) {
    const distances = this.#series.map(({ x }) => {
      const index = nearestIndex(x, from);
      return [x[index], x[index + side]].map((each) => (each - from) * side).find((distance) => distance > 0) ?? Infinity;
    });
    return from + side * Math.min(...distances);
  }

  #zoomTo(span) {
    this.#zoom = span;
    this.#draw();
  }

  #moveCursor(cursor) {
    this.#cursor = cursor;
    this.#drawCursor();
  }

  #listen(plot) {
    const { frame } = this;
    const within = (x) => Math.min(Math.max(Math.round(x), this.span[0]), this.span[1]);
    const follow = (event) => {
      const { x, y } = frame.pointOf(event);
      if (frame.box) this.#moveCursor({ x: within(frame.fromX(x)), y });
    };
    plot.onpointermove = follow;
    plot.onpointerdown = (event) => {
      follow(event);
      if (!frame.box || event.pointerType === "touch" || event.button) return;
      this.#dragStart = this.#cursor.x;
      plot.setPointerCapture(event.pointerId);
    };
    plot.onpointerup = () => {
      const [start, end] = [this.#dragStart, this.#cursor?.x];
      this.#dragStart = null;
      if (start !== null && Math.abs(frame.toX(end) - frame.toX(start)) >= MIN_DRAG_PIXELS) {
        this.#zoomTo([Math.min(start, end), Math.max(start, end)]);
      }
    };
    plot.ondblclick = () => this.#zoomTo(null);
    plot.onblur = () => this.#moveCursor(null);
    plot.onpointerleave = (event) => event.pointerType === "touch" || this.#moveCursor(null);
    plot.onkeydown = (event) => {
      if (!frame.box || event.altKey || event.metaKey || event.ctrlKey) return;
      const [from, to] = this.span;
      const at = this.#cursor?.x;
      const moved = (side) => (event.shiftKey ? at + side * Math.ceil((to - from) / 20) : this.#nextPoint(at, side));
      const targets = { ArrowLeft: at ? moved(-1) : to, ArrowRight: at ? moved(1) : from, Home: from, End: to };
      const reach = Math.ceil((to - from) / 4);
      if (event.key in targets) this.#moveCursor({ x: within(targets[event.key]) });
      else if (event.key === "+" && reach) this.#zoomTo([within((at ?? to) - reach), within((at ?? to) + reach)]);
      else if (event.key === "-" || event.key === "Escape") this.#zoomTo(null);
      else return;
      event.preventDefault();
    };
  }
}
