// What every chart has: its box, axes, colours and read-out.

import { fill, h, svg } from "../dom.js";
import { swatch } from "../widgets.js";
import { scale, tickLabel } from "./scales.js";

const MARGIN = { top: 10, right: 16, bottom: 24 };
const CHARACTER_WIDTH = 6.6;

export const colorOf = (index) => `var(--series-${index % 10})`;

export class Frame {
  canvas = svg("svg", { "aria-hidden": "true" });
  readout = h("div.readout", { hidden: true, role: "status" });

  /** `draw` is called whenever the size changes, until `signal` aborts. */
  constructor(label, signal, draw) {
    const properties = { tabindex: 0, role: "group", "aria-label": `Chart: ${label}` };
    this.element = h("div.plot", properties, this.canvas, this.readout);
    const observer = new ResizeObserver(draw);
    observer.observe(this.element);
    signal.addEventListener("abort", () => observer.disconnect());
  }

  /** Draws the axes alone. Each is `{low, high}`, `scale`'s options, and perhaps `labels`. */
  drawAxes(xAxis, yAxis) {
    const { clientWidth: width, clientHeight: height } = this.element;
    const [top, bottom, right] = [MARGIN.top, height - MARGIN.bottom, width - MARGIN.right];
    const y = scale(yAxis.low, yAxis.high, { ...yAxis, widen: true, ticks: height / 52 });
    const widest = Math.max(4, ...y.ticks.map((tick) => tickLabel(tick).length));
    const left = 12 + widest * CHARACTER_WIDTH;
    const x = scale(xAxis.low, xAxis.high, { ...xAxis, ticks: Math.max(2, (right - left) / 85) });
    this.box = { top, bottom, left, right };
    this.toX = (value) => left + x.share(value) * (right - left);
    this.toY = (value) => bottom - y.share(value) * (bottom - top);
    this.fromX = (pixel) => x.valueAt((pixel - left) / (right - left));
    const xLabels = xAxis.labels ?? x.ticks.map((tick) => [tick, tickLabel(tick)]);
    fill(
      this.canvas,
      y.ticks.map((tick) => [
        svg("line.grid", { x1: left, x2: right, y1: this.toY(tick), y2: this.toY(tick) }),
        svg("text.y", { x: left - 8, y: this.toY(tick) }, tickLabel(tick)),
      ]),
      svg("line.axis", { x1: left, x2: right, y1: bottom, y2: bottom }),
      xLabels.map(([tick, text]) => svg("text.x", { x: this.toX(tick), y: bottom + 17 }, text)),
    );
  }

  drawMessage(text) {
    this.box = null;
    this.readout.hidden = true;
    fill(this.canvas, svg("text.x.message", { x: "50%", y: "50%" }, text));
  }

  pointOf(event) {
    const { left, top } = this.element.getBoundingClientRect();
    return { x: event.clientX - left, y: event.clientY - top };
  }

  /** Shows rows of `{color, label, text, isNear}` beside the pixel column `x`. */
  showReadout(x, title, rows) {
    const row = ({ color, label, text, isNear }) =>
      h("div", { class: isNear && "near" }, color && swatch(color), h("span.name", label), h("b", text));
    fill(this.readout, h("strong", title), rows.map(row));
    this.readout.hidden = false;
    const [own, room] = [this.readout.offsetWidth, this.element.clientWidth];
    const left = x + 14 + own <= room ? x + 14 : x - 14 - own;
    this.readout.style.left = `${Math.max(0, left)}px`;
  }
}
