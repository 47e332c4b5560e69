// The API key: where it is kept, and how it is asked for.

import { h } from "./dom.js";

const ITEM = "trainport.key";
const forgetButton = document.getElementById("forget");
const otherTabs = new BroadcastChannel("trainport.sign-out");
let asking = null;

export const currentKey = () => sessionStorage.getItem(ITEM) ?? localStorage.getItem(ITEM);

function keep(key, storage) {
  sessionStorage.removeItem(ITEM);
  localStorage.removeItem(ITEM);
  if (key) storage.setItem(ITEM, key);
  forgetButton.hidden = !key;
}

/** Resolves once there is another key to try than the `refused` one. Callers share one dialog. */
export function askForKey(refused, reason) {
  if (!asking && currentKey() !== refused) return Promise.resolve();
  asking ??= new Promise((resolve) => {
    keep(null);
    const key = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*" });
    const remember = h("input", { type: "checkbox" });
    const onsubmit = (event) => {
      event.preventDefault();
      keep(key.value.trim(), remember.checked ? localStorage : sessionStorage);
      dialog.remove();
      asking = null;
      resolve();
    };
    const form = h(
      "form.stack",
      { onsubmit },
      h("h2", { id: "key-title" }, "This service needs a key"),
      h("p.muted", "An admin makes one with ", h("code", "trainport keys create NAME"), "."),
      h("label.field", h("span", "API key"), key),
      refused && h("p.fault", { role: "alert" }, reason),
      h("label.check", remember, "Keep it in this browser, and not only in this tab"),
      h("button.primary", "Continue"),
    );
    // Nothing works without a key, so Escape does not get rid of the question.
    const onclose = () => dialog.isConnected && dialog.showModal();
    const dialog = h("dialog", { "aria-labelledby": "key-title", onclose }, form);
    document.body.append(dialog);
    dialog.showModal();
  });
  return asking;
}

function signOut() {
  keep(null);
  location.reload(); // What the key could read goes with it.
}

forgetButton.hidden = !currentKey();
forgetButton.onclick = () => {
  otherTabs.postMessage(null);
  signOut();
};
otherTabs.onmessage = () => asking || signOut();
