//! Small values that people and monitoring systems set for policies to read.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    model::{AccessRole, Credential},
    time::Timestamp,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    pub by_key: Arc<BTreeMap<FactKey, Fact>>,
}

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
    pub authority: Authority,
}

/// How far the one who sets a fact is trusted, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Authority {
    SomeProjects,
    AllProjects,
    Admin,
}

impl Authority {
    pub fn of(credential: &Credential) -> Self {
        match credential.role {
            AccessRole::Admin => Self::Admin,
            _ if credential.projects.is_empty() => Self::AllProjects,
            _ => Self::SomeProjects,
        }
    }
}

impl Fact {
    /// A fact may be what holds someone's deploys, so an equal cannot change it.
    pub fn yields_to(&self, actor: Option<&str>, authority: Authority) -> bool {
        authority == Authority::Admin
            || authority > self.authority
            || self.actor.as_deref() == actor
    }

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
        self.by_key.iter().filter(move |(key, fact)| is_seen(key) && fact.holds_at(now))
    }

    /// A project's fact takes the place of the mesh's, if its author could have changed that.
    pub fn of(&self, project: &str, now: Timestamp) -> BTreeMap<&str, &str> {
        let mut facts = BTreeMap::<_, &Fact>::new();
        // The mesh's come first.
        for (key, fact) in self.seen_by(project, now) {
            if facts
                .get(&*key.name)
                .is_none_or(|it| it.yields_to(fact.actor.as_deref(), fact.authority))
            {
                facts.insert(&*key.name, fact);
            }
        }
        facts.into_iter().map(|(name, it)| (name, &*it.value)).collect()
    }

    pub fn next_expiry(&self, project: &str, now: Timestamp) -> Option<Timestamp> {
        self.seen_by(project, now).filter_map(|(_, it)| it.expires_at).min()
    }
}
