// How a service's tasks have failed: their restarts and their last output.

import { get, path } from "./api.js";
import { count } from "./format.js";

/** @import { Schemas } from "./api.js" */

/** `why` also carries the service's decisions, so it is asked about few services, and seldom. */
const SERVICES_ASKED = 6;
const ASK_INTERVAL = 5_000;

/** @param {Schemas["Problem"]} problem */
export const failureTitle = ({ slot, node, restarts }) =>
  `Slot ${slot} has failed${node && ` on ${node}`}${restarts > 0 ? `, with ${count(restarts, "restart")}` : ""}`;

/** @param {Schemas["Problem"]} problem */
export const lastOutput = ({ failure }) => failure.output || failure.probe_output;

/**
 * Returns a function that is given the failing services, worst first, and returns what is known of the first few.
 * @param {import("./live.js").Live} live
 */
export function followFailures(live) {
  /** @type {Map<string, {askedAt: number, problem?: Schemas["Problem"]}>} */
  let known = new Map();

  /** @param {string[]} names */
  return (names) => {
    const never = () => ({ askedAt: Number.NEGATIVE_INFINITY });
    known = new Map(names.slice(0, SERVICES_ASKED).map((it) => [it, known.get(it) ?? never()]));
    for (const [name, entry] of known) {
      if (document.hidden || Date.now() - entry.askedAt < ASK_INTERVAL) continue;
      entry.askedAt = Number.POSITIVE_INFINITY;
      get(path`why/${name}`)
        .then((/** @type {Schemas["Why"]} */ why) => {
          entry.problem = why.problems[0];
          live.redraw();
        })
        // The page's other requests say what is wrong.
        .catch(() => {})
        .finally(() => {
          entry.askedAt = Date.now();
        });
    }
    return known;
  };
}
