// Who is signed in, so that pages offer only what the service would allow.

import { get } from "./api.js";
import { patch } from "./dom.js";
import { currentKey } from "./key.js";

/** As `GET /v1/me` gives it. */
export const caller = {};
let knownKey;

/** Asks once for each key. */
export async function learnCaller(signal) {
  if (currentKey() === knownKey) return;
  Object.assign(caller, await get("me", signal));
  knownKey = currentKey();
  patch(document.getElementById("caller"), knownKey && `${caller.owner} (${caller.role})`);
}

export const isAdmin = () => caller.role === "admin";

export const mayChange = ({ owner }) => isAdmin() || owner === caller.owner;

/** For a spec with its defaults filled in. */
export const maySubmit = ({ script, model, dataset, loss }) =>
  caller.allow_code || !(script || [model, dataset, loss].some((part) => part?.name === "custom"));
