// One dot for each trial: a parameter's value against the result.

import { svg } from "../dom.js";
import { measure, setting } from "../format.js";
import { card } from "../widgets.js";
import { Frame } from "./frame.js";

const CHARACTER_WIDTH = 7;

export class ScatterChart {
  #points = [];

  constructor(page, parameter, metric) {
    Object.assign(this, { parameter, metric });
    const title = `${metric} by ${parameter}`;
    this.frame = new Frame(title, page.signal, () => this.#draw());
    this.frame.element.removeAttribute("tabindex"); // The table of trials has the same figures.
    this.element = card(title, this.frame.element, this.frame.outliersButton);
    this.element.classList.add("chart");
  }

  /** Each point is `{x, y, label, href, color, look}`. `x` is any JSON value. */
  show(points) {
    this.#points = points;
    this.#draw();
  }

  #draw() {
    const { frame } = this;
    if (!frame.element.clientWidth) return;
    const points = this.#points.filter(({ y }) => y !== null);
    if (!points.length) return frame.drawMessage("No trial has a result yet.");
    const [axis, place] = this.#xAxis(this.#points.map(({ x }) => x));
    frame.readout.hidden = true;
    frame.drawAxes(axis, frame.yAxisOf(points.map(({ y }) => y)));
    for (const { x, y, label, href, color, look } of points) {
      const cx = frame.toX(place(x));
      const rows = [
        { label: this.parameter, text: setting(x) },
        { label: this.metric, text: measure(y) },
      ];
      const dot = svg("circle.point", {
        cx,
        cy: frame.toY(y),
        r: 5.5,
        class: frame.sideOf(y) ? "beyond" : look,
        style: `color: ${color}`,
        onpointerenter: () => frame.showReadout(cx, label, rows),
        onpointerleave: () => (frame.readout.hidden = true),
      });
      frame.canvas.append(svg("a", { href, tabindex: -1, style: `color: ${color}` }, frame.outlierMark(cx, y), dot));
    }
  }

  /** Few values, or any that are not numbers, each get a place of their own. */
  #xAxis(values) {
    const areNumbers = values.every((value) => typeof value === "number");
    const names = [...new Set((areNumbers ? values.toSorted((a, b) => a - b) : values).map((value) => setting(value)))];
    if (areNumbers && names.length > 5) {
      const [low, high] = [Math.min(...values), Math.max(...values)];
      return [{ low, high, widen: true, log: low > 0 && high / low > 20 }, Number];
    }
    const room = Math.max(3, Math.floor(this.frame.element.clientWidth / (names.length + 1) / CHARACTER_WIDTH));
    const labels = names.map((name, index) => [index, name.length > room ? `${name.slice(0, room - 1)}…` : name]);
    return [{ low: -0.5, high: names.length - 0.5, labels }, (value) => names.indexOf(setting(value))];
  }
}
