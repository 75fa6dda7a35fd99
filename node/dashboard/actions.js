// The changes that the dashboard can make.

import { get, path, post } from "./api.js";
import { command, count, fullName } from "./format.js";
import { html } from "./vendor/lit-html.js";

/** @import { Schemas } from "./api.js" */
/** @import { Action } from "./dialog.js" */
/** @typedef {Schemas["ServiceStatus"]} Status */

/** @param {Status} status */
export function goesBack({ rollout, revision }) {
  return rollout.state.includes("back") || (rollout.state === "paused" && revision !== rollout.revision);
}

/**
 * A rollout that has been turned back keeps the number of the revision that was submitted.
 * @param {Status} status
 */
const course = (status) => (goesBack(status) ? "The rollback" : `The rollout of revision ${status.rollout.revision}`);

/** @type {(status: Status) => Action} */
export function pause(status) {
  const [name, { updated, total }] = [fullName(status), status.rollout];
  const effects = [
    `${course(status)} takes no further step. It has updated ${updated} of ${count(total, "slot")}.`,
    "Every task goes on running.",
  ];
  const apply = () => post(path`v1/rollouts/pause/${name}`, null);
  return { verb: "Pause", subject: name, plan: () => ({ effects, command: command("rollout", "pause", name), apply }) };
}

/** @type {(status: Status) => Action} */
export function resume(status) {
  const [name, { updated, total, state, reason }] = [fullName(status), status.rollout];
  const effects = [
    `${course(status)} ${["aborted", "rollback-failed"].includes(state) ? "is tried again" : "goes on now"}, with ${count(total - updated, "slot")} left.`,
  ];
  if (reason) effects.push(`It stopped for this reason: ${reason}`);
  const apply = () => post(path`v1/rollouts/resume/${name}`, null);
  return {
    verb: "Resume",
    subject: name,
    plan: () => ({ effects, command: command("rollout", "resume", name), apply }),
  };
}

/** @type {(status: Status, chosen?: number) => Action} */
export function undo(status, chosen) {
  const name = fullName(status);
  const plan = async () => {
    /** @type {Schemas["RevisionView"][]} */
    const revisions = await get(path`revisions/${name}`);
    const target = revisions.find((it) => (chosen == null ? it.undo_target : it.revision === chosen));
    if (!target)
      return { effects: ["There is no stable revision to go back to."], command: command("rollout", "undo", name) };
    const others = revisions.filter((it) => it !== target && it.slots > 0);
    /** @type {Schemas["Difference"][]} */
    const differences = await get(path`differences/${name}?from=${status.revision}&to=${target.revision}`).catch(
      () => [],
    );
    const effects = [
      html`It goes to revision ${target.revision}, which runs <code>${target.runs}</code>.`,
      ...(target.runs_again
        ? [html`<b>That revision has run to completion before, and its work will be done again.</b>`]
        : []),
      ...others.map((it) => `${count(it.slots, "slot")} of revision ${it.revision} will get a new task.`),
      ...differences.map(
        (it) =>
          html`<code>${it.key}</code> goes from <code>${it.old ?? "(none)"}</code> to <code>${it.new ?? "(none)"}</code>.`,
      ),
    ];
    // By its number, so that it is the one that was shown.
    const apply = () => post(path`v1/rollouts/undo/${name}?to=${target.revision}`, null);
    return { effects, command: command("rollout", "undo", name, "--to", target.revision), apply };
  };
  return { verb: "Undo", subject: name, plan };
}

/** @type {(status: Status) => Action} */
export function scale(status) {
  const name = fullName(status);
  let wanted = status.replicas;
  /** @param {() => void} replan */
  const fields = (replan) => {
    /** @param {{target: HTMLInputElement}} event */
    const set = ({ target }) => {
      wanted = target.validity.valid ? target.valueAsNumber : status.replicas;
      replan();
    };
    return html`<label class="field">Replicas <input type="number" min="0" required value=${status.replicas} @input=${set}></label>`;
  };
  const plan = () => {
    const [change, line] = [wanted - status.replicas, command("scale", `${name}=${wanted}`)];
    if (change === 0) return { effects: [`It has ${count(status.replicas, "replica")} now.`], command: line };
    const effect =
      change > 0
        ? `It gets ${count(change, "new slot")}.`
        : `It loses its highest ${count(-change, "slot")}, which leaves ${wanted || "none"}.`;
    const effects = [
      effect,
      status.state === "suspended"
        ? "No task starts until it is resumed."
        : change > 0
          ? "A task starts in each."
          : "Their tasks stop.",
    ];
    if (status.scaling) effects.push("Its scale policy may change the number again.");
    return { effects, command: line, apply: () => post("v1/scale", { [name]: wanted }) };
  };
  return { verb: "Scale", subject: name, fields, plan };
}

/** @type {(status: Status) => Action} */
export function remove(status) {
  const name = fullName(status);
  let cascade = false;
  /** @param {() => void} replan */
  const fields = (replan) => {
    /** @param {{target: HTMLInputElement}} event */
    const set = ({ target }) => {
      cascade = target.checked;
      replan();
    };
    return status.consumers.length > 0
      ? html`<label><input type="checkbox" @change=${set}> Also remove the services that need it</label>`
      : "";
  };
  const plan = async () => {
    /** @type {Schemas["Changed"]} */
    const { removed, unbound, warnings } = await post("v1/remove", { services: [name], cascade, dry_run: true });
    const effects = [
      ...removed.map((it) => `${it.service} will be stopped and removed, with its revisions. Its named volumes stay.`),
      ...unbound.map((it) => `${it.consumer} will be unbound from ${it.provider}, and goes on running.`),
      ...warnings,
    ];
    const confirmed = [
      ...removed.filter((it) => it.cascaded).map((it) => it.service),
      ...unbound.map((it) => it.consumer),
    ];
    const apply = () => post("v1/remove", { services: [name], cascade, confirmed });
    return { effects, command: command("rm", name, ...(cascade ? ["--cascade"] : [])), apply };
  };
  return { verb: "Remove", subject: name, isDestructive: true, fields, plan };
}

/** @type {(node: Schemas["NodeView"]) => Action} */
export function drain({ id, name, successor }) {
  /** @param {Schemas["DrainStep"]} step */
  const describe = ({ action, node, reason, volume, ...step }) => {
    const fates = {
      move: `moves to ${node}${volume ? `, without its volume ${volume}` : ""}`,
      stop: "stops",
      finish: "is left to finish",
      stay: volume ? `stays with its volume ${volume}` : `stays: ${reason}`,
    };
    return `${fullName(step)}.${step.slot} ${fates[action]}.`;
  };
  const plan = async () => {
    /** @type {Schemas["DrainStep"][]} */
    const steps = await get(path`drains/${id}`);
    const effects = [`${name} takes no new tasks until it is activated.`, ...steps.map(describe)];
    return {
      effects,
      command: command("node", "drain", successor ? id : name),
      apply: () => post(path`v1/nodes/${id}/drain`, {}),
    };
  };
  return { verb: "Drain", subject: name, plan };
}

/** @type {(node: Schemas["NodeView"]) => Action} */
export function activate({ id, name, successor, availability }) {
  const effects = [`${name} takes new tasks again. Those that have moved away stay where they are.`];
  if (availability === "removing") effects.push("Its removal from the mesh is cancelled.");
  const apply = () => post(path`v1/nodes/${id}/activate`, {});
  return {
    verb: "Activate",
    subject: name,
    plan: () => ({ effects, command: command("node", "activate", successor ? id : name), apply }),
  };
}
