// Keeping the list of all services current.

import { get, path } from "./api.js";
import { fullName } from "./format.js";
import { healthOf } from "./health.js";
import { isMoving } from "./rollouts.js";

/** @typedef {import("./api.js").Schemas["ServiceView"]} Service */

/** How many services are polled individually between full listings. */
const WATCHED = 12;
const WATCHED_IN_TURN = 3;
const WATCH_INTERVAL = 2_000;

/**
 * Listing costs the mesh more with each service, so a large mesh is listed less often. In between,
 * only the services that had an event or are not settled are polled.
 * @param {import("./live.js").Live} live
 */
export function followServices(live) {
  /** @type {Set<string>} */
  const changed = new Set();
  let isWatching = false;

  /** @param {string} name */
  const update = async (name) => {
    /** @type {Service[] | undefined} */
    const found = await get(path`services?service=${name}`).catch((error) =>
      error.kind === "not-found" ? [] : undefined,
    );
    const own = found?.filter((it) => fullName(it) === name);
    if (own && services.data) services.data = [...services.data.filter((it) => fullName(it) !== name), ...own];
  };
  const watch = async () => {
    if (isWatching || document.hidden || !services.data) return;
    if (changed.size > WATCHED * 2 && Date.now() - (services.at ?? 0) > 2 * WATCH_INTERVAL) {
      changed.clear();
      return services.refresh();
    }
    // A problem may last for days, so unsettled services are polled a few at a time, in rotation.
    const unsettled = services.data.filter((it) => healthOf(it).state !== "ok" || isMoving({ state: it.rollout }));
    const names = [...new Set([...changed, ...unsettled.slice(0, WATCHED_IN_TURN).map(fullName)])].slice(0, WATCHED);
    for (const name of names) changed.delete(name);
    isWatching = true;
    await Promise.all(names.map(update));
    isWatching = false;
    live.redraw();
  };
  /** @type {import("./live.js").Feed<Service[]>} */
  const services = live.feed("services", { pause: (all) => Math.max(3_000, 40 * all.length) });
  const timer = setInterval(watch, WATCH_INTERVAL);
  live.signal.addEventListener("abort", () => clearInterval(timer));
  return { services, changed };
}
