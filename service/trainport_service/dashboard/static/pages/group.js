// What the pages of a comparison and of a sweep have in common.

import { call } from "../api.js";
import { mayChange } from "../caller.js";
import { h } from "../dom.js";
import { nameOf, workOf } from "../format.js";
import { hasEnded, History } from "../history.js";
import { fewAtOnce } from "../live.js";
import { datasetNames } from "../names.js";
import { action, badge, confirmed, deleteButton, dotted, heading, jobLink, notice, when } from "../widgets.js";

// Always the same array, since a board redraws when it is given another.
const NO_EPOCHS = [];

/** `noun` is `comparison` or `sweep`. */
export function groupHeader(noun, group, refresh) {
  const { id, status, status_reason } = group;
  const path = `${noun}s/${id}`;
  const cancel = async () => {
    if (!(await confirmed(`Cancel this ${noun}?`, "All of its jobs that have not ended are cancelled.", `Cancel ${noun}`))) return;
    await call("POST", `${path}/cancel`);
    refresh();
  };
  return [
    heading(
      [nameOf(group), badge(status)],
      dotted(noun, workOf(group.job, datasetNames), group.owner, when(group.created_at), h("code", id)),
      mayChange(group) &&
        (hasEnded(group)
          ? deleteButton(noun, path, "Its jobs go with it, with their weights and curves.", "#/experiments")
          : action("Cancel", cancel, { class: "danger" })),
    ),
    status_reason && notice(status === "failed" ? "error" : "info", null, status_reason),
  ];
}

export const memberLink = ({ job_id }, text) => (job_id ? jobLink(job_id, text) : text);

/** For the other statuses, the reason adds nothing. */
export const reasonOf = ({ status, status_reason }) => ["failed", "queued"].includes(status) && status_reason;

/** The epochs of a group's jobs. */
export class Histories {
  #byJob = new Map();

  /** Asks only for the members that are running or have changed. */
  async sync(members, signal) {
    await fewAtOnce(members.filter(({ job_id }) => job_id), async ({ job_id, status, epochs }) => {
      if (epochs === 0) return;
      if (!this.#byJob.has(job_id)) this.#byJob.set(job_id, new History(job_id));
      const stamp = `${status} ${epochs ?? (status === "running" && Date.now())}`;
      await this.#byJob.get(job_id).sync(stamp, signal).catch((error) => {
        if (error.status !== 404) throw error; // It was deleted a moment ago.
      });
    });
  }

  of({ job_id }) {
    return this.#byJob.get(job_id)?.epochs ?? NO_EPOCHS;
  }
}
