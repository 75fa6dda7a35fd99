//! Warnings about what a file expects of Swarm itself.

use mesh_core::model::ServiceSpec;

use super::Reader;
use crate::{
    swarm_template::{Facts, is_template},
    yaml::Node,
};

impl Reader<'_> {
    pub(super) fn warn_of_swarm(&mut self, service: &Node, spec: &ServiceSpec) {
        let template = &spec.template;
        let asks_swarm = |text: &str| {
            let text = text.to_lowercase().replace('_', ".");
            ["providers.swarm", "docker.swarmmode", "dockerswarm.sd.configs"]
                .iter()
                .any(|it| text.contains(it))
        };
        let contents = template.files.iter().filter_map(|file| str::from_utf8(&file.content).ok());
        let words = template.argv().chain(template.environment.keys()).map(String::as_str);
        let socket = service
            .items("volumes")
            .iter()
            .find(|it| it.text_at("source").is_some_and(|source| source.ends_with("/docker.sock")));
        if words.chain(contents).any(asks_swarm) {
            self.warn(
                service,
                "this asks Swarm's API for services, and meshnode has none, so it will find nothing; \
                 point it at the services by name, or if it is Traefik, drop it and set `traefik-labels`",
            );
        } else if let Some(socket) = socket {
            self.warn(
                socket,
                "the engine's socket shows only that node's containers, and has no Swarm API",
            );
        }

        let facts = Facts::sample(&spec.name, &spec.settings.labels);
        let values = service.get("environment").into_iter().flat_map(Node::entries);
        for node in values.map(|(_, node)| node).chain(service.get("hostname")) {
            let text = node.text().unwrap_or_default();
            if is_template(text) && facts.render(text).is_err() {
                self.warn(
                    node,
                    "this is no template that Swarm could fill in, so it is passed on as it is",
                );
            }
        }
    }
}
