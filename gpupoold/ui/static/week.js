// A pool's windows, as a row for each day.

import { h } from "./dom.js";
import { capital } from "./parts.js";

const BLACKOUTS = 3;

function percentOfDay(clock) {
  const [hours, minutes] = clock.split(":").map(Number);
  return (hours * 60 + minutes) / 14.4;
}

function windowOf(span) {
  const [start, end] = span.split("-").map(percentOfDay);
  return h("i", { class: "window", title: span, style: `left: ${start}%; width: ${end - start}%` });
}

function dayRow(day, spans, now) {
  const today = day === now.day;
  const label = `${capital(day)}: ${spans.length ? `open ${spans.join(", ")}` : "closed"}`;
  const style = `left: ${percentOfDay(now.clock)}%`;
  return h("div", { class: today ? "day today" : "day", role: "img", "aria-label": label },
    h("span", {}, capital(day)),
    h("span", { class: "hours" },
      spans.map(windowOf),
      today && h("i", { class: "now", title: `Now, ${now.clock}`, style })));
}

export function weekGrid({ timezone, days, now, next, blackouts }) {
  const open = Object.values(days).every(([span]) => span === "00:00-24:00");
  const more = blackouts.length - BLACKOUTS;
  return h("div", { class: "week" },
    h("div", { class: "axis", "aria-hidden": true },
      ["00", "06", "12", "18", "24"].map((hour) => h("span", {}, hour))),
    Object.entries(days).map(([day, spans]) => dayRow(day, spans, now)),
    h("p", {}, h("b", {}, next ? capital(next) : open ? "Always open" : "Open hours")),
    h("p", {}, `${timezone} time`),
    blackouts.slice(0, BLACKOUTS).map((each) => h("p", {}, `Closed ${each}`)),
    more > 0 && h("p", {}, `and ${more} more`));
}
