// The list of volumes, with the state of their backups and standby copies.

import { bytes, count } from "../format.js";
import { ago, empty, heading, nodeLink, notices, serviceLink, state, table, waiting } from "../parts.js";
import { html } from "../vendor/lit-html.js";

/** @import { Schemas } from "../api.js" */
/** @import { Feed, Live } from "../live.js" */
/** @import { Notice } from "../parts.js" */
/** @typedef {Schemas["VolumeView"]} Volume */

/**
 * @param {Live} live
 * @param {number} pause
 */
export function followBackups(live, pause) {
  /** @type {Feed<Volume[]>} */
  const volumes = live.feed("volumes", { pause: (all) => Math.max(pause, 30 * all.length) });
  /** @type {Feed<Schemas["BackupTargetView"] | null>} */
  const target = live.feed("backup-target", { pause });
  /** @type {(tone: Notice["tone"], title: unknown, reason: string) => Notice} */
  const notice = (tone, title, reason) => ({ tone, title, reason });
  const problems = () => {
    const all = volumes.data ?? [];
    const unprotected = all.filter((it) => it.backup?.enabled && !it.backup.has_target).length;
    const advice = "The mesh has no backup target. Set one with `meshnode backup-target set`.";
    return [
      ...all.flatMap(({ name, backup }) =>
        (backup?.problems ?? []).map((it) => notice("bad", html`Backups of <a href="#/volumes">${name}</a>`, it)),
      ),
      ...all.flatMap(({ name, lost, standbys_behind: why }) =>
        why && !lost
          ? [notice("bad", html`The standby copies of <a href="#/volumes">${name}</a> are behind`, why)]
          : [],
      ),
      ...(target.data?.problems ?? []).map((it) => notice("bad", "Backups of the catalog", it)),
      ...(unprotected > 0 ? [notice("warning", `${count(unprotected, "volume")} without backups`, advice)] : []),
    ];
  };
  return { volumes, target, problems };
}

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

/** @param {Volume} volume */
const row = (volume) => [
  volume.path ? html`${volume.name} <code>${volume.path}</code>` : volume.name,
  bytes(volume.bytes),
  home(volume),
  volume.standbys?.length ? volume.standbys.map(standby) : "–",

  volume.used_by.length > 0 ? volume.used_by.map((user) => html`${serviceLink(user)} `) : "–",
  volume.last_backup_at ? ago(volume.last_backup_at) : volume.backup?.enabled ? "Never" : "Off",
  volume.backup?.verified_at ? ago(volume.backup.verified_at) : volume.last_backup_at ? "Never" : "–",
];

/** @param {import("../main.js").Context} context */
export function volumesPage({ live }) {
  const { volumes, target, problems } = followBackups(live, 5_000);
  const headings = ["Volume", "Size", "Home", "Standby copies", "Used by", "Last backup", "Last verification"];
  return () => {
    if (!volumes.data) return waiting("Volumes", volumes);
    return html`${heading([], "Volumes")}
      ${target.data && html`<p class="lead">Backups go to <code>${target.data.url}</code>.</p>`}
      ${notices(problems())}
      ${volumes.data.length > 0 ? table(headings, volumes.data.map(row)) : empty("No service has a volume yet.")}`;
  };
}
