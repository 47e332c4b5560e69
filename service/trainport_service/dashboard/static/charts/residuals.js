// How a regression's predictions miss: against the actual numbers, and as a histogram.

import { svg } from "../dom.js";
import { count, measure } from "../format.js";
import { card } from "../widgets.js";
import { colorOf, Frame } from "./frame.js";

function chart(page, title, draw) {
  const frame = new Frame(title, page.signal, () => frame.element.clientWidth && draw(frame));
  frame.element.removeAttribute("tabindex"); // The figures above say the same.
  const element = card(title, frame.element);
  element.classList.add("chart");
  return element;
}

const rule = (x1, y1, x2, y2) => svg("line.mark", { x1, y1, x2, y2 });

export const predictedAgainstActual = (page, { sample }) =>
  chart(page, "Predicted (up) against actual (across)", (frame) => {
    const [low, high] = [Math.min(...sample.flat()), Math.max(...sample.flat())];
    frame.drawAxes({ low, high, widen: true }, { low, high });
    const d = sample.map(([actual, predicted]) => `M${frame.toX(actual).toFixed(1)} ${frame.toY(predicted).toFixed(1)}h0`).join("");
    frame.canvas.append(
      rule(frame.toX(low), frame.toY(low), frame.toX(high), frame.toY(high)),
      svg("path.dots.faint", { d, style: `color: ${colorOf(0)}` }),
    );
  });

export const histogram = (page, { edges, counts }) =>
  chart(page, "Rows by actual less predicted", (frame) => {
    frame.drawAxes({ low: edges[0], high: edges.at(-1) }, { low: 0, high: Math.max(...counts), whole: true });
    const bars = counts.map((rows, bin) => {
      const [x, y] = [frame.toX(edges[bin]), frame.toY(rows)];
      const box = { x, y, width: Math.max(1, frame.toX(edges[bin + 1]) - x - 1), height: frame.toY(0) - y };
      return svg("rect", { ...box, style: `fill: ${colorOf(0)}` }, svg("title", `${count(rows)} from ${measure(edges[bin])} to ${measure(edges[bin + 1])}`));
    });
    frame.canvas.append(...bars, rule(frame.toX(0), frame.box.top, frame.toX(0), frame.box.bottom));
  });
