// Draws each section of the page from what /state gave.

import { h, show } from "./dom.js";
import {
  STATES, badge, capital, clock, gpuBar, gpuCounts, gpuMap, hrefOf, link, mark, notice, number,
  some, sum,
} from "./parts.js";
import { weekGrid } from "./week.js";

const PHASES = { Active: "good", Draining: "warn", Invalid: "bad" };

const empty = (text) => h("p", { class: "card empty" }, text);
const note = (...text) => h("p", { class: "note" }, text);
const list = (items, otherwise) =>
  items.length ? h("ul", { class: "card rows" }, items) : empty(otherwise);

export function drawCluster(cluster, namespace, filter) {
  const { pools, nodes, workloads, tenants, drains } = cluster;
  show("warnings", cluster.warnings.map((each) => notice("warn", capital(each), ".")));
  show("totals", totals(cluster));
  show("pool-list", pools.length ? pools.map(pool) : empty(`No pools in namespace ${namespace}.`));
  show("legend", Object.keys(STATES).map((each) => legend(each, cluster.states, filter.state)));
  show("pager", pager(nodes));
  show("node-list", nodes.rows.length
    ? h("ul", { class: "nodes" }, nodes.rows.map((each) => node(each, pools.length > 1)))
    : empty(nodes.total ? "No node matches." : "No node has GPUs."));
  show("workload-list", list(workloads.map(workload), `No workloads in namespace ${namespace}.`));
  const unlisted = tenants.total - tenants.rows.length;
  show("tenant-list",
    list(tenants.rows.map(tenant), "No tenant is waiting for GPUs."),
    unlisted > 0 && note(`and ${number(unlisted)} more`));
  show("drain-list", drains.problem
    ? notice("warn", capital(drains.problem), ".")
    : list(drains.rows.map(drain), "No drain in the pools' Events."));
}

function totals({ pools, workloads, tenants }) {
  const total = (rows, key) => sum(rows.map((each) => each[key] ?? 0));
  const [gpus, idle, lent] = ["gpus", "idle", "lent"].map((key) => total(pools, key));
  const wanted = sum(workloads.map((each) => each.desired ?? each.ready));
  const share = (part, whole) => (whole ? ` (${Math.round((100 * part) / whole)}%)` : "");
  const tile = (title, value, detail) =>
    h("div", { class: "card" },
      h("dt", {}, title), h("dd", {}, h("b", {}, number(value)), " ", detail));
  return h("dl", {},
    tile("GPUs lent", lent, `of ${number(idle)} idle${share(lent, idle)}`),
    tile("Held by tenants", gpus - idle, `of ${number(gpus)} in pools${share(gpus - idle, gpus)}`),
    tile("Replicas ready", total(workloads, "ready"), `of ${number(wanted)} wanted`),
    tile("Tenants waiting", tenants.total, ""));
}

function pool(facts) {
  const { name, phase, connection, states } = facts;
  return h("article", { class: "card pool", "data-key": name },
    h("div", {},
      h("div", { class: "title" },
        h("h3", {}, link("pool", name)),
        badge(PHASES[phase] ?? "", phase),
        connection && connection !== "Connected" && badge("warn", `Hub: ${connection}`)),
      note(`${some(facts.nodes, "node")} · ${some(facts.gpus, "GPU")} · `,
        `may lend ${number(facts.limit)}`),
      facts.gpus > 0 && [gpuBar(states), gpuCounts(states)],
      h("p", { class: "message" }, facts.message),
      facts.overlap && note(facts.overlap)),
    facts.week && weekGrid(facts.week));
}

function legend(state, counts, chosen) {
  const attributes = { "data-state": state, "aria-pressed": state === chosen };
  return h("button", { type: "button", title: capital(STATES[state][1]), ...attributes },
    mark(state), `${state} `, h("b", {}, number(counts[state])));
}

function pager({ rows, first, found, total, page, pages }) {
  // Not `disabled`, which would take the focus away at the last page.
  const turn = (text, to) =>
    h("button", { type: "button", "data-page": to, "aria-disabled": to < 1 || to > pages }, text);
  const range = pages > 1 ? `${number(first)}–${number(first + rows.length - 1)} of ` : "";
  const among = found < total ? `, out of ${number(total)}` : "";
  return [
    (range || among) && h("span", { class: "note" }, range, some(found, "node"), among),
    pages > 1 && [turn("Previous", page - 1), turn("Next", page + 1)],
  ];
}

function node({ name, pool, gpus, workloads, note: cause }, namePool) {
  const detail = [namePool && pool, workloads.join(", ")].filter(Boolean).join(" · ");
  return h("li", { "data-key": `${pool}/${name}` },
    h("a", { class: "card node", href: hrefOf("node", name) },
      h("b", {}, name),
      gpuMap(gpus),
      [detail, cause].map((text) => text && h("span", { class: "note", title: text }, text))));
}

function workload({ name, model, ready, desired, invalid, summary }) {
  const tone = invalid ? "bad" : ready < desired ? "warn" : ready ? "good" : "";
  const count = desired == null ? number(ready) : `${number(ready)} of ${number(desired)}`;
  return h("li", { "data-key": name },
    h("div", { class: "title" },
      h("h3", {}, link("workload", name)), badge(tone, invalid ? "Invalid" : `${count} ready`)),
    model && note(model),
    !(tone === "good" && desired) && h("p", { class: "message" }, summary));
}

function tenant({ kind, name, pods, gpus, message }) {
  return h("li", { "data-key": `${kind} ${name}` },
    h("div", { class: "title" },
      h("h3", {}, link("tenant", name)), gpus > 0 && badge("", some(gpus, "GPU"))),
    kind !== "pod" && note(`${kind} · ${some(pods, "pod")}`),
    message ? h("p", { class: "message" }, message) : note("no pool reports room for it"));
}

function drain({ time, pool, node, reason, cause, tenant, borrowers }) {
  const at = tenant ? cause.indexOf(tenant) : 0;
  const who = borrowers.length > 1 ? some(borrowers.length, "borrower") : borrowers[0];
  return h("li", { "data-key": `${time} ${node} ${cause}` },
    h("div", { class: "title" }, h("h3", {}, reason), h("time", { class: "note" }, clock(time))),
    h("p", { class: "message" },
      tenant ? [cause.slice(0, at), link("tenant", tenant), cause.slice(at + tenant.length)] : cause),
    note(h("span", { title: borrowers.join(", ") }, who),
      " on ", link("node", node), " in ", link("pool", pool)));
}
