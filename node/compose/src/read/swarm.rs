//! Warnings about files that rely on Swarm itself.

use mesh_core::model::ServiceSpec;

use crate::{
    Warning,
    swarm_template::{Facts, is_template},
    yaml::Node,
};

/// Settings with which Traefik and Prometheus discover services through Swarm's API.
const DISCOVERY: [&str; 3] = ["providers.swarm", "docker.swarmmode", "dockerswarm.sd.configs"];

pub(super) fn warnings(service: &Node, spec: &ServiceSpec) -> Vec<Warning> {
    let (template, mut warnings) = (&spec.template, Vec::new());
    let uses_discovery = |text: &str| {
        let text = text.to_lowercase().replace('_', ".");
        DISCOVERY.iter().any(|it| text.contains(it))
    };
    let contents = template.files.iter().filter_map(|file| str::from_utf8(&file.content).ok());
    let words = template.argv().chain(template.environment.keys()).map(String::as_str);
    let is_socket =
        |it: &&Node| it.text_at("source").is_some_and(|it| it.ends_with("/docker.sock"));
    if words.chain(contents).any(uses_discovery) {
        warnings.push(service.at.warning(
            "this service discovers others through Swarm's API, which meshnode does not have. \
             Point it at them by name. If it is Traefik, remove it and set `traefik-labels`",
        ));
    } else if let Some(socket) = service.items("volumes").iter().find(is_socket) {
        let warning =
            "the Docker socket shows only its own node's containers, and has no Swarm API";
        warnings.push(socket.at.warning(warning));
    }

    let facts = Facts::sample(&spec.name, &spec.settings.labels);
    let values = service.get("environment").into_iter().flat_map(Node::entries);
    for node in values.map(|(_, node)| node).chain(service.get("hostname")) {
        let text = node.text().unwrap_or_default();
        if is_template(text) && facts.render(text).is_err() {
            warnings.push(node.at.warning("invalid Swarm template; the value is used unchanged"));
        }
    }
    warnings
}
