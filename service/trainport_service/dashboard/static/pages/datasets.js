// The uploads, and the form that adds one.

import { call, list, upload } from "../api.js";
import { fill, h, patch } from "../dom.js";
import { bytes, count, NOTHING, uniqueNames } from "../format.js";
import { clearFaults, field, select, showFaults } from "../forms/fields.js";
import { poll } from "../live.js";
import { badge, card, empty, heading, meter, notice, table, when } from "../widgets.js";

const ROWS = 100;
const columnsOf = (names) => [
  ["Name", ({ id, owner }) => [h("a", { href: `#/datasets/${id}` }, names.get(id)), h("small", owner)], "lead"],
  ["Status", ({ status }) => badge(status)],
  ["Kind", ({ kind, layout }) => layout ?? kind ?? NOTHING, "wide"],
  ["Rows", ({ rows }) => count(rows), "number"],
  ["Size", ({ size_bytes }) => bytes(size_bytes), "number wide"],
  ["Uploaded", ({ created_at }) => when(created_at), "number wide"],
];

export function datasetsPage(page) {
  page.title("Datasets");
  const body = h("div.stack");
  page.memory.most ??= ROWS;
  const showMore = () => {
    page.memory.most += ROWS;
    refresh();
  };
  fill(page.root, heading("Datasets"), card("Upload", uploadForm(page)), body);

  const refresh = poll(page, async () => {
    const { data, has_more } = await list("datasets", page.signal, { most: page.memory.most });
    const more = has_more && h("footer", h("button.link", { onclick: showMore }, "Show more"));
    const advice = h("p", "The built-in sets, such as Fashion-MNIST and CIFAR-10, need none.");
    patch(body, data.length ? card("Uploads", [table(columnsOf(uniqueNames(data)), data), more]) : empty("No uploads yet", advice));
    return data.some(({ status }) => status === "processing") ? 1 : 10;
  });
}

function uploadForm(page) {
  const file = h("input", { type: "file", name: "file", required: true });
  const oninput = () => (file.required = url.value.trim() === "");
  const url = h("input", { name: "url", placeholder: "s3://bucket/key or hf://datasets/owner/name/file", oninput });
  const source = field("Or import from a URL", url, "Only from the places that the operator allows. A folder ends with a slash.");
  const kinds = "A table (CSV, TSV, xlsx, Parquet, JSON Lines), a file of chats, a zip or tar of class folders of images, or an .npz of x and y.";
  const zone = dropZone(file, field("Choose a file, or drop it here", file, kinds));
  const [send, state] = [h("button.primary", "Upload"), h("div.stack", { role: "status" })];

  const onProgress = (sent, total) => {
    const text = sent < total ? `Sent ${bytes(sent)} of ${bytes(total)}. Leaving this page stops it.` : "Reading it…";
    patch(state, h("small.muted", text, meter(sent / total, "Upload")));
  };
  const importFrom = (sent) => {
    patch(state, h("small.muted", "Importing it…"));
    return call("POST", "datasets", { body: Object.fromEntries(sent), signal: page.signal });
  };
  const onsubmit = async (event) => {
    event.preventDefault();
    clearFaults(form);
    const sent = new FormData();
    for (const [name, value] of new FormData(form)) {
      const isChosen = name !== "file" || file.files.length > 0;
      if (isChosen && (["name", "url"].includes(name) ? value.trim() : value) !== "") sent.append(name, name === "url" ? value.trim() : value);
    }
    send.disabled = true;
    try {
      const { id } = await (sent.has("file") ? upload("datasets", {}, sent, onProgress, page.signal) : importFrom(sent));
      location.hash = `#/datasets/${id}`;
    } catch (error) {
      fill(state, showFaults(form, error).map((message) => notice("error", null, message)));
    } finally {
      send.disabled = false;
    }
  };
  const form = h("form.stack.padded", { onsubmit }, zone, source, readOptions(), state, h("div.actions", send));
  return form;
}

function dropZone(input, content) {
  const zone = h("div.drop", content);
  const hover = (isOver) => (event) => {
    event.preventDefault();
    zone.classList.toggle("over", isOver);
  };
  zone.ondragover = hover(true);
  zone.ondragleave = hover(false);
  zone.ondrop = (event) => {
    hover(false)(event);
    if (event.dataTransfer.files.length === 1) input.files = event.dataTransfer.files;
  };
  return zone;
}

function readOptions() {
  const text = (label, name, placeholder = "detect") => field(label, h("input", { name, placeholder }));
  const choice = (label, name, options) => field(label, select(name, [["", "detect"], ...options]));
  return h(
    "details",
    h("summary", "Name, and how to read it"),
    h(
      "div.fields",
      text("Name", "name", "the file's own"),
      choice("First row", "header", [["true", "column names"], ["false", "data"]]),
      text("Column names", "columns", "a,b,c"),
      text("Column types", "types", "zip:category"),
      choice("Delimiter", "delimiter", ["comma", "semicolon", "tab", "space", "|"]),
      text("Encoding", "encoding"),
      choice("Decimal mark", "decimal", [[".", "point"], [",", "comma"]]),
      choice("Order of dates", "date_order", ["dmy", "mdy", "ymd"]),
      text("More spellings of missing", "missing", "-999"),
      text("Lines above the table", "skip_rows"),
      text("Sheet", "sheet"),
    ),
  );
}
