// The list of volumes, with the state of their backups and standby copies.

import { count } from "../format.js";
import { empty, heading, notices, waiting } from "../parts.js";
import { html } from "../vendor/lit-html.js";
import { volumeTable } from "../volumes.js";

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

/** @param {import("../main.js").Context} context */
export function volumesPage({ live }) {
  const { volumes, target, problems } = followBackups(live, 5_000);
  return () => {
    if (!volumes.data) return waiting("Volumes", volumes);
    return html`${heading([], "Volumes")}
      ${target.data && html`<p class="lead">Backups go to <code>${target.data.url}</code>.</p>`}
      ${notices(problems())}
      ${volumes.data.length > 0 ? volumeTable(volumes.data) : empty("No service has a volume yet.")}`;
  };
}
