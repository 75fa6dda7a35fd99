// How a service's requests are split between its revisions.

import { percent, sum } from "./format.js";
import { empty } from "./parts.js";
import { html, svg } from "./vendor/lit-html.js";

/** One sample's requests are too few to show a share by. */
const SAMPLES = 3;

/**
 * @param {import("./usage.js").Sample[]} samples
 * @param {[number, number | undefined]} revisions The new one and the old one. Others may have requests too.
 * @param {number | null | undefined} limit The share that the new one is held to.
 */
export function share(samples, [fresh, old], limit) {
  const recent = samples.slice(-SAMPLES);
  const all = sum(recent, (it) => it.all.requests);
  const held = limit == null ? "" : `It is held to ${percent(limit)}.`;
  if (!all) {
    return empty(
      html`No traffic right now. Requests are counted only if they come through the ingress or a port with <code>app_protocol: http</code>.
        ${held && `Revision ${fresh} is held to ${percent(limit)}.`}`,
    );
  }
  /** @param {number | undefined} revision */
  const partOf = (revision) => (sum(recent, (it) => it.byRevision.get(revision)?.requests) ?? 0) / all;
  const others = [...new Set([old, ...recent.flatMap((it) => [...it.byRevision.keys()])])]
    .filter((it) => it != null && it !== fresh && partOf(it) > 0)
    .map((it) => html`<small>${it === old ? "old" : "other"}: revision ${it}, ${percent(partOf(it))}</small>`);
  return html`<div class="card">
    <p><b>${percent(partOf(fresh))}</b> of requests go to revision ${fresh}. ${held}</p>
    <svg class="share" viewBox="0 0 100 1" preserveAspectRatio="none" aria-hidden="true">${svg`<rect width=${partOf(fresh) * 100} height="1"/>`}</svg>
    <p class="ends"><small>new: revision ${fresh}</small>${others}</p>
  </div>`;
}
