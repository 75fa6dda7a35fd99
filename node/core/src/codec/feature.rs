//! What each format level adds. Code asks for a feature, never for a number.

macro_rules! features {
    ($(level $level:literal { $($(#[$doc:meta])* $name:ident,)+ })+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Feature {
            $($($(#[$doc])* $name,)+)+
        }

        impl Feature {
            pub const fn level(self) -> u8 {
                match self {
                    $($(Self::$name)|+ => $level,)+
                }
            }
        }
    };
}

features! {
    level 2 {
        /// Events, rollouts and revisions record who made the change.
        Actors,
        /// The decisions that a service keeps are bounded in bytes, not only in number.
        BoundedDecisions,
        /// A host that joins again can take over the tasks and data of its former node.
        HostTakeover,
        /// HTTP routing by host name, with its settings and certificates.
        Ingress,
        /// The `judge`, `placement`, `scale` and `admit` hooks, and shadow policies.
        MoreHooks,
        /// Deploys are recorded as releases, and each revision keeps its service's labels.
        Releases,
        /// A rotated secret also reaches the tasks of a halted rollout.
        RotationWhileHalted,
        /// Rules that vary between versions are checked before proposing, not while applying.
        RulesCheckedByLeader,
        /// Answers of the second policy contract can be stored, with their memos.
        SecondContract,
        /// A volume records which projects use it, and whether it has a driver.
        VolumeOwners,
    }
    level 3 {
        /// Volumes are backed up to a restic repository, and restored from it.
        Backups,
        /// A proposal names the catalog that it was checked against, to spare the leader a check.
        CheckedOnce,
        /// Traffic between hosts is encrypted unless an admin turns that off.
        DefaultEncryption,
        /// Logins, rate limits, compression, maintenance, added hosts and DNS challenges.
        FrontDoor,
        /// Problems and shutdowns are recorded, alerts are resolved, and drains follow previews.
        Health,
        /// Nodes search their logs, and keep the last lines of failed tasks.
        LogSearch,
        /// A task's main port may be its image's lowest, for a Traefik router that names none.
        LowestImagePort,
        /// An operation's outcome is recorded for the command that waits on it.
        OperationOutcomes,
        /// Projects can expire, services can sleep, and a credential can take a pattern.
        Previews,
        /// Names that are shared across the mesh record their project.
        ProjectIsolation,
        /// `rollout resume` is a command of its own, not a plan.
        ResumeCommand,
        /// A rollout can be promoted, keeps its reason through a pause, and is recorded in full.
        RolloutControl,
        /// Gateways count requests by route and outcome, and can replay them.
        RouteCounts,
        /// Several policies on a hook, required ones, facts, approvals, and `mesh:policy-extras`.
        TeamPolicies,
        /// Events are stored as data, and put into words when they are read.
        TypedEvents,
        /// The catalog records the volumes that images declare, and removed nodes' data.
        VolumeSafety,
    }
}
