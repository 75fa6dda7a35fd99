//! The policies that the mesh uses.

use std::collections::BTreeSet;

use crate::{catalog::Catalog, ids::Digest, policy::Module};

/// The digest of every policy module that is added or chosen.
pub fn policy_blobs(catalog: &Catalog) -> BTreeSet<Digest> {
    let choices = catalog.services.values().flat_map(|service| service.settings.choices());
    let chosen = choices.filter_map(|(_, choice)| catalog.policies.digest(&choice.module));
    chosen.chain(catalog.policies.added.values().map(|module| module.digest)).collect()
}

/// Every name of a policy that a service or the mesh has chosen.
pub fn chosen_policies(catalog: &Catalog) -> impl Iterator<Item = &str> {
    let choices = catalog.services.values().flat_map(|service| service.settings.choices());
    let choices = choices.chain(catalog.policies.choices()).map(|(_, choice)| choice);
    let named = choices.filter(|it| matches!(it.module, Module::Named(_)));
    named.map(|choice| choice.module.name()).collect::<BTreeSet<_>>().into_iter()
}
