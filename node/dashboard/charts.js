// Which charts a service and a node have.

import { path } from "./api.js";
import { chart } from "./chart.js";
import { bytes, figure, millis, percent, rate } from "./format.js";
import { followHistory } from "./history.js";
import { html } from "./vendor/lit-html.js";

/** @import { Schemas } from "./api.js" */
/** @import { Measure } from "./history.js" */
/** @import { Live } from "./live.js" */

const CPU = "CPU (100% is one core)";

/** @type {Measure<Schemas["ServiceHistory"]>[]} */
const TRAFFIC = [
  {
    title: "Requests",
    // By the second, a quiet hour would be rounded to none.
    series: { all: (it) => (it.requests == null ? null : (60 * it.requests) / it.seconds) },
    format: (it) => figure(it, "/min"),
  },
  {
    title: "Errors",
    series: { all: (it) => (it.requests && it.errors != null ? it.errors / it.requests : null) },
    format: percent,
  },
  { title: "Latency", series: { median: (it) => it.latency_p50_ms, p99: (it) => it.latency_p99_ms }, format: millis },
];

/** @type {Measure<Schemas["ServiceHistory"]>[]} */
const TASKS = [
  { title: CPU, series: { all: (it) => it.cpu }, format: percent },
  { title: "Memory", series: { all: (it) => it.memory_bytes }, format: bytes },
  { title: "Restarts", series: { all: (it) => it.restarts }, format: figure, isCount: true },
];

/** @type {Measure<Schemas["NodeHistory"]>[]} */
const HOST = [
  { title: CPU, series: { all: (it) => it.cpu }, capacity: (it) => it.cpus, format: percent },
  { title: "Memory", series: { all: (it) => it.memory_bytes }, capacity: (it) => it.memory_total_bytes, format: bytes },
  { title: "Disk", series: { all: (it) => it.disk_bytes }, capacity: (it) => it.disk_total_bytes, format: bytes },
];

/**
 * @param {Live} live
 * @param {string} name
 * @param {ReturnType<typeof import("./usage.js").followUsage>} usage
 * @param {import("./live.js").Feed<Schemas["Why"]>} why
 */
export function serviceCharts(live, name, { series, restarts }, why) {
  const liveCharts = () => html`<div class="charts">
    ${chart("Requests", [series("all", "requests")], rate)}
    ${chart("Errors", [series("all", "errors", why.data?.decisions)], percent)}
    ${chart("Latency", [series("median", "median", why.data?.decisions), series("p99", "p99")], millis)}
    ${chart(CPU, [series("all", "cpu")], percent)}
    ${chart("Memory", [series("all", "memory")], bytes)}
    ${chart("Restarts", [restarts()], figure, { isCount: true })}
  </div>`;
  const route = path`history?service=${name}`;
  return followHistory(live, { route, measures: [...TRAFFIC, ...TASKS], usual: "live", liveCharts });
}

/**
 * A scheduled service has no task for most of the time, so it has no live charts.
 * @param {Live} live
 * @param {string} name
 */
export const scheduleCharts = (live, name) =>
  followHistory(live, { route: path`history?service=${name}`, measures: TASKS, usual: "2d" });

/**
 * @param {Live} live
 * @param {string} name
 */
export const nodeCharts = (live, name) =>
  followHistory(live, { route: path`node-history?node=${name}`, measures: HOST, usual: "12h" });
