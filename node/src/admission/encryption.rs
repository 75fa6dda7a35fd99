//! Getting the nodes ready for a command that turns encryption on, and what to tell its sender.

use mesh_core::{
    catalog::{Catalog, Command, Setting},
    model::WIREGUARD_PORT,
    text,
};

use super::Admission;
use crate::traffic::trial;

impl Admission {
    /// Has the tunnels up and their handshakes done before any traffic needs them. Gives what failed.
    pub(super) async fn prepare_encryption(
        &self,
        catalog: &Catalog,
        command: &Command,
    ) -> Vec<String> {
        let turns_it_on = match command {
            Command::Set(Setting::EncryptTraffic(is_on)) => *is_on,
            Command::Deploy { services, .. } => {
                services.iter().any(|it| it.template.networking.is_encrypted())
            }
            _ => false,
        };
        if !turns_it_on || catalog.encrypts_traffic() {
            return Vec::new();
        }
        let (mut nodes, alive) = (trial::candidates(catalog), self.alive.borrow().clone());
        nodes.retain(|it| it.id == self.net.me || alive.contains(&it.id));
        let failures = trial::run(&self.net, catalog, &nodes, None, trial::SHORT).await;
        failures.into_iter().map(|it| format!("{it}; {}", trial::remedy())).collect()
    }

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
