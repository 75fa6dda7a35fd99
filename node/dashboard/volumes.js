// A table of volumes, with their standby copies and backups.

import { size } from "./format.js";
import { ago, nodeLink, serviceLink, state, table } from "./parts.js";
import { html } from "./vendor/lit-html.js";

/** @import { Schemas } from "./api.js" */
/** @typedef {Schemas["VolumeView"]} Volume */

/** @param {Volume} volume */
function home({ nodes, unused_copies, lost, restoring, moving_to }) {
  const links = (nodes.length > 0 ? nodes : unused_copies).map((it) => html`${nodeLink(it)} `);
  if (restoring) return html`${links}${state("restoring", "busy")}`;
  if (moving_to) return html`${links}${state("moving", "busy")} to ${nodeLink(moving_to)}`;
  return lost ? html`${links}${state("lost")}` : links;
}

/** @param {Schemas["StandbyView"]} standby */
function standby({ node, age_seconds: age, filling }) {
  const note =
    typeof age === "number" ? `${age} s old` : filling ? state("filling", "busy") : state("not usable", "bad");
  return html`<div>${nodeLink(node)} ${note}</div>`;
}

/** @type {[string, (volume: Volume) => unknown][]} */
const COLUMNS = [
  ["Volume", (it) => (it.path ? html`${it.name} <code>${it.path}</code>` : it.name)],
  ["Size", (it) => size(it.bytes)],
  ["Home", home],
  ["Standby copies", (it) => (it.standbys?.length ? it.standbys.map(standby) : "–")],
  ["Used by", (it) => (it.used_by.length > 0 ? it.used_by.map((user) => html`${serviceLink(user)} `) : "–")],
  ["Last backup", (it) => (it.last_backup_at ? ago(it.last_backup_at) : it.backup?.enabled ? "Never" : "Off")],
  [
    "Last verification",
    (it) => (it.backup?.verified_at ? ago(it.backup.verified_at) : it.last_backup_at ? "Never" : "–"),
  ],
];

/** @param {Volume[]} volumes */
export const volumeTable = (volumes) =>
  table(
    COLUMNS.map(([name]) => name),
    volumes.map((volume) => COLUMNS.map(([, cell]) => cell(volume))),
  );
