// Light or dark: the system's choice, until the operator makes another.

import { byId } from "./dom.js";

const KEY = "retinue-theme";
const system = matchMedia("(prefers-color-scheme: dark)");

const isDark = () => (localStorage.getItem(KEY) ?? (system.matches && "dark")) === "dark";

function apply() {
  document.documentElement.style.colorScheme = isDark() ? "dark" : "light";
  byId("theme").textContent = isDark() ? "Light" : "Dark";
}

byId("theme").onclick = () => {
  localStorage.setItem(KEY, isDark() ? "light" : "dark");
  apply();
};
system.onchange = apply;
apply();
