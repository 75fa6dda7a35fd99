// A service's dependencies and dependents, as a graph.

import { fullName } from "./format.js";
import { empty, prose, serviceLink, state } from "./parts.js";
import { html, nothing } from "./vendor/lit-html.js";

/** @import { Schemas } from "./api.js" */

/** @param {Schemas["ServiceStatus"]} status */
export function bindings(status) {
  const { consumers, providers } = status;
  if (consumers.length + providers.length === 0)
    return empty("This service has no dependencies or dependents. Declare them with `depends_on`.");

  /** @param {Schemas["BindingStatus"]} binding */
  const box = (binding) => html`<li><div class="vertex">
    ${serviceLink(binding.service)}${binding.state === "declared" ? nothing : state(binding.state)}${binding.error ? html`<small>${prose(binding.error)}</small>` : nothing}
  </div></li>`;
  /** @type {(name: string, side: string, all: Schemas["BindingStatus"][]) => unknown} */
  const column = (name, side, all) =>
    all.length > 0 ? html`<ul class=${side} aria-label=${name}>${all.map(box)}</ul>` : nothing;
  /** @param {unknown[]} all */
  const edge = (all) => (all.length > 0 ? html`<div class="edge" aria-hidden="true">needs</div>` : nothing);
  return html`<div class="card graph">
    ${column("Needed by", "consumers", consumers)}${edge(consumers)}
    <div class="vertex own"><b>${fullName(status)}</b></div>
    ${edge(providers)}${column("Needs", "providers", providers)}
  </div>`;
}
