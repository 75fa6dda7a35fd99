// A service's resource usage and traffic over time. The mesh keeps no history, so this starts when the page opens.

import { path } from "./api.js";
import { sum } from "./format.js";

/** @import { Schemas } from "./api.js" */
/** @typedef {Schemas["TaskStats"]} Stats */

const KEPT_FOR = 10 * 60_000;
const SERVICES_KEPT = 8;

/** @param {Stats[]} tasks */
export function total(tasks) {
  const requests = sum(tasks, (it) => it.requests_per_second);
  const serving = tasks.filter((it) => it.requests_per_second);
  const weighted = sum(serving, (it) => (it.latency_p50_ms ?? 0) * (it.requests_per_second ?? 0));
  return {
    requests,
    errors: requests ? (sum(tasks, (it) => it.errors_per_second) ?? 0) / requests : undefined,
    /** The mean of the tasks' medians, weighted by their requests. */
    median: requests && weighted != null ? weighted / requests : undefined,
    /** The slowest task's. */
    p99: requests ? Math.max(...serving.map((it) => it.latency_p99_ms ?? 0)) : undefined,
    cpu: sum(tasks, (it) => it.cpu),
    memory: sum(tasks, (it) => it.memory_bytes),
  };
}

/** @typedef {ReturnType<typeof total>} Totals */
/** @typedef {{at: number, all: Totals, byRevision: Map<number | undefined, Totals>}} Sample */

/** @type {Map<string, Sample[]>} */
const histories = new Map();

/**
 * Measuring costs the nodes more with each task, so large services are polled less often.
 * @param {Stats[]} tasks
 */
export const statsPause = (tasks) => Math.max(1_000, 50 * tasks.length);

/**
 * @param {import("./live.js").Live} live
 * @param {string} service
 * @param {import("./live.js").Feed<Schemas["ServiceStatus"]>} status
 */
export function followUsage(live, service, status) {
  const samples = histories.get(service) ?? [];
  histories.delete(service);
  histories.set(service, samples);
  for (const oldest of [...histories.keys()].slice(0, -SERVICES_KEPT)) histories.delete(oldest);

  /** @param {Stats[]} tasks */
  const received = (tasks) => {
    const revisions = new Map(status.data?.tasks.map((it) => [it.id, it.revision]));
    const groups = [...Map.groupBy(tasks, (it) => revisions.get(it.task))];
    const at = Date.now();
    samples.push({
      at,
      all: total(tasks),
      byRevision: new Map(groups.map(([revision, its]) => [revision, total(its)])),
    });
    samples.splice(
      0,
      samples.findIndex((it) => at - it.at <= KEPT_FOR),
    );
  };
  return {
    stats: live.feed(path`stats?service=${service}`, { pause: statsPause, received }),
    samples,
    /**
     * @param {string} name
     * @param {keyof Totals} key
     * @param {number} [revision]
     * @returns {import("./chart.js").Series}
     */
    series: (name, key, revision) => ({
      name,
      points: samples.map((it) => [it.at, (revision == null ? it.all : it.byRevision.get(revision))?.[key]]),
    }),
  };
}
