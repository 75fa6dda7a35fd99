//! Small values that people and monitoring systems set for policies to read.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::time::Timestamp;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts(pub BTreeMap<FactKey, Fact>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FactKey {
    /// `None` for the whole mesh.
    pub project: Option<String>,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fact {
    pub value: String,
    pub expires_at: Option<Timestamp>,
    pub set_at: Timestamp,
    pub actor: Option<String>,
    /// A credential that is limited to some projects has set it.
    pub is_by_tenant: bool,
}

impl Fact {
    pub fn holds_at(&self, now: Timestamp) -> bool {
        self.expires_at.is_none_or(|it| now < it)
    }
}

impl Facts {
    fn seen_by<'a>(
        &'a self,
        project: &str,
        now: Timestamp,
    ) -> impl Iterator<Item = (&'a FactKey, &'a Fact)> {
        let is_seen = move |key: &FactKey| key.project.as_ref().is_none_or(|it| it == project);
        self.0.iter().filter(move |(key, fact)| is_seen(key) && fact.holds_at(now))
    }

    /// A project's fact takes the place of the mesh's, unless that would let a team lift a freeze.
    pub fn of(&self, project: &str, now: Timestamp) -> BTreeMap<&str, &str> {
        let mut facts = BTreeMap::new();
        // The mesh's come first.
        for (key, fact) in self.seen_by(project, now) {
            if !fact.is_by_tenant || !facts.contains_key(&*key.name) {
                facts.insert(&*key.name, &*fact.value);
            }
        }
        facts
    }

    pub fn next_expiry(&self, project: &str, now: Timestamp) -> Option<Timestamp> {
        self.seen_by(project, now).filter_map(|(_, it)| it.expires_at).min()
    }
}
