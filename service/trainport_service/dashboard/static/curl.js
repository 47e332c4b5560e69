// The command that does from a shell what a page does.

import { urlOf } from "./api.js";
import { prettyJson } from "./json.js";
import { currentKey } from "./key.js";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** It names the key's variable and never holds the key, so it is safe to share. */
export function curlOf(path, body) {
  return [
    `curl ${quoted(urlOf(path).href)}`,
    currentKey() && '-H "Authorization: Bearer $TRAINPORT_API_KEY"',
    "-H 'Content-Type: application/json'",
    `-d ${quoted(prettyJson(body, "  "))}`,
  ]
    .filter(Boolean)
    .join(" \\\n  ");
}
