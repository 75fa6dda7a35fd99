// A scheduled service's runs.

import { count, figure } from "./format.js";
import { ago, empty, prose, section, state, table } from "./parts.js";
import { html, nothing } from "./vendor/lit-html.js";

/** @import { Schemas } from "./api.js" */

/** @param {Schemas["ScheduleStatus"]} schedule */
export function runSummary({ next, runs }) {
  const last = runs.findLast((it) => it.ended_at);
  return html`${last?.ended_at ? html`Last run: ${state(last.result)} ${ago(last.ended_at)}.` : nothing}
    ${next ? html`Next run: ${ago(next)}.` : "No run is scheduled."}`;
}

/** @param {Schemas["ScheduleStatus"]} schedule */
export function runList({ cron, runs }) {
  /** @param {Schemas["Run"]} run */
  const row = (run) => [
    run.number,
    state(run.result, run.result === "running" ? "busy" : undefined),
    ago(run.started_at),
    run.ended_at ? figure((Date.parse(run.ended_at) - Date.parse(run.started_at)) / 1000, " s") : "–",
    prose([run.error, run.skipped > 0 && `${count(run.skipped, "run")} skipped`].filter(Boolean).join("; ") || "–"),
  ];
  const content =
    runs.length > 0
      ? table(["Run", "Result", "Started", "Duration", "Notes"], runs.toReversed().map(row))
      : empty("No runs yet.");
  return section("Runs", content, html`<span class="muted">Schedule: <code>${cron}</code></span>`);
}
