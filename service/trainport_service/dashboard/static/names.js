// The names of datasets, which a spec knows only by id.

import { list } from "./api.js";
import { uniqueNames } from "./format.js";

const NEWEST = 200;

export const datasetNames = new Map();

/** Asks once for each new id. A dataset that is deleted, or very old, stays nameless. */
export async function learnNames(specs, signal) {
  const ids = specs.map(({ dataset }) => dataset?.id).filter((id) => id && !datasetNames.has(id));
  if (!ids.length) return;
  const { data } = await list("datasets", signal, { most: NEWEST });
  for (const id of ids) datasetNames.set(id, null);
  for (const [id, name] of uniqueNames(data)) datasetNames.set(id, name);
}
