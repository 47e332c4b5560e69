// The stay on one page. Whatever a page starts ends with its signal; only its place is kept.

const MAX_PLACES = 100;

// For each entry of the browser's history: `{scroll, memory}`.
const places = new Map();
let current = { controller: new AbortController(), place: {} };

history.scrollRestoration = "manual"; // The browser would try before the page has its content.

export const visitSignal = () => current.controller.signal;

/** Ends the last visit. `memory` is an object that Back and Forward bring back with the page. */
export function beginVisit(root) {
  if (!current.isRestoring) current.place.scroll = scrollY;
  current.controller.abort();
  const entry = history.state?.entry ?? `${Date.now()} ${Math.random()}`;
  history.replaceState({ entry }, "");
  if (!places.has(entry)) places.set(entry, { scroll: 0, memory: {} });
  if (places.size > MAX_PLACES) places.delete([...places.keys()].find((other) => other !== entry));
  current = { controller: new AbortController(), place: places.get(entry) };
  restoreScroll(current, root);
  return { controller: current.controller, memory: current.place.memory };
}

/** Follows the page as it grows, until the place is reached or the user takes over. */
function restoreScroll(visit, root) {
  const { signal } = visit.controller;
  const observer = new ResizeObserver(() => {
    scrollTo(0, visit.place.scroll);
    if (scrollY >= visit.place.scroll - 1) stop();
  });
  const stop = () => {
    visit.isRestoring = false;
    observer.disconnect();
  };
  visit.isRestoring = true;
  observer.observe(root);
  signal.addEventListener("abort", stop);
  for (const type of ["wheel", "pointerdown", "keydown"]) addEventListener(type, stop, { signal, passive: true });
}
