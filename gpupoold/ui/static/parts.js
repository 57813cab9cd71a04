// The small pieces that the page and its explanations share.

import { h } from "./dom.js";

// The letters are those of `gpupoold status`, so that nothing depends on colour.
export const STATES = {
  tenant: ["T", "held by a tenant"],
  lent: ["L", "lent to a borrower"],
  pending: ["p", "set aside for a borrower that is not bound yet"],
  draining: ["d", "held by a borrower that is leaving"],
  kept: ["k", "kept for a waiting tenant"],
  cooling: ["c", "in its cooldown, or on a node that is recovering"],
  free: ["·", "idle, and not lent"],
  skipped: ["x", "idle, on a node that is not lent from"],
};
const MAX_DRAWN = 16;

const numbers = new Intl.NumberFormat("en");
const clocks = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });

export const number = (count) => numbers.format(count);
export const some = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const clock = (seconds) => clocks.format(seconds * 1000);
export const sum = (counts) => counts.reduce((total, each) => total + each, 0);
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const hrefOf = (kind, name) => `#${new URLSearchParams({ kind, name })}`;
export const link = (kind, name) => h("a", { href: hrefOf(kind, name), "data-key": name }, name);
export const notice = (tone, ...text) => h("p", { class: `notice ${tone}` }, text);
export const badge = (tone, text) => h("span", { class: `badge ${tone}` }, text);

export function mark(state) {
  return h("i", { class: `gpu ${state}`, "aria-hidden": true }, STATES[state][0]);
}

const inUse = (gpus) => Object.keys(STATES).filter((state) => gpus[state] > 0);

function picture(kind, gpus, parts) {
  const label = inUse(gpus).map((state) => `${number(gpus[state])} ${state}`).join(", ");
  return h("span", { class: kind, role: "img", "aria-label": label || "no GPUs" }, parts);
}

export function gpuCounts(gpus) {
  const each = (state) => h("span", {}, mark(state), h("b", {}, number(gpus[state])), ` ${state}`);
  return h("span", { class: "counts" }, inUse(gpus).map(each));
}

export function gpuMap(gpus) {
  if (sum(Object.values(gpus)) > MAX_DRAWN) return gpuCounts(gpus);
  const marks = (state) => Array.from({ length: gpus[state] }, () => mark(state));
  return picture("map", gpus, inUse(gpus).map(marks));
}

export function gpuBar(gpus) {
  const part = (state) =>
    h("i", { class: `gpu ${state}`, style: `flex-grow: ${gpus[state]}` }, STATES[state][0]);
  return picture("bar", gpus, inUse(gpus).map(part));
}
