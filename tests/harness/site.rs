//! A service `web` that is judged by `regression-guard`.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::{Browser, Mesh, Running, overlay, until};

pub struct Site {
    pub mesh: Mesh,
    pub extra: Value,
}

impl Site {
    pub fn new(nodes: usize, replicas: u32, order: &str) -> Self {
        let extra = json!({
            "ports": [{"published": 9000, "target": 80, "app_protocol": "http"}],
            "deploy": {"replicas": replicas, "update_config": {"order": order}},
            "x-mesh": {"policies": {"judge": "regression-guard"}},
        });
        let site = Self { mesh: Mesh::of(nodes), extra };
        site.deploy("v1", json!({})).finish().ok();
        site
    }

    pub fn deploy(&self, version: &str, more: Value) -> Running {
        let mut web = self.mesh.web(version, self.extra.clone());
        overlay(&mut web, more);
        self.mesh.compose(json!({"web": web}));
        self.mesh.spawn("deploy compose.yaml")
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        (0..self.mesh.nodes().len()).map(|node| self.mesh.at(node, 9000)).collect()
    }

    /// So that there is something to compare with.
    pub fn warm_up(&self) {
        let mut browser = Browser::at(self.mesh.at(0, 9000));
        (0..500).for_each(|_| _ = browser.get("a.example"));
    }

    pub fn answers(&self, node: usize, count: usize, version: &str) -> usize {
        let mut browser = Browser::at(self.mesh.at(node, 9000));
        (0..count).filter(|_| browser.get("a.example").task().starts_with(version)).count()
    }

    pub fn until_waiting_for(&self, text: &str) {
        until(text, || {
            self.mesh
                .run("why web")
                .stdout
                .lines()
                .any(|it| it.starts_with("waiting") && it.contains(text))
        });
    }

    pub fn is_stable(&self, revision: u32) -> bool {
        self.mesh
            .list("rollout history web")
            .iter()
            .any(|it| it["revision"] == revision && it["stable"] == true)
    }
}
