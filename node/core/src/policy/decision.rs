//! A policy's answer, and its record.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use super::hooks::{Action, Hook, Question};
use crate::{
    codec::{self, Since},
    ids::{Digest, SlotNo},
    text,
    time::Timestamp,
};

/// The shipped policy whose hold means that a person should look at the rollout.
pub const APPROVAL: &str = "approval";
pub const MAX_MEMO_BYTES: usize = 1024;
pub const MAX_REASON_BYTES: usize = 1024;
/// The slots of one `placement` question.
pub const MAX_WAVE: usize = 1000;
const MAX_NODE_NAME_BYTES: usize = 255;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub action: Action,
    pub reason: String,
    /// For `advance`.
    #[serde(default)]
    pub slots: u32,
    /// For the `wait` of `on-node-lost` and `elect`, and the `hold` of `pace`.
    #[serde(default)]
    pub seconds: f64,
    #[serde(default)]
    pub memo: Since<2, Option<String>>,
    /// For the `wait` of `judge`.
    #[serde(default)]
    pub share: Since<2, Option<f64>>,
    /// For `set`.
    #[serde(default)]
    pub replicas: Since<2, Option<u32>>,
    /// For `place`: where the slots go that `nodes` does not reach.
    #[serde(default)]
    pub node: Since<2, Option<String>>,
    #[serde(default)]
    pub nodes: Since<2, Vec<String>>,
    /// For `promote`.
    #[serde(default)]
    pub slot: Since<3, Option<SlotNo>>,
}

impl Hook {
    /// The fields that its answers have, besides `action`, `reason` and `memo`.
    pub fn answer_fields(self) -> &'static [&'static str] {
        match self {
            Self::Pace => &["slots", "seconds"],
            Self::OnNodeLost => &["seconds"],
            Self::Judge => &["share"],
            Self::Placement => &["node", "nodes"],
            Self::Scale => &["replicas"],
            Self::Elect => &["slot", "seconds"],
            _ => &[],
        }
    }
}

impl Answer {
    pub fn new(action: Action, reason: impl Into<String>) -> Self {
        let (slots, seconds, memo, share, replicas, node, nodes, slot) = Default::default();
        let reason = reason.into();
        Self { action, reason, slots, seconds, memo, share, replicas, node, nodes, slot }
    }

    /// Parses and checks a policy's output.
    pub fn read(hook: Hook, mut json: serde_json::Value) -> Result<Self, String> {
        if let Some(object) = json.as_object_mut() {
            let has = |key: &str| {
                ["action", "reason", "memo"].contains(&key) || hook.answer_fields().contains(&key)
            };
            object.retain(|key, value| has(key) && !value.is_null());
            // A command may remember any JSON, which comes back as its text.
            if let Some(memo) = object.get_mut("memo").filter(|it| !it.is_string()) {
                *memo = memo.to_string().into();
            }
        }
        if json["action"] == Action::Abstain.word() && json.get("reason").is_none() {
            json["reason"] = "".into();
        }
        let invalid =
            |why: String| format!("invalid answer: {}", text::clip(&why, MAX_REASON_BYTES));
        let answer: Self =
            serde_json::from_value(json).map_err(|error| invalid(error.to_string()))?;
        answer.check(hook).map_err(invalid)?;
        Ok(Self { reason: text::clip(&answer.reason, MAX_REASON_BYTES), ..answer })
    }

    pub fn check(&self, hook: Hook) -> Result<(), String> {
        let is_timed = hook != Hook::Elect && hook.answer_fields().contains(&"seconds");
        let mut names = self.node.iter().chain(&*self.nodes);
        match self.action {
            action if action != Action::Abstain && !hook.actions().contains(&action) => {
                Err(format!(
                    "`{action}` is not an answer to {hook}; expected one of {}",
                    text::list(hook.actions())
                ))
            }
            Action::Advance if self.slots == 0 => {
                Err("`advance` needs `slots` of 1 or more".into())
            }
            Action::Wait | Action::Hold
                if is_timed && !(self.seconds > 0.0 && self.seconds.is_finite()) =>
            {
                Err(format!("`{}` needs `seconds` above 0", self.action))
            }
            Action::Set if self.replicas.is_none() => Err("`set` needs `replicas`".into()),
            Action::Promote if self.slot.is_none() => Err("`promote` needs `slot`".into()),
            _ if self.share.is_some_and(|it| !(0.0..=1.0).contains(&it)) => {
                Err("`share` must be from 0 to 1".into())
            }
            _ if self.memo.as_ref().is_some_and(|it| it.len() > MAX_MEMO_BYTES) => {
                Err(format!("a `memo` can have at most {MAX_MEMO_BYTES} bytes"))
            }
            _ if self.nodes.len() > MAX_WAVE || names.any(|it| it.len() > MAX_NODE_NAME_BYTES) => {
                Err("`node` and `nodes` must be node names, at most one for each slot".into())
            }
            _ => Ok(()),
        }
    }

    /// Refuses an answer that names something which its question did not offer.
    pub fn fits(&self, question: &Question) -> Result<(), String> {
        let (Question::Elect(question), Some(slot)) = (question, self.promoted()) else {
            return Ok(());
        };
        let offered = Vec::from_iter(question.candidates.iter().map(|it| it.slot));
        match offered.contains(&slot) {
            true => Ok(()),
            false => Err(format!(
                "invalid answer: slot {slot} is not among the candidates ({})",
                text::list(offered)
            )),
        }
    }

    pub fn promoted(&self) -> Option<SlotNo> {
        self.slot.filter(|_| self.action == Action::Promote)
    }

    /// How long to wait or hold. The floor keeps a policy from spinning the catalog, and the
    /// ceiling has it asked again at least daily.
    pub fn delay(&self) -> Duration {
        Duration::try_from_secs_f64(self.seconds.clamp(0.05, 86_400.0)).unwrap_or_default()
    }

    /// For the slot at `position` in a wave.
    pub fn node_at(&self, position: usize) -> Option<&String> {
        self.nodes.get(position).or(self.node.as_ref())
    }

    /// Whether following either comes to the same. A reason in other words is no other decision.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let mut positions = 0..self.nodes.len().max(other.nodes.len()).max(1);
        self.action == other.action
            && match self.action {
                Action::Advance => self.slots == other.slots,
                Action::Wait | Action::Hold => {
                    (self.seconds, self.share) == (other.seconds, other.share)
                }
                Action::Set => self.replicas == other.replicas,
                Action::Promote => self.slot == other.slot,
                Action::Place => positions.all(|at| self.node_at(at) == other.node_at(at)),
                _ => true,
            }
    }

    /// The JSON form, with only the fields that its action uses.
    pub fn to_json(&self) -> serde_json::Value {
        let mut json = serde_json::json!({"action": self.action, "reason": self.reason});
        match self.action {
            Action::Advance => json["slots"] = self.slots.into(),
            Action::Wait | Action::Hold if self.seconds > 0.0 => {
                json["seconds"] = self.seconds.into()
            }
            Action::Wait if self.share.is_some() => json["share"] = self.share.0.into(),
            Action::Set => json["replicas"] = self.replicas.0.into(),
            Action::Promote => json["slot"] = self.slot.0.into(),
            _ => {}
        }
        if !self.nodes.is_empty() {
            json["nodes"] = self.nodes.as_slice().into();
        }
        for (key, text) in [("node", &self.node), ("memo", &self.memo)] {
            text.iter().for_each(|text| json[key] = text.as_str().into());
        }
        json
    }
}

/// "wait, share 0.1: Waiting for traffic".
impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.action)?;
        let json = self.to_json();
        let fields = json.as_object().into_iter().flatten();
        for (key, value) in fields.filter(|(key, _)| *key != "action" && *key != "reason") {
            write!(f, ", {key} {}", text::clip(&value.to_string(), 200))?;
        }
        write!(f, ": {}", self.reason)
    }
}

/// A question and its answer, as recorded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub at: Timestamp,
    pub hook: Hook,
    pub policy: String,
    pub digest: Option<Digest>,
    /// As JSON, just as the policy saw it.
    pub question: String,
    pub answer: Answer,
    /// Why the policy gave no answer, in which case `answer` is the fallback.
    pub error: Option<String>,
    /// What the policy printed.
    pub output: String,
    /// The promise that kept the answer from being followed.
    pub overruled: Option<String>,
    pub shadow: Since<2, Option<Box<Shadow>>>,
    /// What each policy answered. Empty if the only one was ordinary and did not abstain.
    pub opinions: Since<3, Vec<Opinion>>,
}

/// One policy's part in a decision.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Opinion {
    pub policy: String,
    /// Tells it from the hook's other policies of that name. Its memo is kept by this.
    pub key: String,
    pub digest: Option<Digest>,
    pub is_required: bool,
    /// What its question had in place of the recorded one's.
    pub settings: String,
    pub memo: Option<String>,
    /// The fallback, if there is an `error`.
    pub answer: Answer,
    pub error: Option<String>,
    pub output: String,
    pub has_won: bool,
}

/// What a policy said that is asked too, and not followed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shadow {
    pub policy: String,
    pub answer: Result<Answer, String>,
    pub output: String,
}

/// Drops the oldest decisions of one write until their record cannot keep it from being committed.
pub fn keep_recordable<T>(entries: &mut Vec<T>, decision: fn(&T) -> &Decision) {
    const BYTES_PER_WRITE: usize = 512 << 10;
    let mut size = 0;
    let fits = |entry: &&T| {
        size += codec::size_of(decision(entry));
        size <= BYTES_PER_WRITE
    };
    let kept = entries.iter().rev().take_while(fits).count();
    entries.drain(..entries.len() - kept);
}

impl Decision {
    /// Whether it would add nothing to a record that ends with `last`.
    pub fn repeats(&self, last: &Self) -> bool {
        let is_same = |a: &Answer, b: &Answer| a.agrees_with(b) && a.memo == b.memo;
        let shadows_repeat = match (&*self.shadow, &*last.shadow) {
            (Some(a), Some(b)) if a.policy == b.policy => match (&a.answer, &b.answer) {
                (Ok(a), Ok(b)) => is_same(a, b),
                (a, b) => a.is_err() && b.is_err(),
            },
            (a, b) => a.is_none() && b.is_none(),
        };
        let source = |it: &Self| (it.digest, it.error.is_some());
        let opinions_repeat = self.opinions.len() == last.opinions.len()
            && self.opinions.iter().zip(&*last.opinions).all(|(a, b)| {
                (a.digest, a.error.is_some()) == (b.digest, b.error.is_some())
                    && is_same(&a.answer, &b.answer)
            });
        source(self) == source(last)
            && is_same(&self.answer, &last.answer)
            && shadows_repeat
            && opinions_repeat
    }

    /// The reason of the `approval` policy, if that holds the rollout, whichever answer has won.
    pub fn awaited_approval(&self) -> Option<&str> {
        let opinions = self.opinions.iter().map(|it| (&it.policy, &it.answer));
        let mut answers = opinions.chain([(&self.policy, &self.answer)]);
        let held =
            answers.find(|(policy, answer)| *policy == APPROVAL && answer.action == Action::Hold);
        held.map(|(_, answer)| &*answer.reason)
    }

    /// What it takes of a service's bound on recorded bytes.
    pub fn recorded_bytes(&self) -> usize {
        self.question.len() + self.opinions.iter().map(codec::size_of).sum::<usize>()
    }

    pub fn shadow_disagrees(&self) -> bool {
        let agrees = |it: &Shadow| {
            it.answer
                .as_ref()
                .is_ok_and(|it| it.action == Action::Abstain || it.agrees_with(&self.answer))
        };
        // A judge that waits has no verdict yet, which is no other verdict.
        let is_undecided = |it: &Shadow| {
            self.hook == Hook::Judge && it.answer.as_ref().is_ok_and(|it| it.action == Action::Wait)
        };
        self.shadow.as_deref().is_some_and(|it| !agrees(it) && !is_undecided(it))
    }
}
