// Keeps the page up to date, and answers its controls.

import { h, show } from "./dom.js";
import { explanation } from "./explanation.js";
import { drawCluster } from "./overview.js";
import { badge, capital, clock, notice } from "./parts.js";

const SILENCE = 45_000; // ms; the server answers every few seconds even if nothing changes
const RETRY = 1000;
const REST = 4; // times as long as an explanation took, before it is asked for again
const GONE = "gpupoold ui does not answer; check that it still runs";

const dialog = document.querySelector("dialog");
const search = document.getElementById("search");
const filter = { search: "", state: "", page: 1 };
const frames = new EventTarget();
let shownAt; // the time of what is on the page

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const next = (target, event) =>
  new Promise((resolve) => target.addEventListener(event, resolve, { once: true }));

// Gives null if no answer comes.
async function ask(path, query, stop) {
  const signal = AbortSignal.any([stop, AbortSignal.timeout(SILENCE)]);
  const answer = fetch(`${path}?${new URLSearchParams(query)}`, { signal });
  return answer.then((response) => response.json()).catch(() => null);
}

// Each call of the result stops what the last one began.
function restartable(loop) {
  let running;
  return () => {
    running?.abort();
    running = new AbortController();
    loop(running.signal);
  };
}

const followCluster = restartable(async (stop) => {
  let after = "";
  // A browser has only six connections for all its tabs, so a hidden one holds none.
  while (!document.hidden) {
    const state = await ask("state", { ...filter, after }, stop);
    if (stop.aborted) return;
    after = state?.version ?? "";
    if (after === "") {
      drawConnection(false, state?.error ?? GONE);
      await sleep(RETRY);
    } else {
      draw(state);
      frames.dispatchEvent(new Event("frame"));
    }
  }
});

function draw({ server, namespace, live, problem, cluster }) {
  document.querySelector("main").hidden = !cluster;
  shownAt = cluster?.time;
  if (cluster) {
    filter.page = cluster.nodes.page;
    drawCluster(cluster, namespace, filter);
  }
  show("where", `${server} · ${namespace}`);
  drawConnection(live, capital(problem));
}

// What is not live, and has no problem, is being read.
function drawConnection(live, problem) {
  const [tone, word] = live ? ["good", "Live"] : problem ? ["bad", "Not connected"] : ["", "Reading"];
  const cause = problem ? `${problem}.` : "Reading the cluster…";
  const old = shownAt && ` This is the state at ${clock(shownAt)}.`;
  document.body.classList.toggle("old", !live);
  show("connection", badge(tone, word));
  for (const id of ["problem", "old"]) {
    show(id, !live && notice(tone, h("b", {}, cause), old, problem && " The page keeps trying."));
  }
}

// The address says what is explained, so that links, Back and reloading work.
const followSubject = restartable(async (stop) => {
  const { kind, name } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  if (!kind || !name) return dialog.close();
  show("subject", h("small", {}, kind), " ", name);
  show("explanation", h("p", { class: "note" }, "Asking…"));
  dialog.showModal();
  document.getElementById("close").focus(); // the link that was followed may have been in here
  while (!stop.aborted) {
    const [began, changed] = [performance.now(), next(frames, "frame")];
    const facts = await ask("explain", { kind, name }, stop);
    if (facts) show("explanation", facts.error ? notice("", facts.error) : explanation(facts));
    await Promise.all([changed, sleep(REST * (performance.now() - began))]);
  }
});

function narrow(change) {
  Object.assign(filter, { page: 1 }, change);
  followCluster();
}

search.addEventListener("input", () => narrow({ search: search.value }));
document.getElementById("nodes").addEventListener("click", ({ target }) => {
  const { state, page } = target.closest("button:not([aria-disabled=true])")?.dataset ?? {};
  if (state) narrow({ state: state === filter.state ? "" : state });
  if (page) narrow({ page });
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== search && !dialog.open) {
    event.preventDefault();
    search.focus();
  }
});
document.getElementById("close").addEventListener("click", () => dialog.close());
dialog.addEventListener("mousedown", ({ target }) => target === dialog && dialog.close());
dialog.addEventListener("close", () => {
  if (dialog.open || !location.hash.includes("=")) return;
  history.replaceState(null, "", location.pathname);
  followSubject();
});
document.addEventListener("visibilitychange", followCluster);
window.addEventListener("hashchange", followSubject);
followCluster();
followSubject();
