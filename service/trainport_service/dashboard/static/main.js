// Shows the page that the address names. All that is worth a bookmark lies after the `#`.

import { fill, h } from "./dom.js";
import { comparisonPage } from "./pages/comparison.js";
import { datasetPage } from "./pages/dataset.js";
import { datasetsPage } from "./pages/datasets.js";
import { endpointPage, endpointsPage } from "./pages/endpoints.js";
import { experimentsPage } from "./pages/experiments.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { overlayPage } from "./pages/overlay.js";
import { reportPage } from "./pages/report.js";
import { submitPage } from "./pages/submit.js";
import { sweepPage } from "./pages/sweep.js";
import { trialPage } from "./pages/trial.js";
import { workersPage } from "./pages/workers.js";
import { beginVisit } from "./visit.js";
import { empty, prose } from "./widgets.js";

// The path, the page, and the entry of the navigation that it belongs to.
const ROUTES = [
  [/^\/?(?:jobs)?$/, jobsPage, "jobs"],
  [/^\/jobs\/(\w+)$/, jobPage, "jobs"],
  [/^\/jobs\/(\w+)\/report$/, reportPage, "jobs"],
  [/^\/overlay$/, overlayPage, "jobs"],
  [/^\/experiments$/, experimentsPage, "experiments"],
  [/^\/comparisons\/(\w+)$/, comparisonPage, "experiments"],
  [/^\/sweeps\/(\w+)$/, sweepPage, "experiments"],
  [/^\/endpoints$/, endpointsPage, "endpoints"],
  [/^\/endpoints\/(\w[\w.-]*)$/, endpointPage, "endpoints"],
  [/^\/try$/, trialPage, null],
  [/^\/datasets$/, datasetsPage, "datasets"],
  [/^\/datasets\/(\w+)$/, datasetPage, "datasets"],
  [/^\/workers$/, workersPage, "workers"],
  [/^\/submit$/, submitPage, "submit"],
];
const THEMES = ["auto", "light", "dark"];

const main = document.querySelector("main");

function show() {
  const root = h("div.page");
  const { controller: own, memory } = beginVisit(root);
  const [, path, search] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  const [pattern, render, section] = ROUTES.find(([pattern]) => pattern.test(path)) ?? [];
  const page = {
    root,
    memory,
    signal: own.signal,
    id: pattern?.exec(path)[1],
    query: new URLSearchParams(search),
    title(text) {
      if (!own.signal.aborted) document.title = `${text} · Trainport`;
    },
    /** Notes a choice in the address, without a step in the browser's history. */
    remember(name, value) {
      if (own.signal.aborted) return;
      if (value) page.query.set(name, value);
      else page.query.delete(name);
      const query = String(page.query).replaceAll("%2C", ",");
      history.replaceState(history.state, "", `#${path}${query && "?"}${query}`);
    },
    fail(error) {
      if (own.signal.aborted) return;
      const title = error.status === 404 ? "Not found" : "This page cannot be shown";
      page.title(title);
      own.abort();
      const back = h("a.button", { href: "#/jobs" }, "All jobs");
      const ways = h("div.actions", h("button", { onclick: show }, "Try again"), back);
      fill(page.root, empty(title, h("p", prose(error.message)), ways));
      if (error.status === undefined) console.error(error); // A fault of this code, not a reply.
    },
  };
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  }
  fill(main, page.root);
  if (render) render(page);
  else page.fail({ status: 404, message: "The dashboard has no page at this address." });
}

function setTheme(theme) {
  const button = document.getElementById("theme");
  document.documentElement.dataset.theme = theme;
  button.textContent = `Theme: ${theme}`;
  button.onclick = () => {
    const next = THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length];
    localStorage.setItem("trainport.theme", next);
    setTheme(next);
  };
}

addEventListener("hashchange", () => {
  show();
  main.focus({ preventScroll: true });
});
// The first click may have put another button under the pointer, such as Pause for Resume. So the
// second click of a double click does nothing, and neither does a key that is held down.
const ignoreRepeat = (event) => {
  const isRepeat = event.type === "click" ? event.detail > 1 : event.repeat && event.key === "Enter";
  if (!isRepeat || !event.target.closest(":is(main, dialog) :is(button, a)")) return;
  event.preventDefault();
  event.stopPropagation();
};
for (const type of ["click", "keydown"]) addEventListener(type, ignoreRepeat, { capture: true });
setTheme(localStorage.getItem("trainport.theme") ?? "auto");
show();
