// A service's resource usage and traffic by the second, from when the page opens.

import { path } from "./api.js";
import { answerOf } from "./decisions.js";
import { errorRate } from "./evidence.js";
import { sum } from "./format.js";

/** @import { Schemas } from "./api.js" */
/** @typedef {Schemas["TaskStats"]} Stats */

const KEPT_FOR = 10 * 60_000;
const SERVICES_KEPT = 8;
/** Counts further apart than this, as after a time in the background, say little of the present. */
const LONGEST_INTERVAL = 15_000;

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

/**
 * @typedef {object} Sample
 * @property {number} at
 * @property {Stats[]} tasks Kept only until the revision of each is known.
 * @property {Totals} all
 * @property {number} [restarts] Since the sample before.
 * @property {Map<number | undefined, Totals>} byRevision
 */

/** @type {Map<string, Sample[]>} */
const histories = new Map();

/**
 * The mesh's rates cover the one second in which it measures, and so miss what happens between two
 * calls. This returns a function that replaces them with the growth of each task's counts.
 */
export function rateMeter() {
  /** @type {Map<string, {requests: number, errors: number, highest: number}>} */
  let earlier = new Map();
  let earlierAt = Number.NEGATIVE_INFINITY;
  /** @type {(tasks: Stats[], at: number, isNew: (task: string) => boolean) => Stats[]} */
  return (tasks, at, isNew) => {
    const [before, interval] = [earlier, at - earlierAt];
    [earlier, earlierAt] = [new Map(), at];
    return tasks.map((it) => {
      const [requests, errors] = [it.requests ?? 0, it.errors ?? 0];
      const was = before.get(it.task) ?? (isNew(it.task) ? { requests: 0, errors: 0, highest: 0 } : undefined);
      earlier.set(it.task, { requests, errors, highest: Math.max(requests, was?.highest ?? 0) });
      // A count falls when a gateway forgets it or does not respond. Its return is no burst of requests.
      const isSteady = was && was.requests === was.highest && requests >= was.requests && errors >= was.errors;
      if (!isSteady || requests === 0 || interval <= 0 || interval > LONGEST_INTERVAL) return it;
      return {
        ...it,
        requests_per_second: (1_000 * (requests - was.requests)) / interval,
        errors_per_second: (1_000 * (errors - was.errors)) / interval,
      };
    });
  };
}

/**
 * What the judge counted of each revision that it turned down. Such a revision's tasks can come and go
 * between two samples, or before the first.
 * @param {Schemas["DecisionView"][]} decisions
 * @param {keyof Totals} key
 * @param {number} [revision] By default, both revisions together.
 * @returns {[number, number | undefined][]}
 */
function judgedDots(decisions, key, revision) {
  return decisions.flatMap(({ comparison, ...decision }) => {
    const at = Date.parse(decision.at);
    const isAgainst = ["rollback", "abort"].includes(answerOf(decision).action);
    if (!comparison || !isAgainst || Date.now() - at > KEPT_FOR) return [];
    const { new: fresh, stable, stable_is_earlier } = comparison.visitors;
    const sides = [
      ...([undefined, comparison.revision].includes(revision) ? [fresh] : []),
      ...([undefined, comparison.stable_revision].includes(revision) && !stable_is_earlier ? [stable] : []),
    ];
    const [requests = 0, errors = 0] = [sum(sides, (it) => it.requests), sum(sides, (it) => it.errors)];
    if (fresh.requests === 0 || requests === 0) return [];
    if (key === "errors") return [[at, errorRate({ requests, errors })]];
    // A request that got no answer has no latency.
    if (key !== "median" || sides.some((it) => it.requests > 0 && it.median_ms == null)) return [];
    return [[at, (sum(sides, (it) => (it.median_ms ?? 0) * it.requests) ?? 0) / requests]];
  });
}

/**
 * Measuring costs the nodes more with each task, so large services are polled less often.
 * @param {Stats[]} tasks
 */
export const statsPause = (tasks) => Math.max(1_000, 50 * tasks.length);

/**
 * @param {import("./live.js").Live} live
 * @param {string} service
 * @param {import("./live.js").Feed<Schemas["ServiceStatus"]>} status
 * @param {() => boolean} [isWanted] Nothing is measured while this is false.
 */
export function followUsage(live, service, status, isWanted = () => true) {
  const samples = histories.get(service) ?? [];
  histories.delete(service);
  histories.set(service, samples);
  for (const oldest of [...histories.keys()].slice(0, -SERVICES_KEPT)) histories.delete(oldest);

  /** @type {Map<string, number> | undefined} */
  let restartsBefore;
  const withRates = rateMeter();
  /** @param {Stats[]} measured */
  const received = (measured) => {
    const known = new Map(status.data && [...status.data.ended_tasks, ...status.data.tasks].map((it) => [it.id, it]));
    const [at, last] = [Date.now(), samples.at(-1)?.at ?? 0];
    // Any other task that the last sample lacks was out of reach, and its counts are old.
    const isNew = (/** @type {string} */ id) => {
      const task = known.get(id);
      return !task || Date.parse(task.created_at) > last - LONGEST_INTERVAL;
    };
    const tasks = withRates(measured, at, isNew);
    const restarts =
      restartsBefore &&
      (sum([...known.values()], (it) => Math.max(0, it.restarts - (restartsBefore?.get(it.id) ?? 0))) ?? 0);
    restartsBefore = status.data && new Map([...known.values()].map((it) => [it.id, it.restarts]));
    samples.push({ at, tasks, restarts, all: total(tasks), byRevision: new Map() });
    // A task can be measured before the status names its revision.
    for (const sample of samples.slice(-3).filter((it) => it.tasks.length > 0)) {
      const groups = Map.groupBy(sample.tasks, (it) => known.get(it.task)?.revision);
      sample.byRevision = new Map([...groups].map(([revision, its]) => [revision, total(its)]));
      if (!groups.has(undefined)) sample.tasks = [];
    }
    samples.splice(
      0,
      samples.findIndex((it) => at - it.at <= KEPT_FOR),
    );
  };
  return {
    stats: live.feed(() => (isWanted() ? path`stats?service=${service}` : undefined), { pause: statsPause, received }),
    samples,
    /** @returns {import("./chart.js").Series} */
    restarts: () => ({ name: "all", points: samples.map((it) => [it.at, it.restarts]) }),
    /**
     * @param {string} name
     * @param {keyof Totals} key
     * @param {Schemas["DecisionView"][]} [decisions]
     * @param {number} [revision]
     * @returns {import("./chart.js").Series}
     */
    series: (name, key, decisions = [], revision = undefined) => ({
      name,
      dots: judgedDots(decisions, key, revision),
      points: samples.map((it) => [it.at, (revision == null ? it.all : it.byRevision.get(revision))?.[key]]),
    }),
  };
}
