//! What to tell the person who has just turned encryption on.

use mesh_core::{model::WIREGUARD_PORT, text};

use super::Admission;

impl Admission {
    pub(super) fn encryption_warnings(&self) -> Vec<String> {
        let (catalog, alive) = (self.replica.catalog(), self.alive.borrow().clone());
        let able = Vec::from_iter(
            catalog
                .nodes
                .values()
                .filter(|it| it.profile.underlay.is_some() && catalog.encrypts_traffic()),
        );
        let silent = text::list(
            able.iter()
                .filter(|it| it.id != self.net.me && !alive.contains(&it.id))
                .map(|it| it.name()),
        );
        let unable = text::list(catalog.nodes_without_encryption().map(|it| it.name()));
        let warnings = [
            (able.len() > 1).then(|| format!("traffic between hosts now goes through WireGuard, on UDP port {WIREGUARD_PORT}; `meshnode doctor` checks that it gets through")),
            (!unable.is_empty()).then(|| format!("{unable} cannot encrypt, which takes root and a host of its own, so no traffic passes between there and other hosts")),
            (!silent.is_empty()).then(|| format!("{silent} has not heard of it: until its daemon is back, what it sends is in the clear, and gets no answer")),
        ];
        warnings.into_iter().flatten().collect()
    }
}
