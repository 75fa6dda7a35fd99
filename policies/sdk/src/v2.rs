//! All ten hooks, at version 2 of the contract.
//!
//! ```
//! use mesh_policy::v2::judge::{Action, Answer, Question};
//!
//! fn judge(question: Question) -> Answer {
//!     match question.new.traffic {
//!         Some(traffic) if traffic.errors > 0 => Answer::new(Action::Rollback, "a request failed"),
//!         Some(traffic) if traffic.requests >= 100 => Answer::new(Action::Pass, "100 went well"),
//!         _ => Answer::wait(0.1, "it has had too few requests"),
//!     }
//! }
//!
//! mesh_policy::v2::export!(judge);
//!
//! assert_eq!(judge(Question::default()).share, Some(0.1));
//! ```

pub use types::{Bucket, Context, Label, Node, Revision, Signal, Traffic, Trigger};

/// What several hooks share.
pub mod types {
    wit_bindgen::generate!({
        path: "../../wit/2",
        inline: "package mesh:sdk2; world shared { import mesh:policy/types@2.0.0; }",
        world: "mesh:sdk2/shared",
        generate_all,
        generate_unused_types: true,
    });
    pub use mesh::policy::types::*;
}

include!(concat!(env!("OUT_DIR"), "/hooks_v2.rs"));

helpers!();

#[doc(hidden)]
#[macro_export]
macro_rules! export_v2 {
    ($($hook:ident),+ $(,)?) => {$(
        $crate::export_hook!($hook, $crate::v2::$hook);
    )+};
}

/// Exports functions as the hooks that they are named after: `export!(judge, pace)`.
#[doc(inline)]
pub use export_v2 as export;

impl judge::Answer {
    /// With `share` of the requests going to the new revision meanwhile.
    pub fn wait(share: f64, reason: impl Into<String>) -> Self {
        Self { share: Some(share), ..Self::new(judge::Action::Wait, reason) }
    }
}

impl scale::Answer {
    pub fn set(replicas: u32, reason: impl Into<String>) -> Self {
        Self { replicas: Some(replicas), ..Self::new(scale::Action::Set, reason) }
    }

    pub fn hold(reason: impl Into<String>) -> Self {
        Self::new(scale::Action::Hold, reason)
    }
}

impl Traffic {
    /// The milliseconds within which this `part` of the requests were answered: 0.5 for the median.
    pub fn quantile(&self, part: f64) -> Option<f64> {
        let mut left = (self.slower_than(0.0) as f64 * part).ceil() as u64;
        let is_reached = |bucket: &&Bucket| {
            left = left.saturating_sub(bucket.count);
            left == 0
        };
        self.latency.iter().find(is_reached).map(|bucket| bucket.up_to_ms)
    }

    /// How many requests are in the buckets that end after `ms`.
    pub fn slower_than(&self, ms: f64) -> u64 {
        self.latency.iter().filter(|bucket| bucket.up_to_ms > ms).map(|bucket| bucket.count).sum()
    }

    pub fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.errors += other.errors;
        for bucket in &other.latency {
            match self.latency.binary_search_by(|own| own.up_to_ms.total_cmp(&bucket.up_to_ms)) {
                Ok(at) => self.latency[at].count += bucket.count,
                Err(at) => self.latency.insert(at, *bucket),
            }
        }
    }
}
