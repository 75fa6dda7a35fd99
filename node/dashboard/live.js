// Keeping a page's data current for as long as the page is open and in view.

import { asApiError, request } from "./api.js";

const TIMEOUT = 8_000;
const RETRY_PAUSE = 2_000;
/** A permission error is unlikely to clear up soon. */
const PAUSE_WHEN_REFUSED = 60_000;

/**
 * A route's last response, which is kept when a later request fails.
 * @template T
 * @typedef {object} Feed
 * @property {T} [data]
 * @property {string} [version]
 * @property {import("./api.js").ApiError} [error]
 * @property {boolean} [stale]
 * @property {number} [at]
 * @property {boolean} waits
 * @property {() => void} refresh
 */

/**
 * @template T
 * @typedef {object} Polling
 * @property {number | ((data: T) => number)} pause
 * @property {number} [timeout] For a route that waits for a change.
 * @property {boolean} [isNeverHurried] The pause holds even after a failed or stale response.
 * @property {(data: T) => void} [received]
 */

export class Live {
  #ending = new AbortController();
  /** @type {Feed<unknown>[]} */
  feeds = [];

  /** @param {() => void} redraw */
  constructor(redraw) {
    this.redraw = redraw;
  }

  get signal() {
    return this.#ending.signal;
  }

  close() {
    this.#ending.abort();
  }

  refresh() {
    for (const feed of this.feeds) feed.refresh();
  }

  /**
   * @template T
   * @param {string | ((feed: Feed<T>) => string | undefined)} route No request is made while it returns nothing.
   * @param {Polling<T>} polling
   * @returns {Feed<T>}
   */
  feed(route, { pause, timeout = TIMEOUT, isNeverHurried, received }) {
    let [wake, isDue] = [() => {}, false];
    /** @type {Feed<T>} */
    const feed = {
      waits: timeout > TIMEOUT,
      refresh() {
        isDue = true;
        wake();
      },
    };
    /** @param {string} address */
    const ask = async (address) => {
      const signal = AbortSignal.any([this.signal, AbortSignal.timeout(timeout)]);
      const response = await request(`v1/${address}`, { signal });
      const data = /** @type {T} */ (await response.json());
      const { headers } = response;
      Object.assign(feed, {
        data,
        error: undefined,
        at: Date.now(),
        stale: headers.has("mesh-stale"),
        version: headers.get("mesh-version"),
      });
      received?.(data);
      return typeof pause === "number" ? pause : pause(data);
    };
    const run = async () => {
      for (await inView(); !this.signal.aborted; await inView()) {
        isDue = false;
        const address = typeof route === "string" ? route : route(feed);
        let wait = RETRY_PAUSE;
        try {
          if (address) wait = await ask(address);
          if (feed.stale) wait = Math.min(wait, 5 * RETRY_PAUSE);
        } catch (error) {
          feed.error = asApiError(error);
          if (feed.error.kind === "refused") wait = PAUSE_WHEN_REFUSED;
        }
        if (isNeverHurried && typeof pause === "number") wait = pause;
        if (address) this.redraw();
        if (isDue) continue;
        await new Promise((resolve) => {
          wake = () => resolve(undefined);
          setTimeout(wake, wait);
        });
      }
    };
    this.feeds.push(feed);
    run();
    return feed;
  }
}

/** A background tab sends no requests. */
export async function inView() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}
