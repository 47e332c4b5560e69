// Keeps a page up to date: only while it can be seen, and through restarts of the service.

import { learnCaller } from "./caller.js";

const RETRY_SECONDS = 2;
// A browser has six connections to a host for all of its tabs.
const MAX_AT_ONCE = 3;

const outage = document.getElementById("outage");

/** Resolves after `seconds`, or as soon as one of the signals aborts. */
function rest(seconds, ...signals) {
  return new Promise((resolve) => {
    const done = () => {
      clearTimeout(timer);
      for (const signal of signals) signal.removeEventListener("abort", done);
      resolve();
    };
    const timer = setTimeout(done, seconds * 1000);
    for (const signal of signals) signal.addEventListener("abort", done);
    if (signals.some((signal) => signal.aborted)) done();
  });
}

async function untilVisible() {
  while (document.hidden) {
    await new Promise((resolve) => {
      document.addEventListener("visibilitychange", resolve, { once: true });
    });
  }
}

/**
 * Calls `refresh` again and again until the page is left. It returns the seconds until its next
 * call, or null for no more. An outage is waited out; any other error goes to `page.fail`. The
 * function that is returned brings the next call forward.
 */
export function poll(page, refresh) {
  let hurry;
  (async () => {
    for (;;) {
      await untilVisible();
      if (page.signal.aborted) return;
      hurry = new AbortController();
      let seconds = RETRY_SECONDS;
      try {
        await learnCaller(page.signal);
        seconds = await refresh();
        outage.hidden = true;
      } catch (error) {
        if (page.signal.aborted) return;
        outage.hidden = !error.isOutage;
        if (!error.isOutage) return page.fail(error);
      }
      if (seconds === null) return;
      await rest(seconds, page.signal, hurry.signal);
    }
  })();
  return () => hurry?.abort();
}

/** Awaits `work` for each item, with only a few under way at a time. */
export async function fewAtOnce(items, work) {
  const queue = [...items];
  const lane = async () => {
    while (queue.length) await work(queue.shift());
  };
  const results = await Promise.allSettled(Array.from({ length: MAX_AT_ONCE }, lane));
  const failure = results.find((result) => result.status === "rejected");
  if (failure) throw failure.reason;
}
