// Calls the service. Paths are relative to the page, and the key travels only in a header.

import { h } from "./dom.js";
import { askForKey, currentKey } from "./key.js";
import { visitSignal } from "./visit.js";

export class ApiError extends Error {
  /** `status` is 0 if no reply came. */
  constructor(status, problem) {
    const fallback = status ? `The reply was HTTP ${status}.` : "The service does not answer.";
    super(problem?.detail ?? fallback);
    this.status = status;
    this.code = problem?.code;
    this.errors = problem?.errors ?? [];
  }

  /** Whether the service is away, by its own word or by that of a proxy. */
  get isOutage() {
    return this.status === 0 || [502, 503, 504].includes(this.status);
  }

  /** Whether another key would help. A worker's key can read nothing here. */
  get wantsKey() {
    return this.status === 401 || this.code === "wrong_role";
  }
}

export function urlOf(path, query = {}) {
  const url = new URL(`v1/${path}`, document.baseURI);
  for (const [name, value] of Object.entries(query)) {
    if (value != null && value !== "") url.searchParams.set(name, value);
  }
  return url;
}

/** For a failure of `fetch`, or of reading its reply. */
export function lost(error) {
  throw error.name === "AbortError" ? error : new ApiError(0);
}

async function withKey(attempt) {
  const visit = visitSignal();
  for (;;) {
    const key = currentKey();
    try {
      return await attempt(key ? { Authorization: `Bearer ${key}` } : {});
    } catch (error) {
      if (!error.wantsKey) throw error;
      await askForKey(key, error.message);
      visit.throwIfAborted(); // What was asked for on a page that has been left is not sent again.
    }
  }
}

/** The `Response`, if it is a success. */
export function request(method, path, { query, body, headers, signal } = {}) {
  return withKey(async (credentials) => {
    const response = await fetch(urlOf(path, query), {
      method,
      signal,
      cache: "no-store",
      body: body && JSON.stringify(body),
      headers: { ...credentials, ...headers, ...(body && { "Content-Type": "application/json" }) },
    }).catch(lost);
    if (response.ok) return response;
    const problem = await response.json().catch(() => null);
    signal?.throwIfAborted();
    throw new ApiError(response.status, problem);
  });
}

export async function call(method, path, options) {
  const response = await request(method, path, options);
  return response.status === 204 ? null : response.json().catch(lost);
}

export const get = (path, signal, query) => call("GET", path, { query, signal });

/** Up to `most` items of a list, as one page. `by` is the field that `after` takes. */
export async function list(path, signal, { most = Infinity, by = "id", ...query } = {}) {
  const data = [];
  for (;;) {
    const page = await get(path, signal, { ...query, limit: Math.min(1000, most - data.length) });
    data.push(...page.data);
    if (!page.has_more || data.length >= most) return { data, has_more: page.has_more };
    query.after = data.at(-1)[by];
  }
}

/** Posts a form. Only XMLHttpRequest tells how far an upload has come. */
export function upload(path, query, form, onProgress, signal) {
  const send = (credentials) =>
    new Promise((resolve, reject) => {
      const transfer = Object.assign(new XMLHttpRequest(), { responseType: "json" });
      transfer.open("POST", urlOf(path, query));
      for (const header of Object.entries(credentials)) transfer.setRequestHeader(...header);
      transfer.upload.onprogress = ({ loaded, total }) => onProgress(loaded, total);
      transfer.onloadend = () => {
        if (signal.aborted) reject(signal.reason);
        else if (transfer.status >= 200 && transfer.status < 300) resolve(transfer.response);
        else reject(new ApiError(transfer.status, transfer.response));
      };
      signal.addEventListener("abort", () => transfer.abort());
      transfer.send(form);
    });
  return withKey(send);
}

/** Saves a reply as a file. A plain link could not carry the key. */
export async function download(path, filename, { query, onProgress } = {}) {
  const response = await request("GET", path, { query });
  let received = 0;
  const counter = new TransformStream({
    transform(chunk, controller) {
      onProgress?.((received += chunk.length));
      controller.enqueue(chunk);
    },
  });
  const headers = { "Content-Type": "application/octet-stream" };
  const blob = await new Response(response.body.pipeThrough(counter), { headers }).blob().catch(lost);
  const href = URL.createObjectURL(blob);
  h("a", { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
