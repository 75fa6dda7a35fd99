// What differs between two revisions of a service.

import { path } from "./api.js";
import { empty, table } from "./parts.js";
import { html, nothing } from "./vendor/lit-html.js";

/** @import { Schemas } from "./api.js" */
/** @import { Feed } from "./live.js" */

const HIDDEN_UNLESS_ASKED = /(^|\.)(environment|driver_options|logging)(\.|$)/;

/**
 * @param {Feed<Schemas["Difference"][]>} differences
 * @param {Schemas["RevisionView"] | undefined} revision
 * @param {boolean} showsEnv
 * @param {() => void} toggleEnv
 */
function changes({ data, error }, revision, showsEnv, toggleEnv) {
  const toggle = html`<p><button type="button" @click=${toggleEnv}>${showsEnv ? "Hide" : "Show"} environment values</button></p>`;
  if (showsEnv && error) return html`${empty(error.message)}${toggle}`;
  if (error && error.kind !== "unreachable") {
    const names = revision?.changes.length ? `Changed: ${revision.changes.join(", ")}. ` : "";
    return empty(
      `${names}${error.kind === "refused" ? "You need the `deploy` role to see the values." : "One of the two revisions is no longer stored."}`,
    );
  }
  if (!data?.length) return empty(data ? "The two revisions do not differ." : "This is the first revision.");
  /** @param {string | null | undefined} value */
  const cell = (value) => (value == null ? html`<span class="muted">none</span>` : html`<code>${value}</code>`);
  const rows = table(
    ["Key", "Old", "New"],
    data.map((it) => [it.key, cell(it.old), cell(it.new)]),
  );
  return html`${rows}${data.some((it) => HIDDEN_UNLESS_ASKED.test(it.key)) ? toggle : nothing}`;
}

/**
 * Returns the function that draws the changes between the two revisions that it is given.
 * @param {import("./live.js").Live} live
 * @param {string} name
 * @param {Feed<Schemas["RevisionView"][]>} revisions
 * @returns {(fresh: number, old: number | undefined) => unknown}
 */
export function followChanges(live, name, revisions) {
  /** @type {string | undefined} */
  let pair;
  /** @type {Feed<Schemas["Difference"][]>} */
  const differences = live.feed(() => pair, { pause: 600_000 });
  /**
   * The two revisions whose environment values were asked for. The next rollout's are hidden again.
   * @type {string | undefined}
   */
  let revealed;

  return (fresh, old) => {
    const between = old == null ? undefined : path`${name}?from=${old}&to=${fresh}`;
    const showsEnv = between != null && revealed === between;
    const wanted = between && `${showsEnv ? "differences-with-env" : "differences"}/${between}`;
    const toggleEnv = () => {
      revealed = showsEnv ? undefined : between;
      live.redraw();
    };
    if (pair !== wanted) {
      [pair, differences.data, differences.error] = [wanted, undefined, undefined];
      differences.refresh();
    }
    const revision = revisions.data?.find((it) => it.revision === fresh);
    return changes(differences, revision, showsEnv, toggleEnv);
  };
}
