// A curve the size of a word.

import { svg } from "../dom.js";
import { usualRange } from "./scales.js";

const [WIDTH, HEIGHT] = [64, 22];

export function spark(values) {
  const finite = values.filter((value) => value !== null);
  if (finite.length < 2) return null;
  const [low, high] = usualRange(finite);
  const points = finite.map((value, index) => {
    const share = high > low ? Math.min(Math.max((high - value) / (high - low), 0), 1) : 0.5;
    return `${((index / (finite.length - 1)) * WIDTH).toFixed(1)} ${(share * HEIGHT).toFixed(1)}`;
  });
  return svg("svg.spark", { "aria-hidden": "true" }, svg("path.line", { d: `M${points.join("L")}` }));
}
