// The end of what a job's ranks have printed.

import { lost, request } from "../api.js";
import { h, patch } from "../dom.js";
import { count } from "../format.js";
import { isActive } from "../history.js";
import { poll } from "../live.js";
import { card, downloadButton } from "../widgets.js";

const LINES = 500;
const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

export class LogCard {
  #text = h("pre.wrapped", { tabindex: 0, hidden: true });
  #note = h("small.muted");
  #job;

  constructor(page) {
    const path = `jobs/${page.id}/logs`;
    const body = h("div.stack.padded", this.#text, this.#note);
    this.save = downloadButton("Download all", path, `${page.id}.log`);
    this.save.className = "quiet";
    this.element = card("Logs", body, this.save);
    this.refresh = poll(page, async () => {
      const reply = await request("GET", path, { query: { tail: LINES }, signal: page.signal });
      this.#show(await reply.text().catch(lost));
      return this.#job && isActive(this.#job) ? 2 : 30;
    });
  }

  follow(job) {
    if (this.#job && this.#job.status !== job.status) this.refresh();
    this.#job = job;
  }

  #show(text) {
    const box = this.#text;
    const wasAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
    // Lines would slip away from under a reader who has scrolled up.
    if (!wasAtEnd) return patch(this.#note, "Scroll to the end to follow new lines.");
    box.hidden = this.save.hidden = !text;
    patch(box, text.replace(TERMINAL_CODES, ""));
    box.scrollTop = box.scrollHeight;
    const isCut = text.split("\n").length > LINES;
    patch(this.#note, text ? isCut && `The last ${count(LINES)} lines.` : "The job has printed nothing.");
  }
}
