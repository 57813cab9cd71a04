// Lays out the facts of `gpupoold explain`, whatever they are.

import { h } from "./dom.js";
import { STATES, capital, gpuMap, link, number } from "./parts.js";

const ROWS = 100;
// The kind of thing that a fact or a column names. A column `name` goes by its table.
const KINDS = new Map(Object.entries({
  pool: "pool", pools: "pool", workload: "workload", workloads: "workload",
  tenants: "tenant", waitingTenants: "tenant",
  node: "node", like: "node", roomOn: "node", nominatedNode: "node", nodesNotLentFrom: "node",
}));

const isObject = (value) => typeof value === "object" && value !== null;
const isEmpty = (value) => value == null || value === "" || (isObject(value) && !Object.keys(value).length);
const isTable = (value) => Array.isArray(value) && isObject(value[0]);
const isName = (value) => /^\S{1,40}$/.test(value); // which a hyphen must not break
const label = (key) => capital(key.replace(/[A-Z]/g, " $&").toLowerCase()).replace(/gpu/i, "GPU");

export function explanation({ kind, name, summary, ...rest }) {
  const facts = Object.entries(rest).filter(([, value]) => !isEmpty(value));
  const short = facts.filter(([, value]) => !isTable(value));
  return [
    summary && h("p", { class: "summary" }, summary),
    short.length > 0 && h("dl", {}, short.map(([key, value]) =>
      h("div", { "data-key": key }, h("dt", {}, label(key)), h("dd", {}, cell(key, value))))),
    facts.filter(([, value]) => isTable(value)).map(([key, rows]) => table(key, rows)),
  ];
}

function table(key, rows) {
  const columns = Object.keys(rows[0]).filter((each) => rows.some((row) => !isEmpty(row[each])));
  const line = (row) => h("tr", { "data-key": row.name }, columns.map((each) =>
    h("td", { class: isName(row[each]) ? "whole" : null }, cell(each === "name" ? key : each, row[each]))));
  return h("section", { "data-key": key },
    h("h3", {}, label(key)),
    h("div", { class: "card scrolls" },
      h("table", {},
        h("thead", {}, h("tr", {}, columns.map((each) => h("th", { scope: "col" }, label(each))))),
        h("tbody", {}, rows.slice(0, ROWS).map(line)))),
    rows.length > ROWS && h("p", { class: "note" }, `and ${number(rows.length - ROWS)} more`));
}

function cell(key, value) {
  if (isEmpty(value)) return "–";
  if (Array.isArray(value)) return value.map((each, index) => [index > 0 && ", ", cell(key, each)]);
  if (isObject(value)) {
    const isMap = key === "gpus" && Object.keys(STATES).every((state) => state in value);
    return isMap ? gpuMap(value) : h("pre", {}, JSON.stringify(value, null, 2));
  }
  // A waiting tenant is written with its kind first, as in "pod team/train-0".
  if (KINDS.has(key) && typeof value === "string") return link(KINDS.get(key), value.split(" ").pop());
  return String(value);
}
