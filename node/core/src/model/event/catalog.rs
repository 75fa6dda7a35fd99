//! The events and alerts that applying a command records, and their wording.

use std::{fmt, net::SocketAddr, time::Duration};

use super::table::{Text, events};
use crate::{
    ids::{Digest, MeshId, NodeId, RevisionNo, TaskId},
    model::{AccessRole, ContentKind, ReleaseNo, RolloutState, Scale},
    policy::{Action, Hook},
    text,
    time::Timestamp,
};

events! {
    /// The event's service and actor, if it has them, are shown beside the message.
    CatalogEvent {
        Mesh MeshFounded(mesh: MeshId) => "the mesh was created, with id {mesh}";
        Mesh MeshRecovered(mesh: MeshId, from: MeshId) =>
            "mesh {mesh} was recovered from mesh {from}";
        Mesh FormatRaised(format: u8) =>
            "the mesh now uses format {format}, so nodes can no longer be downgraded";
        Mesh TokenRotated => "the join token was rotated";
        Mesh SettingChanged(key: Text, value: Text) => "{key} is now {value}";
        Mesh EncryptedByDefault => "encrypt-traffic is now true, which is the default";
        Mesh SubnetChosen(subnet: Text) => "containers get their addresses from {subnet}";
        Mesh ContentSet(kind: ContentKind, name: Text) => "{kind} {name} was set";
        Mesh ContentRemoved(kind: ContentKind, name: Text) => "{kind} {name} was removed";
        Mesh CredentialCreated(name: Text, role: AccessRole) =>
            "credential {name} was created with the `{role}` role";
        Mesh CredentialRevoked(name: Text) => "credential {name} was revoked";

        Mesh CertificateIssued(host: Text, issuer: Text, expiry: Timestamp) =>
            "{host} has a certificate from {issuer}, valid until {expiry}";
        Mesh CertificateFailed(host: Text, error: Text) =>
            "cannot get a certificate for {host}: {error}";
        Mesh RenewalFailed(host: Text, error: Text, expiry: Timestamp) =>
            "cannot get a certificate for {host}: {error}; the current one expires at {expiry}";

        Mesh WebhookSet(name: Text) => "webhook {name} was set";
        Mesh WebhookRemoved(name: Text) => "webhook {name} was removed";
        Mesh WebhookFailing(name: Text, error: Text) => "webhook {name} is failing: {error}";
        Mesh WebhookRecovered(name: Text) => "webhook {name} works again";

        Mesh VolumeRemoved(name: Text) => "volume {name} was removed";
        Mesh VolumeCopyRemoved(name: Text, node: Text) =>
            "the unused copy of volume {name} on {node} was removed";
        Mesh VolumeSwitched(name: Text, node: Text) =>
            "volume {name} was switched to the copy on {node}";
        Mesh VolumeMove(volumes: Text, from: Text, to: Text, step: MoveStep) =>
            "moving volume {volumes} from {from} to {to}: {step}";
        Mesh VolumeRestore(volumes: Text, node: Text, step: MoveStep) =>
            "restoring {volumes} from a backup on {node}: {step}";

        Mesh StandbysChosen(volumes: Text, nodes: Text) =>
            "volume {volumes} keeps its standby copies on {nodes}";
        Mesh StandbysEnded(volumes: Text) => "volume {volumes} no longer has standby copies";
        Mesh StandbyBehind(volumes: Text, reason: Text) =>
            "the standby copies of volume {volumes} are behind: {reason}";
        Mesh StandbyCaughtUp(volumes: Text) =>
            "the standby copies of volume {volumes} are up to date again";
        Mesh StandbySetAside(volume: Text, node: Text, name: Text) =>
            "the standby copy of volume {volume} on {node} may have writes that the volume does \
             not, and was set aside as {name}";
        Mesh FailedOver(volumes: Text, from: Text, to: Text, copied: Timestamp, loss: Duration) =>
            "volume {volumes} failed over from {from} to {to}; up to {} of writes, from {copied} \
             to {}, stay behind in the unused copy on {from}",
            text::seconds(*loss), *copied + *loss;

        Mesh BackupTargetSet => "the backup target was set";
        Mesh BackupTargetRemoved => "the backup target was removed";
        Mesh BackupFailed(subject: Text, error: Text) => "the backup of {subject} failed: {error}";
        Mesh BackupOverdue(subject: Text, newest: Option<Timestamp>) =>
            "the backup of {subject} is overdue: {}", match newest {
                Some(at) => format!("the newest is from {at}"),
                None => "there is none yet".into(),
            };
        Mesh BackupRecovered(subject: Text) => "the backups of {subject} work again";
        Mesh BackupVerified(subject: Text) => "the newest backup of {subject} passed verification";
        Mesh VerificationFailed(subject: Text, error: Text) =>
            "the newest backup of {subject} failed verification: {error}";

        Node NodeJoined(node: Text, address: SocketAddr) => "node {node} joined at {address}";
        Node NodeRestarted(node: Text) => "node {node} restarted";
        Node NodeStopped(node: Text) => "node {node} stopped cleanly";
        Node NodeLost(node: Text) => "node {node} is lost";
        Node NodeBack(node: Text) => "node {node} is back";
        Node NodeDraining(node: Text) => "node {node} is being drained";
        Node NodeActive(node: Text) => "node {node} is active";
        Node NodeRelabelled(node: Text) => "node {node} has new labels";
        Node NodeRemoving(node: Text) => "node {node} is being removed";
        Node NodeRemoved(node: Text) => "node {node} was removed";
        Node EngineFound(node: Text) => "node {node} has a container engine";
        Node EngineLost(node: Text) => "node {node} cannot reach its container engine";
        Node StraysFound(node: Text) =>
            "node {node} runs tasks that are not in the catalog; `meshnode nodes` lists them";
        Node NodeTookOver(node: Text, former: NodeId) =>
            "node {node} took over from node {former}, which ran on the same host";
        Node DataDiscarded(node: Text) => "the data on node {node} was discarded";

        Policy PolicyAdded(name: Text, module: Digest) =>
            "policy {name} is now {}", module.short();
        Policy PolicyRemoved(name: Text) => "policy {name} was removed";
        Policy DefaultPolicySet(hook: Hook, name: Text) =>
            "the default policy for {hook} is now {name}";
        Policy ShadowPolicySet(hook: Hook, name: Text) =>
            "the shadow policy for {hook} is now {name}";
        Policy PolicyFailed(name: Text, hook: Hook, fallback: Action, error: Text) =>
            "policy {name} failed at {hook}, so the answer is {fallback}: {error}";

        Service ServiceCreated => "created at revision 1";
        Service Reconfigured(changes: Text) => "reconfigured: {changes}";
        Service Scaled(from: Scale, to: Scale) => "scaled from {} to {}", size(from), size(to);
        Service Suspended => "suspended";
        Service Unsuspended => "resumed";
        Service Triggered => "triggered";
        Service Removing => "being removed";
        Service RemovingByCascade => "being removed by a cascading removal";

        Task SlotRestarting(slot: Text) => "{slot} is being restarted";
        Task OneOffStarted(task: TaskId, revision: RevisionNo, node: Text) =>
            "one-off task {task} of revision {revision} was started on {node}";
        Task OneOffEnded(task: TaskId, ending: Text) => "one-off task {task} {ending}";

        Rollout RollingOut(revision: RevisionNo) => "rolling out revision {revision}";
        Rollout Undoing(revision: RevisionNo) =>
            "rolling back to revision {revision} at an operator's request";
        Rollout Paused => "paused by an operator";
        Rollout Resumed => "resumed";
        Rollout HoldEnded => "resumed during a hold";
        Rollout Cancelled => "cancelled by an operator";
        Rollout RolledBack(revision: RevisionNo, reason: Text) =>
            "revision {revision} is being rolled back: {reason}";
        Rollout RolloutFailed(revision: RevisionNo, state: RolloutState, reason: Text) =>
            "the rollout of revision {revision} ended as {state}: {reason}";
        Rollout ReleaseCreated(project: Text, release: ReleaseNo) =>
            "release {release} of {project} was created";
        Rollout ReleaseRolledBack(project: Text, release: ReleaseNo, failure: Text) =>
            "release {release} of {project} is being rolled back because it failed in {failure}";
        Rollout RollingBackWithRelease(revision: RevisionNo, reason: Text) =>
            "rolling back to revision {revision}: {reason}";
        Rollout StoppingWithRelease(reason: Text) => "stopping: {reason}";

        Service SwitchoverRequested(force: bool) =>
            "a switchover was requested{}", if *force { ", with --force" } else { "" };
        Service ReplicaSetAside(volume: Text, node: Text, name: Text) =>
            "volume {volume} on {node} may have writes that the primary does not, and is kept as \
             {name}";
        Rollout Promoted(revision: RevisionNo) =>
            "revision {revision} was promoted by an operator, in place of its judge";
        Rollout Approved(revision: RevisionNo) => "the rollout of revision {revision} was approved";

        Policy DefaultPolicyAdded(hook: Hook, name: Text, is_required: bool) =>
            "{name} is now a {} policy for {hook}",
            if *is_required { "required" } else { "default" };
        Policy DefaultPolicyRemoved(hook: Hook, name: Text) =>
            "{name} is no longer a default policy for {hook}";
        Policy FactSet(name: Text, value: Text) => "fact {name} is now `{value}`";
        Policy FactRemoved(name: Text) => "fact {name} was removed";
        Policy Denied(policy: Text, reason: Text) =>
            "the service was not created, because the admit policy {policy} denied it: {reason}";
        Service MaintenanceBegan(allowed: Text) => "in maintenance; {allowed} can still reach it";
        Service MaintenanceEnded => "no longer in maintenance";
        Mesh HostAdded(host: Text, like: Text) => "{host} was added, with the rules of {like}";
        Mesh HostRemoved(host: Text) => "the added host {host} was removed";
        Mesh RenewalRequested(host: Text) => "a new certificate for {host} was requested";
        Mesh ProjectExpired(project: Text) =>
            "project {project} has expired, and is being removed with its volumes and secrets";
        Service WokenByRequest => "waking up: a request has arrived";
        Mesh ExpiryFailed(project: Text, error: Text) =>
            "cannot remove the expired project {project} yet: {error}";
        Service ProblemBegan(problem: Text) => "{problem}";
        Service ProblemEnded(problem: Text, since: Timestamp) =>
            "resolved: {problem} (it began at {since})";
        Node NodeProblemBegan(problem: Text) => "{problem}";
        Node NodeProblemEnded(problem: Text, since: Timestamp) =>
            "resolved: {problem} (it began at {since})";
        Node NodeLostWithServices(node: Text, services: Text) =>
            "node {node} is lost; down because of it: {services}";
        Node NodeShuttingDown(node: Text) => "node {node} is rebooting or shutting down";
        Node RebootFailed(node: Text) => "node {node} did not reboot";
        Node NodeUpgrading(node: Text) => "node {node} is being upgraded";
        Mesh QuorumRegained(length: Duration, since: Timestamp) =>
            "the mesh had no quorum for about {}, from {since}, so it could neither replace \
             tasks nor send alerts",
            text::seconds(*length);
    }
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum MoveStep {
    Started,
    Switching,
    Done,
    Failed(Text),
}

impl fmt::Display for MoveStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Started => f.write_str("started"),
            Self::Switching => f.write_str("stopping the tasks that use it"),
            Self::Done => f.write_str("done"),
            Self::Failed(why) => write!(f, "failed because {why}"),
        }
    }
}

fn size(scale: &Scale) -> String {
    match scale {
        Scale::Replicas(count) => text::count(*count as usize, "replica"),
        Scale::Global => "one task per node".into(),
    }
}
