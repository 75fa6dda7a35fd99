// The overview of the mesh, with problems first.

import { parameter, setParameter } from "../address.js";
import { get, path } from "../api.js";
import { failureTitle, followFailures, lastOutput } from "../failures.js";
import { count, fullName } from "../format.js";
import {
  ago,
  empty,
  heading,
  icon,
  nodeLink,
  notices,
  prose,
  section,
  serviceLink,
  state,
  table,
  to,
  toneOf,
  waiting,
} from "../parts.js";
import { html, nothing } from "../vendor/lit-html.js";
import { followBackups } from "./volumes.js";

/** @import { Schemas } from "../api.js" */
/** @import { Feed } from "../live.js" */
/** @import { Notice } from "../parts.js" */
/** @typedef {Schemas["ServiceView"]} Service */

const EVENTS_SHOWN = 8;
const NOTICES_SHOWN = 12;
const OUTPUT_LINES = 4;
const SERVICES_SHOWN = 200;
/** How many services are polled individually between full listings. */
const WATCHED = 12;
const WATCHED_IN_TURN = 3;
const WATCH_INTERVAL = 2_000;
const NO_PRIMARY = "no-primary";

/**
 * The state that describes the service's problem, if it has one.
 * @param {Service} service
 */
function trouble({ state, rollout, last_run, stuck, lacks_primary }) {
  if (lacks_primary) return NO_PRIMARY;
  const words = state === "suspended" ? [] : [state, rollout, last_run?.result ?? "", stuck ? "stuck" : ""];
  return words.find((it) => toneOf(it) === "bad") ?? words.find((it) => toneOf(it) === "warning");
}

/** @param {Schemas["ServiceStatus"]} status */
function reasonOf({ stuck, rollout, state, waiting_for, tasks, schedule }) {
  const failing = tasks.find((it) => it.error && it.state !== "running" && it.state !== "completed");
  const now =
    stuck ?? (failing && `slot ${failing.slot}: ${failing.error}`) ?? waiting_for.map((it) => `Waiting for ${it}`)[0];
  return (
    (state === "degraded" ? (now ?? rollout.reason) : (rollout.reason ?? now)) ??
    schedule?.runs.findLast((it) => it.ended_at)?.error
  );
}

/**
 * Listing costs the mesh more with each service, so a large mesh is listed less often. In between,
 * only the services that had an event or are not settled are polled.
 * @param {import("../live.js").Live} live
 */
function followServices(live) {
  /** @type {Set<string>} */
  const changed = new Set();
  /** @type {Map<string, string | null | undefined>} */
  const reasons = new Map();
  let isWatching = false;

  /** @param {string} name */
  const update = async (name) => {
    /** @type {Service[] | undefined} */
    const found = await get(path`services?service=${name}`).catch((error) =>
      error.kind === "not-found" ? [] : undefined,
    );
    const own = found?.filter((it) => fullName(it) === name);
    if (!own || !services.data) return;
    services.data = [...services.data.filter((it) => fullName(it) !== name), ...own];
    if (own.some(trouble)) reasons.set(name, await get(path`services/${name}`).then(reasonOf, () => undefined));
  };
  const watch = async () => {
    if (isWatching || document.hidden || !services.data) return;
    if (changed.size > WATCHED * 2 && Date.now() - (services.at ?? 0) > 2 * WATCH_INTERVAL) {
      changed.clear();
      return services.refresh();
    }
    const unexplained = inOrder(services.data)
      .slice(0, NOTICES_SHOWN)
      .filter((it) => !reasons.has(fullName(it)));
    // A problem may last for days, so unsettled services are polled a few at a time, in rotation.
    const unsettled = services.data.filter(
      (it) => it.stuck || it.lacks_primary || !["good", "quiet"].includes(toneOf(it.state)),
    );
    const moving = unsettled.slice(0, WATCHED_IN_TURN);
    const names = [...new Set([...changed, ...[...unexplained, ...moving].map(fullName)])].slice(0, WATCHED);
    for (const name of names) changed.delete(name);
    isWatching = true;
    await Promise.all(names.map(update));
    isWatching = false;
    live.redraw();
  };
  /** @type {Feed<Service[]>} */
  const services = live.feed("services", { pause: (all) => Math.max(3_000, 40 * all.length), received: watch });
  const timer = setInterval(watch, WATCH_INTERVAL);
  live.signal.addEventListener("abort", () => clearInterval(timer));
  return { services, reasons, changed };
}

/**
 * The services that have a problem, worst first.
 * @param {Service[]} services
 */
function inOrder(services) {
  /** @param {Service} service */
  const rank = (service) => Number(toneOf(trouble(service) ?? "") !== "bad");
  return services.filter(trouble).sort((a, b) => rank(a) - rank(b) || fullName(a).localeCompare(fullName(b)));
}

/**
 * @param {Schemas["NodeView"][]} nodes
 * @returns {Notice[]}
 */
function nodeNotices(nodes) {
  const voters = nodes.filter((it) => it.voter);
  const silent = `${voters.filter((it) => it.state !== "alive").length} of ${count(voters.length, "voter")} cannot be reached.`;
  /** @type {Notice} */
  const noQuorum = {
    tone: "bad",
    title: "There is no quorum",
    reason: `${silent} Tasks keep running, but nothing can be changed or replaced until a majority is back.`,
  };
  /** @type {Record<string, string>} */
  const reasons = {
    lost: "The node did not respond within the failure timeout. Check its host and its daemon.",
    suspect: "The node has stopped responding. It may only be restarting.",
    flapping: "The node keeps disconnecting, so it gets no new tasks for a while.",
  };
  const unwell = nodes.flatMap((node) => {
    const word = node.state === "alive" ? node.availability : node.state;
    return word in reasons
      ? [{ tone: toneOf(word), title: html`Node ${nodeLink(node.name)} is ${word}`, reason: reasons[word] }]
      : [];
  });
  return nodes.some((it) => it.leader) ? unwell : [noQuorum, ...unwell];
}

/**
 * @param {Service[]} services
 * @param {Schemas["NodeView"][]} nodes
 * @param {Schemas["IngressView"][]} rules
 */
function summary(services, nodes, rules) {
  const voters = nodes.filter((it) => it.voter);
  const [alive, aliveVoters] = [nodes, voters].map((all) => all.filter((it) => it.state === "alive").length);
  const leader = nodes.find((it) => it.leader);
  const spare = aliveVoters - (Math.floor(voters.length / 2) + 1);
  const secured = [...new Map(rules.filter((it) => it.tls !== "off").map((it) => [it.host, it])).values()];
  const expiries = secured.flatMap((it) => it.expires_at ?? []).sort();
  const tiles = [
    [
      "Services",
      `${services.filter((it) => !trouble(it)).length} of ${services.length} healthy`,
      count(
        services.reduce((sum, it) => sum + it.healthy, 0),
        "healthy task",
      ),
    ],
    ["Nodes", `${alive} of ${nodes.length} alive`, html`<a href="#/nodes">View nodes</a>`],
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
    state(it.lacks_primary ? NO_PRIMARY : it.state),
    it.next_tick ? html`next ${ago(it.next_tick)}` : `${it.healthy} of ${it.replicas}`,
    html`<a href=${to("rollouts", it.project, it.name)}>${it.revision}${it.rollout === "completed" ? "" : `, ${it.rollout.replaceAll("-", " ")}`}</a>`,
    html`<code class="clipped" title=${it.runs}>${it.runs}</code>`,
  ];
  const projects = [...Map.groupBy(services, (it) => it.project)];
  return projects.map(
    ([project, its]) =>
      html`<div class="project"><h3>${project}</h3>${table(["Service", "State", "Healthy", "Revision", "Runs"], its.map(row))}</div>`,
  );
}

/** @param {import("../main.js").Context} context */
export function overviewPage({ live, nodes }) {
  const { services, reasons, changed } = followServices(live);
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
    const failures = failuresOf(inOrder(services.data).map(fullName));
    /** @type {Notice[]} */
    const problems = [
      ...nodeNotices(nodes.data),
      ...inOrder(services.data).map((it) => {
        const word = trouble(it) ?? "";
        const failed = failures.get(fullName(it))?.problem;
        const what =
          word === NO_PRIMARY
            ? "has"
            : word === it.state || word === "stuck"
              ? "is"
              : word === it.rollout
                ? html`had a <a href=${to("rollouts", it.project, it.name)}>rollout</a> that ended:`
                : "had a run that";
        return {
          tone: toneOf(word),
          title: html`${serviceLink(fullName(it))} ${what} ${word.replaceAll("-", " ")}`,
          reason: [reasons.get(fullName(it)), failed && failureTitle(failed)].filter(Boolean).join("\n"),
          output: failed && lastOutput(failed).trimEnd().split("\n").slice(-OUTPUT_LINES).join("\n"),
        };
      }),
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
    // What was well when the page was last current may not be now.
    const isCurrent = [services, nodes].every((it) => !it.error && !it.stale);
    const title = problems.length > 0 ? count(problems.length, "problem") : isCurrent ? "No problems" : "State unknown";
    const isWell = problems.length === 0 && isCurrent;
    const tone = isWell ? "good" : problems.some((it) => it.tone === "bad") ? "bad" : "warning";
    const unshown = problems.length - NOTICES_SHOWN;
    return html`${heading([], html`${icon(tone)}${title}`)}
      ${notices(problems.slice(0, NOTICES_SHOWN))}
      ${unshown > 0 ? html`<p class="muted">And ${unshown} more.</p>` : nothing}
      ${summary(services.data, nodes.data, rules)}
      <div class="columns wide-first">
        ${listing(services.data)}
        ${section("Recent events", events?.length ? html`<ol class="card events">${events.toReversed().map(eventItem)}</ol>` : empty("No events yet."))}
      </div>`;
  };
}
