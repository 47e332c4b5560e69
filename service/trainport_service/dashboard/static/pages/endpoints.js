// The endpoints; one of them with its versions; and the dialog that puts a job behind one.

import { call, get } from "../api.js";
import { mayChange } from "../caller.js";
import { fill, h, patch } from "../dom.js";
import { duration, nameOf, shortId } from "../format.js";
import { field, select } from "../forms/fields.js";
import { fewAtOnce, poll } from "../live.js";
import { action, badge, card, confirmed, deleteButton, dotted, empty, figures, heading, jobLink, notice, table, when } from "../widgets.js";

const placeOf = ({ devices }) => (devices ? "One device" : "A CPU process");

/** The names of jobs, each fetched once. That of a version which is no longer live may be gone. */
class JobNames {
  #names = new Map();

  learn(ids, signal) {
    const unknown = new Set(ids.filter((id) => !this.#names.has(id)));
    return fewAtOnce(unknown, async (id) => {
      const job = await get(`jobs/${id}`, signal).catch((error) => {
        if (error.status !== 404) throw error;
      });
      this.#names.set(id, job && nameOf(job));
    });
  }

  exists = (id) => Boolean(this.#names.get(id));

  link = (id) => (this.exists(id) ? jobLink(id, this.#names.get(id)) : h("span.muted", `${shortId(id)} (deleted)`));
}

export function endpointsPage(page) {
  page.title("Endpoints");
  const [body, jobs] = [h("div.stack"), new JobNames()];
  fill(page.root, heading("Endpoints"), body);
  const columns = [
    ["Name", ({ name, owner }) => [h("a", { href: `#/endpoints/${name}` }, name), h("small", owner)], "lead"],
    ["Status", ({ status }) => badge(status)],
    ["Version", ({ version }) => version],
    ["Job", ({ job_id }) => jobs.link(job_id), "wide"],
    ["Runs on", (each) => [placeOf(each), h("small", each.worker)], "wide"],
    ["Changed", ({ updated_at }) => when(updated_at), "number wide"],
  ];

  poll(page, async () => {
    const { data } = await get("endpoints", page.signal);
    await jobs.learn(data.map(({ job_id }) => job_id), page.signal);
    const rows = data.map((each) => ({ ...each, id: each.name }));
    const advice = h("p", "An endpoint serves a job's model under a name that stays. Press ", h("b", "Serve"), " on a job's page to make one.");
    patch(body, rows.length ? card("Served models", table(columns, rows, { detailOf: (each) => each.status_reason })) : empty("No endpoints yet", advice));
    return 2;
  });
}

export function endpointPage(page) {
  const [path, jobs] = [`endpoints/${page.id}`, new JobNames()];

  const refresh = poll(page, async () => {
    const endpoint = await get(path, page.signal);
    await jobs.learn(endpoint.versions.map(({ job_id }) => job_id), page.signal);
    const { name, owner, status, status_reason, version, worker, idle_seconds } = endpoint;
    page.title(`${name} (${status})`);
    patch(
      page.root,
      heading(
        [name, badge(status)],
        dotted("An endpoint", owner, when(endpoint.created_at)),
        h("a.button", { href: `#/try?endpoint=${name}` }, "Try it"),
        mayChange(endpoint) && deleteButton("endpoint", path, "Requests to it will fail. Its jobs stay.", "#/endpoints"),
      ),
      h("div.stack", status_reason && notice(status === "failed" ? "error" : "warning", null, status_reason)),
      figures(
        ["Live version", version, jobs.link(endpoint.job_id)],
        ["Runs on", placeOf(endpoint), worker],
        idle_seconds ? ["Stays warm for", duration(idle_seconds), "after its last request"] : ["Stays warm", "Always"],
      ),
      versionsCard(endpoint, jobs, refresh),
    );
    return 2;
  });
}

function versionsCard(endpoint, jobs, refresh) {
  const switchButton = ({ version, job_id }) => {
    const verb = version < endpoint.version ? "Roll back" : "Switch";
    const send = async (button) => {
      const question = `Make version ${version} the live one?`;
      if (!(await confirmed(question, "It is loaded first, and takes over without failing a request.", verb, "primary"))) return;
      await whileLoading(button, call("POST", `endpoints/${endpoint.name}/rollback`, { body: { version } }));
      refresh();
    };
    return mayChange(endpoint) && jobs.exists(job_id) && action(`${verb} to version ${version}`, send, { class: "link" });
  };
  const isLive = ({ version }) => version === endpoint.version;
  const columns = [
    ["#", ({ version }) => version, "tight"],
    ["Job", ({ job_id }) => jobs.link(job_id), "lead"],
    ["Made", ({ created_at }) => when(created_at), "wide"],
    ["Serving", (each) => (isLive(each) ? badge("live") : switchButton(each)), "number"],
  ];
  const rows = endpoint.versions.map((each) => ({ ...each, id: `version ${each.version}` }));
  return card("Versions", table(columns, rows, { isChosen: isLive }));
}

/** The service answers only once the model is warm. */
function whileLoading(button, reply) {
  button.dataset.note = "loading…";
  return reply.finally(() => delete button.dataset.note);
}

export function serveButton(job) {
  const serve = async (button, signal) => {
    const { data } = await get("endpoints", signal);
    const name = h("input", { name: "name", required: true, pattern: "[a-z0-9][a-z0-9._\\-]{0,62}", list: "endpoint-names", autocomplete: "off" });
    const [devices, outcome] = [select("devices", [["0", "A CPU process"], ["1", "One device, which jobs cannot use meanwhile"]]), h("small.muted", { role: "status" })];
    const existing = () => data.find((each) => each.name === name.value);
    name.oninput = () => {
      if (existing()) devices.value = existing().devices;
      patch(outcome, existing() && `This job will replace version ${existing().version} of that endpoint.`);
    };
    const form = h(
      "div.stack",
      field("Name", name, "Small letters, digits, dots, dashes and underscores."),
      h("datalist", { id: "endpoint-names" }, data.filter(mayChange).map((each) => h("option", { value: each.name }))),
      field("Runs on", devices),
      outcome,
    );
    if (!(await confirmed("Serve this model at an endpoint", form, "Make it live", "primary"))) return;
    const body = { job: job.id, devices: Number(devices.value), idle_seconds: existing()?.idle_seconds };
    await whileLoading(button, call("PUT", `endpoints/${name.value}`, { body }));
    if (!signal.aborted) location.hash = `#/endpoints/${name.value}`;
  };
  return action("Serve", serve);
}
