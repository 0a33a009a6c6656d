// The token lives as long as the tab, and leaves the page only in the Authorization header.

import { byId, render } from "./dom.js";
import { drawNow, nothingRead, state } from "./state.js";

const KEY = "retinue-token";

/** It is empty for an operator whom the server knows without one, and `null` when signed out. */
export const token = () =>
  sessionStorage.getItem(KEY) ?? ("signedIn" in document.body.dataset ? "" : null);

/** A browser never sends a link's fragment. We also take it out of the address bar. */
export function takeTokenFromLink() {
  const given = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  if (given === null) return;
  history.replaceState(null, "", location.pathname);
  accept(given);
}

function accept(given) {
  if (!/^[ -~]+$/.test(given)) return askForToken("A token has only ASCII characters.");
  sessionStorage.setItem(KEY, given);
  byId("sign-in").close();
  state.link = "connecting";
}

export function askForToken(refusal = "") {
  sessionStorage.removeItem(KEY);
  delete document.body.dataset.signedIn;
  state.link = "signed out";
  forget();
  byId("refusal").textContent = refusal;
  if (!byId("sign-in").open) byId("sign-in").showModal();
  drawNow();
}

/** Nothing that an earlier token gave may stay readable behind the dialog. */
function forget() {
  state.conversation?.close();
  Object.assign(state, nothingRead());
  for (const id of ["opening", "clearing"]) byId(id).close();
  for (const id of ["kinds", "clearing-title", "notice"]) render(byId(id));
  for (const id of ["kind", "id", "filter"]) byId(id).value = "";
}

export function onSignIn(signedIn) {
  byId("sign-in").onsubmit = (event) => {
    event.preventDefault();
    accept(byId("token").value.trim());
    byId("token").value = "";
    signedIn();
  };
}
