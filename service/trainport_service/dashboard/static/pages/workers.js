// The workers, their devices, and who holds them.

import { call, list } from "../api.js";
import { isAdmin } from "../caller.js";
import { fill, h, patch } from "../dom.js";
import { count, gibibytes, nameOf, plural, shortId } from "../format.js";
import { poll } from "../live.js";
import { action, badge, card, dotted, empty, figures, heading, jobLink, meter, notice, prose, when } from "../widgets.js";

export function workersPage(page) {
  page.title("Workers");
  const body = h("div.stack");
  fill(page.root, heading("Workers"), body);
  const jobNames = new Map();

  const refresh = poll(page, async () => {
    const { data: workers } = await list("workers", page.signal);
    const holders = workers.flatMap(({ devices }) => devices.map(({ job_id }) => job_id)).filter(Boolean);
    if (holders.some((id) => !jobNames.has(id))) {
      const running = await list("jobs", page.signal, { status: "running" });
      for (const job of running.data) jobNames.set(job.id, nameOf(job));
    }
    const cards = workers.map((worker) => workerCard(worker, jobNames, refresh));
    patch(body, workers.length ? [totals(workers), cards] : noWorkers());
    return 2;
  });
}

const takesWork = ({ status, problems }) => status === "online" && problems.every(({ device }) => device);

function totals(workers) {
  const busy = workers.flatMap(({ devices }) => devices).filter(({ job_id, endpoint }) => job_id || endpoint).length;
  const online = workers.filter(({ status }) => status === "online");
  const free = workers.reduce((sum, { free_devices }) => sum + free_devices, 0);
  const troubled = workers.filter(({ problems }) => problems.length).length;
  return figures(
    ["Workers online", `${count(online.length)} / ${count(workers.length)}`],
    ["Devices in use", count(busy)],
    ["Devices free", count(free)],
    troubled > 0 && ["Workers with a problem", count(troubled)],
  );
}

function workerCard(worker, jobNames, refresh) {
  const { id, name, status, devices, drained, problems } = worker;
  const button = (label, method, suffix) =>
    isAdmin() && action(label, () => call(method, `workers/${id}${suffix}`).then(refresh), { class: "quiet" });
  const facts = dotted(
    plural(devices.length, worker.accelerator === "cuda" ? "GPU" : "CPU slot"),
    `Trainport ${worker.version}`,
    `torch ${worker.torch_version}`,
    status === "offline" && ["last seen ", when(worker.last_seen_at)],
  );
  const problemsOf = (device) => problems.filter((problem) => problem.device === device.id);
  // A device that cannot be read at all may have no tile.
  const general = problems.filter(({ device }) => !devices.some((each) => each.id === device));
  const notices = general.map(({ code, message, device }) => notice("error", `${device ?? "It"} takes no work (${code}).`, message));
  const tiles = devices.map((device) => tile(device, takesWork(worker), problemsOf(device), jobNames));
  const element = card(
    name,
    h("div.stack.padded", h("p.muted", facts), notices, h("div.devices", tiles)),
    drained ? button("Undrain", "POST", "/undrain") : status !== "offline" && button("Drain", "POST", "/drain"),
    status === "offline" && button("Forget", "DELETE", ""),
    problems.some(({ device }) => !device) && badge("withdrawn"),
    badge(status),
  );
  element.dataset.key = id;
  return element;
}

function tile({ id, name, job_id, endpoint, memory_bytes, memory_used_bytes: used, utilization_percent: load }, isOffered, problems, jobNames) {
  const idle = problems.length ? badge("withdrawn") : h("span.muted", isOffered ? "free" : "not available");
  const holder = job_id ? jobLink(job_id, jobNames.get(job_id) ?? shortId(job_id)) : endpoint && h("a", { href: `#/endpoints/${endpoint}` }, `endpoint ${endpoint}`);
  return h(
    "div.device",
    { class: holder && "busy" },
    h("div", h("b", id), holder || idle),
    h("small", dotted(name, used == null && memory_bytes && gibibytes(memory_bytes))),
    load != null && h("small", `${load}% busy`, meter(load / 100, "Utilization")),
    used != null && memory_bytes && h("small", `${gibibytes(used)} of ${gibibytes(memory_bytes)}`, meter(used / memory_bytes, "Memory")),
    problems.map(({ code, message }) => h("small.fault", h("b", `${code}: `), prose(message))),
  );
}

const noWorkers = () =>
  empty(
    "No worker has joined",
    h("p", "Jobs wait in the queue until one does. Run this on a machine that should train:"),
    h("pre", `trainport worker --url ${new URL(".", document.baseURI).href.replace(/\/$/, "")}`),
    h("p", "If the service has keys, add ", h("code", "--api-key"), " with a worker's key."),
  );
