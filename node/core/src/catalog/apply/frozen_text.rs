//! The text that a catalog stores for each event until it has `Feature::TypedEvents`.
//!
//! It is part of the bytes of levels 1 and 2, so never edit it. The wording that people read from
//! level 3 on is in `model::event`.

use super::revisions::describe_scaling;
use crate::model::{CatalogEvent, MoveStep};

pub fn of(event: &CatalogEvent, actor: Option<&str>) -> String {
    use CatalogEvent::*;
    let by = actor.map(|it| format!(" by {it}")).unwrap_or_default();
    match event {
        MeshRecovered(mesh, from) => format!("mesh {mesh} was recovered from mesh {from}"),
        FormatRaised(level) => format!("the mesh now uses format {level}, so no node can go back"),
        TokenRotated => "the join token was rotated".into(),
        SettingChanged(key, value) => format!("{key} is now {value}"),
        SubnetChosen(subnet) => format!("containers get their addresses from {subnet}"),
        ContentSet(kind, name) => format!("{kind} {name} was set"),
        ContentRemoved(kind, name) => format!("{kind} {name} was removed"),
        CredentialCreated(name, role) => {
            format!("credential {name} was created, with the role {role}")
        }
        CredentialRevoked(name) => format!("credential {name} was revoked"),

        CertificateIssued(host, issuer, expiry) => {
            format!("{host} has a certificate from {issuer}, until {expiry}")
        }
        CertificateFailed(host, error) => format!("cannot get a certificate for {host}: {error}"),
        RenewalFailed(host, error, end) => {
            format!("cannot get a certificate for {host}: {error}; the present one ends at {end}")
        }

        WebhookSet(name) => format!("webhook {name} was set"),
        WebhookRemoved(name) => format!("webhook {name} was removed"),
        WebhookFailing(name, error) => format!("webhook {name} fails: {error}"),
        WebhookRecovered(name) => format!("webhook {name} works again"),

        VolumeRemoved(name) => format!("volume {name} was removed"),
        VolumeCopyRemoved(name, node) => {
            format!("the unused copy of volume {name} on {node} was removed")
        }
        VolumeMove(volumes, from, to, step) => {
            let step = match step {
                MoveStep::Started => format!("begun{by}"),
                MoveStep::Switching => "its tasks are being stopped".into(),
                MoveStep::Done => "done".into(),
                MoveStep::Failed(why) => format!("given up, as {why}"),
            };
            format!("moving volume {volumes} from {from} to {to}: {step}")
        }

        NodeJoined(node, address) => format!("node {node} joined at {address}"),
        NodeRestarted(node) => format!("node {node} restarted"),
        NodeStopped(node) => format!("node {node} stopped cleanly"),
        NodeLost(node) => format!("node {node} is lost"),
        NodeBack(node) => format!("node {node} is back"),
        NodeDraining(node) => format!("node {node} is being drained"),
        NodeActive(node) => format!("node {node} is active"),
        NodeRelabelled(node) => format!("node {node} has new labels"),
        NodeRemoving(node) => format!("node {node} is being removed"),
        NodeRemoved(node) => format!("node {node} was removed"),
        EngineFound(node) => format!("node {node} has a container engine"),
        EngineLost(node) => format!("node {node} has lost its container engine"),
        StraysFound(node) => {
            format!("node {node} runs tasks that the mesh does not know; see `nodes`")
        }
        NodeTookOver(node, id) => format!("node {node} has taken over from its former self, {id}"),

        PolicyAdded(name, module) => format!("policy {name} is now {}", module.short()),
        PolicyRemoved(name) => format!("policy {name} was removed"),
        DefaultPolicySet(hook, name) => format!("the default for {hook} is now {name}"),
        ShadowPolicySet(hook, name) => format!("the shadow for {hook} is now {name}"),
        PolicyFailed(name, hook, fallback, error) => {
            format!("policy {name} failed at {hook}, so the answer is {fallback}: {error}")
        }

        ServiceCreated => "created at revision 1".into(),
        Reconfigured(changes) => format!("reconfigured: {changes}"),
        Scaled(from, to) => format!("scaled {}", describe_scaling(*from, *to)),
        Suspended => format!("suspended{by}"),
        Unsuspended => format!("resumed{by}"),
        Triggered => format!("triggered{by}"),
        Removing => "being removed".into(),
        RemovingByCascade => "being removed, by cascade".into(),

        SlotRestarting(slot) => format!("{slot} is being restarted{by}"),
        OneOffStarted(task, revision, node) => {
            format!("one-off task {task} of revision {revision} was started on {node}{by}")
        }
        OneOffEnded(task, ending) => format!("one-off task {task} {ending}"),

        RollingOut(revision) => format!("rolling out revision {revision}"),
        Undoing(revision) => format!("rolling back to revision {revision}, as an operator asked"),
        Paused => "paused by an operator".into(),
        Resumed => "resumed".into(),
        Cancelled => "cancelled by an operator".into(),
        RolledBack(revision, reason) => format!("revision {revision} is rolled back: {reason}"),
        RolloutFailed(revision, state, reason) => {
            format!("the rollout of revision {revision} ended as {state}: {reason}")
        }
        ReleaseCreated(project, release) => format!("release {release} of {project} was made{by}"),
        ReleaseRolledBack(project, release, failure) => {
            format!("release {release} of {project} is rolled back, as it failed in {failure}")
        }
        RollingBackWithRelease(to, reason) => format!("rolling back to revision {to}: {reason}"),
        StoppingWithRelease(reason) => format!("stopping: {reason}"),

        // These happen only in a catalog that stores events as data.
        MeshFounded(_)
        | EncryptedByDefault
        | VolumeSwitched(..)
        | DataDiscarded(_)
        | HoldEnded
        | VolumeRestore(..)
        | StandbysChosen(..)
        | StandbysEnded(_)
        | StandbyBehind(..)
        | StandbyCaughtUp(_)
        | StandbySetAside(..)
        | FailedOver(..)
        | SwitchoverRequested(_)
        | Promoted(_)
        | Approved(_)
        | DefaultPolicyAdded(..)
        | DefaultPolicyRemoved(..)
        | FactSet(..)
        | FactRemoved(_)
        | Denied(..)
        | ReplicaSetAside(..)
        | BackupTargetSet
        | BackupTargetRemoved
        | BackupFailed(..)
        | BackupOverdue(..)
        | BackupRecovered(_)
        | BackupVerified(_)
        | VerificationFailed(..)
        | MaintenanceBegan(_)
        | MaintenanceEnded
        | HostAdded(..)
        | HostRemoved(_)
        | RenewalRequested(_)
        | ProjectExpired(_)
        | WokenByRequest
        | ProblemBegan(_)
        | ProblemEnded(..)
        | NodeProblemBegan(_)
        | NodeProblemEnded(..)
        | NodeLostWithServices(..)
        | NodeShuttingDown(_)
        | RebootFailed(_)
        | NodeUpgrading(_)
        | QuorumRegained(..)
        | ExpiryFailed(..) => event.to_string(),
    }
}
