// The overview of the mesh, with problems first.

import { parameter, setParameter } from "../address.js";
import { failureTitle, followFailures, lastOutput } from "../failures.js";
import { count, fullName } from "../format.js";
import { hasProblem, healthBadge, healthNotices, isWell, worstFirst } from "../health.js";
import { followServices } from "../listing.js";
import {
  ago,
  empty,
  heading,
  icon,
  notices,
  prose,
  section,
  serviceLink,
  table,
  to,
  toneOf,
  waiting,
} from "../parts.js";
import { html, nothing } from "../vendor/lit-html.js";
import { nodeNotices } from "./nodes.js";
import { followBackups } from "./volumes.js";

/** @import { Schemas } from "../api.js" */
/** @import { Feed } from "../live.js" */
/** @import { Notice } from "../parts.js" */
/** @typedef {Schemas["ServiceView"]} Service */

const EVENTS_SHOWN = 8;
const NOTICES_SHOWN = 12;
const OUTPUT_LINES = 4;
const SERVICES_SHOWN = 200;

/**
 * @param {Schemas["NodeView"][]} nodes
 * @returns {Notice[]}
 */
function quorumNotices(nodes) {
  if (nodes.some((it) => it.leader)) return [];
  const voters = nodes.filter((it) => it.voter);
  const silent = `${voters.filter((it) => it.state !== "alive").length} of ${count(voters.length, "voter")} cannot be reached.`;
  const reason = `${silent} Tasks keep running, but nothing can be changed or replaced until a majority is back.`;
  return [{ tone: "bad", title: "There is no quorum", reason }];
}

/**
 * @param {Service} service
 * @param {Schemas["Problem"]} [failed]
 * @returns {Notice[]}
 */
function serviceNotices(service, failed) {
  const output = failed && lastOutput(failed).trimEnd().split("\n").slice(-OUTPUT_LINES).join("\n");
  const detail = failed && `${failureTitle(failed)}.${output ? " Its last output:" : ""}`;
  return healthNotices(serviceLink(fullName(service)), service).map((it) => ({ ...it, detail, output }));
}

/**
 * @param {Service[]} services
 * @param {Schemas["NodeView"][]} nodes
 * @param {Schemas["IngressView"][]} rules
 */
function summary(services, nodes, rules) {
  const voters = nodes.filter((it) => it.voter);
  const aliveVoters = voters.filter((it) => it.state === "alive").length;
  const leader = nodes.find((it) => it.leader);
  const spare = aliveVoters - (Math.floor(voters.length / 2) + 1);
  const secured = [...new Map(rules.filter((it) => it.tls !== "off").map((it) => [it.host, it])).values()];
  const expiries = secured.flatMap((it) => it.expires_at ?? []).sort();
  const tiles = [
    [
      "Services",
      `${services.filter(isWell).length} of ${services.length} healthy`,
      count(
        services.reduce((sum, it) => sum + it.healthy, 0),
        "healthy task",
      ),
    ],
    ["Nodes", `${nodes.filter(isWell).length} of ${nodes.length} healthy`, html`<a href="#/nodes">View nodes</a>`],
    [
      "Quorum",
      leader ? `${aliveVoters} of ${count(voters.length, "voter")}` : "None",
      leader
        ? `${leader.name} is the leader; the quorum tolerates ${count(Math.max(spare, 0), "failure")}`
        : "There is no leader",
    ],
    [
      "Certificates",
      secured.length > 0 ? `${expiries.length} of ${secured.length} issued` : "None",
      expiries[0] ? html`The first expires ${ago(expiries[0])}` : secured.length > 0 ? "" : "No host has HTTPS",
    ],
  ];
  return html`<dl class="tiles">${tiles.map(([name, value, note]) => html`<div class="card"><dt>${name}</dt><dd><b>${value}</b><small>${note}</small></dd></div>`)}</dl>`;
}

/** @param {Service[]} services */
function byProject(services) {
  /** @param {Service} it */
  const row = (it) => [
    html`<a href=${to("services", it.project, it.name)}>${it.name}</a>`,
    html`${healthBadge(it)} ${["running", "degraded"].includes(it.state) ? nothing : html`<small>${it.state.replaceAll("-", " ")}</small>`}`,
    it.next_tick ? html`next ${ago(it.next_tick)}` : `${it.healthy} of ${it.replicas}`,
    html`${["warning", "bad"].includes(toneOf(it.rollout)) ? html`${icon(toneOf(it.rollout))} ` : nothing}<a href=${to("rollouts", it.project, it.name)}>${it.revision}${it.rollout === "completed" ? "" : `, ${it.rollout.replaceAll("-", " ")}`}</a>`,
    html`<code class="clipped" title=${it.runs}>${it.runs}</code>`,
  ];
  const projects = [...Map.groupBy(services, (it) => it.project)];
  return projects.map(
    ([project, its]) =>
      html`<div class="project"><h3>${project}</h3>${table(["Service", "Health", "Healthy tasks", "Revision", "Runs"], its.map(row))}</div>`,
  );
}

/**
 * @param {Notice[]} problems
 * @param {boolean} isKnown
 * @param {boolean} hasLoaded
 * @returns {[string, Notice["tone"]]}
 */
function headline(problems, isKnown, hasLoaded) {
  if (problems.length > 0)
    return [count(problems.length, "problem"), problems.some((it) => it.tone === "bad") ? "bad" : "warning"];
  if (!isKnown) return ["State unknown", "warning"];
  return hasLoaded ? ["No problems", "good"] : ["Checking…", "busy"];
}

/** @param {import("../main.js").Context} context */
export function overviewPage({ live, nodes }) {
  const { services, changed } = followServices(live);
  /** @type {Feed<Schemas["IngressView"][]>} */
  const ingress = live.feed("ingress", { pause: (rules) => Math.max(10_000, 30 * rules.length) });
  const failuresOf = followFailures(live);
  const backups = followBackups(live, 30_000);
  /** @type {Schemas["EventView"][] | undefined} */
  let events;
  live.feed(() => (events ? `events?after=${events.at(-1)?.number ?? 0}` : "events"), {
    pause: 1_000,
    timeout: 45_000,
    /** @param {Schemas["EventView"][]} news */
    received(news) {
      for (const event of events ? news : []) if (event.service) changed.add(fullName(event));
      events = [...(events ?? []), ...news].slice(-EVENTS_SHOWN);
    },
  });
  let [filter, limit] = [parameter("filter"), SERVICES_SHOWN];
  /** @param {{target: HTMLInputElement}} event */
  const setFilter = ({ target }) => {
    filter = target.value;
    setParameter("filter", filter);
    live.redraw();
  };
  const showMore = () => {
    limit += SERVICES_SHOWN;
    live.redraw();
  };

  /** @param {Service[]} all */
  const listing = (all) => {
    if (all.length === 0)
      return section(
        "Services",
        empty("Nothing is deployed yet. Deploy a Compose file, and it appears here.", "meshnode deploy compose.yaml"),
      );
    const found = all
      .filter((it) => fullName(it).toLowerCase().includes(filter.trim().toLowerCase()))
      .sort((a, b) => fullName(a).localeCompare(fullName(b)));
    const more =
      found.length > limit
        ? html`<button class="more" @click=${showMore}>Show more (${found.length - limit} left)</button>`
        : nothing;
    return section(
      "Services",
      found.length > 0 ? html`${byProject(found.slice(0, limit))}${more}` : empty("No services match the filter."),
      html`<input type="search" placeholder="Filter" aria-label="Filter the services" value=${filter} @input=${setFilter}>`,
    );
  };
  /** @param {Schemas["EventView"]} event */
  const eventItem = (event) => html`<li>
    <small>${ago(event.at)}${event.actor && ` · ${event.actor}`}</small><p>${event.service ? html`${serviceLink(fullName(event))} ` : nothing}${prose(event.message)}</p>
  </li>`;

  return () => {
    if (!services.data || !nodes.data) return waiting("Overview", services);
    const rules = ingress.data ?? [];
    const failing = services.data
      .filter(hasProblem)
      .sort((a, b) => worstFirst(a, b) || fullName(a).localeCompare(fullName(b)));
    const failures = failuresOf(failing.map(fullName));
    /** @type {Notice[]} */
    const problems = [
      ...quorumNotices(nodes.data),
      ...nodeNotices(nodes.data.filter(hasProblem)),
      ...failing.flatMap((it) => serviceNotices(it, failures.get(fullName(it))?.problem)),
      ...services.data
        .filter((it) => it.awaited_approval != null)
        .map(
          (it) =>
            /** @type {Notice} */ ({
              tone: "warning",
              title: html`${serviceLink(fullName(it))} has a <a href=${to("rollouts", it.project, it.name)}>rollout</a> that awaits approval`,
              reason: it.awaited_approval,
            }),
        ),
      ...backups.problems(),
      ...rules
        // A customer who has not set their DNS yet is no fault of the mesh.
        .filter((it) => it.problem && (it.certificate !== "waiting-for-dns" || it.expires_at))
        .map(
          (it) =>
            /** @type {Notice} */ ({
              tone: "warning",
              title: html`${it.host}${it.path} of ${serviceLink(fullName(it))}`,
              reason: it.problem,
            }),
        ),
    ];
    const unexplained = [
      ...nodeNotices(nodes.data.filter((it) => !hasProblem(it))),
      ...services.data.filter((it) => !hasProblem(it)).flatMap((it) => serviceNotices(it)),
    ];
    const feeds = [services, nodes, ingress, backups.volumes, backups.target];
    // What was well when the page was last current may not be now.
    const isKnown = unexplained.length === 0 && feeds.every((it) => !it.error && !it.stale);
    const [title, tone] = headline(
      problems,
      isKnown,
      feeds.every((it) => it.at),
    );
    const all = [...problems, ...unexplained];
    const unshown = all.length - NOTICES_SHOWN;
    return html`${heading([], html`${icon(tone)}${title}`)}
      ${notices(all.slice(0, NOTICES_SHOWN))}
      ${unshown > 0 ? html`<p class="muted">And ${unshown} more.</p>` : nothing}
      ${summary(services.data, nodes.data, rules)}
      <div class="columns wide-first">
        ${listing(services.data)}
        ${section("Recent events", events?.length ? html`<ol class="card events">${events.toReversed().map(eventItem)}</ol>` : empty("No events yet."))}
      </div>`;
  };
}
