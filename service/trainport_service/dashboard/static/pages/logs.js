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
  #box = h("pre.wrapped", { tabindex: 0, hidden: true });
  #note = h("small.muted");
  #latest = "";
  #isFollowing = true;
  #job;

  constructor(page) {
    const path = `jobs/${page.id}/logs`;
    const box = this.#box;
    this.save = downloadButton("Download all", path, `${page.id}.log`);
    this.save.className = "quiet";
    this.element = card("Logs", h("div.stack.padded", box, this.#note), this.save);
    // Only scrolling up stops the following. A narrower window also moves the end out of sight.
    let lastTop = 0;
    box.onscroll = () => {
      const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
      this.#isFollowing = isAtEnd || (this.#isFollowing && box.scrollTop >= lastTop);
      lastTop = box.scrollTop;
      if (isAtEnd && box.textContent !== this.#latest) this.#show();
    };
    this.refresh = poll(page, async () => {
      const reply = await request("GET", path, { query: { tail: LINES }, signal: page.signal });
      this.#latest = (await reply.text().catch(lost)).replace(TERMINAL_CODES, "");
      this.#show();
      return this.#job && isActive(this.#job) ? 2 : 30;
    });
  }

  follow(job) {
    if (this.#job && (this.#job.status !== job.status || this.#job.attempt !== job.attempt)) this.refresh();
    this.#job = job;
  }

  #show() {
    const [box, text] = [this.#box, this.#latest];
    // Lines are added below a reader who has scrolled up, but none is taken from above.
    if (!this.#isFollowing && !text.startsWith(box.textContent)) {
      const catchUp = () => {
        this.#isFollowing = true;
        this.#show();
      };
      return patch(this.#note, h("button.link", { onclick: catchUp }, "Show the newer lines"));
    }
    box.hidden = this.save.hidden = !text;
    patch(box, text);
    if (this.#isFollowing) box.scrollTop = box.scrollHeight;
    const isCut = text.split("\n").length > LINES;
    patch(this.#note, text ? isCut && `The last ${count(LINES)} lines.` : "The job has printed nothing.");
  }
}
