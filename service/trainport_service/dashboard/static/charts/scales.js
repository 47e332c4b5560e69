// The arithmetic of charts: axes, and thinning a curve to what pixels can show.

/** A scale over `[low, high]`: `share(value)` runs from 0 to 1, and `ticks` are round values. */
export function scale(low, high, { log = false, whole = false, widen = false, ticks: wanted }) {
  const [into, outOf] = log ? [Math.log10, (power) => 10 ** power] : [Number, Number];
  let [start, end] = [into(low), into(high)];
  if (end - start <= Math.abs(start) * 1e-9) {
    const margin = whole ? 1 : log ? 0.2 : Math.abs(start) * 0.1 || 1;
    [start, end] = [start - margin, end + margin];
  } else if (widen) {
    const margin = (end - start) * 0.06;
    [start, end] = [!log && start >= 0 ? Math.max(0, start - margin) : start - margin, end + margin];
  }
  const ticks =
    log && end - start >= 1
      ? logTicks(start, end, wanted)
      : evenTicks(outOf(start), outOf(end), wanted, whole);
  return {
    ticks,
    share: (value) => (into(value) - start) / (end - start),
    valueAt: (share) => outOf(start + share * (end - start)),
  };
}

function evenTicks(low, high, wanted, whole) {
  const rough = (high - low) / wanted;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const factor = [1, 2, 5, 10].find((factor) => factor * unit * 1.4 >= rough);
  const step = Math.max(whole ? 1 : 0, factor * unit);
  const first = Math.ceil(low / step - 1e-9);
  const length = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length }, (_, index) => Number(((first + index) * step).toPrecision(12)));
}

function logTicks(start, end, wanted) {
  const decades = end - start;
  const factors = decades * 3 <= wanted + 2 ? [1, 2, 5] : decades * 2 <= wanted + 2 ? [1, 3] : [1];
  const stride = Math.ceil(decades / (wanted + 1));
  const ticks = [];
  for (let power = Math.floor(start / stride) * stride; power <= end; power += stride) {
    ticks.push(...factors.map((factor) => Number(`${factor}e${power}`)));
  }
  return ticks.filter((tick) => Math.log10(tick) >= start && Math.log10(tick) <= end);
}

export function tickLabel(value) {
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e7)) return value.toExponential().replace("e+", "e");
  return value.toLocaleString("en", { maximumSignificantDigits: 12 });
}

/** The index of the value in `sorted` that is nearest to `value`. */
export function nearestIndex(sorted, value) {
  let [low, high] = [0, sorted.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (sorted[middle] <= value) low = middle;
    else high = middle;
  }
  return value - sorted[low] <= sorted[high] - value ? low : high;
}

/**
 * The indices from `first` to `last` to draw, as runs with a gap between each two. Of the points
 * that share a `column`, only the first, lowest, highest and last are kept, so no spike is lost.
 */
export function thin(y, first, last, column, isDrawable) {
  const runs = [];
  let run = null;
  for (let start = first; start <= last; ) {
    if (!isDrawable(y[start])) {
      run = null;
      start++;
      continue;
    }
    let [lowest, highest, end] = [start, start, start];
    const own = column(start);
    while (end < last && isDrawable(y[end + 1]) && column(end + 1) === own) {
      end++;
      if (y[end] < y[lowest]) lowest = end;
      if (y[end] > y[highest]) highest = end;
    }
    if (!run) runs.push((run = []));
    run.push(...new Set([start, Math.min(lowest, highest), Math.max(lowest, highest), end]));
    start = end + 1;
  }
  return runs;
}

const OUTLIER_SHARE = 0.05;
const OUTLIER_GAP = 10;

/** The range of `values`, less those so far out that they would flatten the rest. */
export function usualRange(values) {
  const sorted = Float64Array.from(values).sort();
  const kept = sorted.subarray(0, usualCount(sorted));
  const mirrored = kept.map((value) => -value).reverse();
  return [-mirrored[usualCount(mirrored) - 1], kept.at(-1)];
}

/** How many of the rising values lie below the first gap that dwarfs their own spread. */
function usualCount(sorted) {
  const few = Math.max(1, sorted.length * OUTLIER_SHARE);
  for (let count = Math.max(2, Math.ceil(sorted.length / 2)); count < sorted.length; count++) {
    const top = sorted[count - 1];
    const spread = top - sorted[0];
    // Many values are outliers only if of another magnitude, as those of a run that diverged are.
    const isFew = sorted.length - count <= few && count > 2;
    const yardstick = isFew ? spread : Math.max(spread, Math.abs(top));
    if (spread > 0 && sorted[count] - top > OUTLIER_GAP * yardstick) return count;
  }
  return sorted.length;
}
