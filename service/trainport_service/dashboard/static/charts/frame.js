// What every chart has: its box, axes, colours and read-out.

import { fill, h, svg } from "../dom.js";
import { swatch } from "../widgets.js";
import { scale, tickLabel, usualRange } from "./scales.js";

const MARGIN = { top: 10, right: 16, bottom: 24 };
const CHARACTER_WIDTH = 6.6;

export const colorOf = (index) => `var(--series-${index % 10})`;

export class Frame {
  canvas = svg("svg", { "aria-hidden": "true" });
  readout = h("div.readout", { hidden: true, role: "status" });
  /** For the chart's card. It shows only while there are outliers. */
  outliersButton = h("button.quiet", { type: "button", hidden: true, "aria-pressed": "false" }, "Fit outliers");
  #fitsOutliers = false;

  /** `draw` is called whenever the size changes, until `signal` aborts. */
  constructor(label, signal, draw) {
    const properties = { tabindex: 0, role: "group", "aria-label": `Chart: ${label}` };
    this.element = h("div.plot", properties, this.canvas, this.readout);
    this.outliersButton.onclick = () => {
      this.#fitsOutliers = !this.#fitsOutliers;
      this.outliersButton.ariaPressed = String(this.#fitsOutliers);
      draw();
    };
    const observer = new ResizeObserver(draw);
    observer.observe(this.element);
    signal.addEventListener("abort", () => observer.disconnect());
  }

  /** The axis for these values. A linear one leaves outliers out, unless they are asked for. */
  yAxisOf(values, log = false) {
    const all = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
    const usual = log ? all : usualRange(values);
    this.outliersButton.hidden = usual[0] === all[0] && usual[1] === all[1];
    const [low, high] = this.#fitsOutliers ? all : usual;
    return { low, high, log };
  }

  /** An arrow at the edge, if the value lies beyond it. */
  outlierMark(x, value) {
    const side = this.sideOf(value);
    return side !== 0 && svg("path.outlier", { d: `M${x.toFixed(1)} ${this.toY(value) - 4 * side}l5 ${8 * side}h-10z` });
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
    this.toY = (value) => bottom - Math.min(Math.max(y.share(value), 0), 1) * (bottom - top);
    this.sideOf = (value) => (y.share(value) > 1) - (y.share(value) < 0);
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
    this.readout.hidden = this.outliersButton.hidden = true;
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
