//! The table of hooks, and their actions.

use serde::{Deserialize, Serialize};

use super::questions::*;
use crate::{
    ids::{RevisionNo, TaskId},
    words::words,
};

/// Makes [`Hook`] and [`Question`] from one row for each hook.
macro_rules! hooks {
    ($(
        $hook:ident = $word:literal $(since $level:literal)?,
        $question:ident -> [$($action:ident),+] else $fallback:expr;
    )+) => {
        words! {
            Hook {
                $($hook = $word $(since $level)?,)+
            }
        }

        impl Hook {
            pub const ALL: &[Self] = &[$(Self::$hook),+];

            pub fn actions(self) -> &'static [Action] {
                match self {
                    $(Self::$hook => &[$(Action::$action),+],)+
                }
            }

            /// What holds if the policy fails. Where there is none, the built-in policy is asked.
            pub fn fallback(self) -> Option<Action> {
                use Action::*;
                match self {
                    $(Self::$hook => $fallback,)+
                }
            }
        }

        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(tag = "hook")]
        #[expect(clippy::large_enum_variant, reason = "most of each variant is its context")]
        pub enum Question {
            $(#[serde(rename = $word)] $hook($question),)+
        }

        impl Question {
            pub fn hook(&self) -> Hook {
                match self {
                    $(Self::$hook(_) => Hook::$hook,)+
                }
            }

            pub fn context_mut(&mut self) -> &mut Context {
                match self {
                    $(Self::$hook(question) => &mut question.context,)+
                }
            }
        }
    };
}

// Each with its question, its answers, and the answer that holds if the policy fails.
hooks! {
    OnFailure = "on-failure", FailureQuestion -> [Abort, Rollback, Continue, Retry, Accept]
        else Some(Abort);
    Cleanup = "cleanup", CleanupQuestion -> [Delete, Preserve] else Some(Preserve);
    OnDelete = "on-delete", DeleteQuestion -> [Refuse, Unbind, Cascade] else Some(Refuse);
    OnNodeLost = "on-node-lost", NodeLostQuestion -> [Reschedule, Wait, Stay] else None;
    OnDuplicate = "on-duplicate", DuplicateQuestion -> [KeepOriginal, KeepReplacement, KeepBoth]
        else None;
    Pace = "pace", PaceQuestion -> [Advance, Hold, Pause] else Some(Pause);
    Judge = "judge" since 2, JudgeQuestion -> [Wait, Pass, Rollback, Abort] else Some(Abort);
    Placement = "placement" since 2, PlacementQuestion -> [Place] else None;
    Scale = "scale" since 2, ScaleQuestion -> [Hold, Set] else Some(Hold);
    Admit = "admit" since 2, AdmitQuestion -> [Allow, Warn, Deny] else Some(Deny);
    Elect = "elect" since 3, ElectQuestion -> [Promote, Wait] else None;
}

words! {
    /// Every hook's answers. [`Hook::actions`] says which belong to which.
    Action {
        Abort = "abort",
        Rollback = "rollback",
        Continue = "continue",
        Delete = "delete",
        Preserve = "preserve",
        Refuse = "refuse",
        Unbind = "unbind",
        Cascade = "cascade",
        Reschedule = "reschedule",
        Wait = "wait",
        Stay = "stay",
        KeepOriginal = "keep-original",
        KeepReplacement = "keep-replacement",
        KeepBoth = "keep-both",
        Advance = "advance",
        Hold = "hold",
        Pause = "pause",
        Retry = "retry" since 2,
        Accept = "accept" since 2,
        Pass = "pass" since 2,
        Place = "place" since 2,
        Set = "set" since 2,
        Allow = "allow" since 2,
        Warn = "warn" since 2,
        Deny = "deny" since 2,
        Promote = "promote" since 3,
        /// Leaves the decision to the other policies. Any hook can have it.
        Abstain = "abstain" since 3,
    }
}

/// What a supervisor's question is about, with the facts that must still hold for its answer to
/// apply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Failure {
        task: TaskId,
        failed: usize,
        rolling_back: bool,
    },
    Pace {
        rolling_back: bool,
        failed: usize,
    },
    /// Whether the required `pace` policies let a rollout start.
    Start,
    Cleanup(RevisionNo),
    Loss(TaskId),
    Duplicate {
        task: TaskId,
        healthy: [bool; 2],
    },
    /// A digest of the slots and of the tasks that they have.
    Placement(u64),
    Judge,
    Scale,
    /// Whether an idle service sleeps.
    Sleep,
    /// `slots` is a digest of the candidates.
    Elect {
        sequence: u64,
        slots: u64,
    },
}

impl Topic {
    pub fn hook(self) -> Hook {
        match self {
            Self::Failure { .. } => Hook::OnFailure,
            Self::Pace { .. } | Self::Start => Hook::Pace,
            Self::Cleanup(_) => Hook::Cleanup,
            Self::Loss(_) => Hook::OnNodeLost,
            Self::Duplicate { .. } => Hook::OnDuplicate,
            Self::Placement(_) => Hook::Placement,
            Self::Judge => Hook::Judge,
            Self::Scale | Self::Sleep => Hook::Scale,
            Self::Elect { .. } => Hook::Elect,
        }
    }

    /// It is asked again and again, and so nothing waits for its next answer.
    pub fn is_periodic(self) -> bool {
        matches!(self, Self::Judge | Self::Scale | Self::Sleep)
    }
}
