//! The projects that `deploy --expires` has created.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::ContentKey;
use crate::time::Timestamp;

/// By project. A record outlives its project's services, until their data is gone too.
pub type Expiries = Arc<BTreeMap<String, Expiry>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Expiry {
    /// Counted from each deploy.
    pub lifetime: Duration,
    pub at: Timestamp,
    /// The secrets and configs that its deploys have used. No others are deleted with it.
    pub contents: BTreeSet<ContentKey>,
    /// Its removal has begun, and no deploy can renew it.
    pub has_expired: bool,
    /// Why the removal last failed.
    pub failure: Option<String>,
}

/// What a deploy's `--expires` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Lifetime {
    For(Duration),
    Unlimited,
}
