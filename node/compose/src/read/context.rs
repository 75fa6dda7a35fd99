//! What reading a service needs from its project, and what it adds to the project.

use std::collections::{BTreeMap, BTreeSet};

use mesh_core::ids::{Digest, ServiceName, check_name};

use crate::{
    Build, Error, PolicyFile, Variables, Warning, error::Result, fields::unknown, yaml::Node,
};

pub struct Context<'a> {
    pub root: &'a Node,
    pub project: &'a str,
    pub variables: &'a Variables,
    pub services: BTreeSet<&'a str>,
    pub modules: BTreeMap<Digest, PolicyFile>,
    pub builds_all: bool,
    pub builds: BTreeMap<String, Build>,
    pub warnings: Vec<Warning>,
    pub unreadable: Vec<Error>,
}

impl<'a> Context<'a> {
    pub fn warn(&mut self, node: &Node, message: impl Into<String>) {
        self.warnings.push(node.at.warning(message));
    }

    /// The top-level entry of `section` that `reference` names.
    pub fn declaration(&self, section: &str, reference: &Node) -> Result<&'a Node> {
        let name = reference.text()?;
        let declared = || self.root.get(section).into_iter().flat_map(Node::entries);
        declared().find(|(key, _)| *key == name).map(|(_, node)| node).ok_or_else(|| {
            let nearest = unknown("name", name, declared().map(|(key, _)| key.as_str()));
            reference.error(format!("{nearest} (see the top-level `{section}`)"))
        })
    }

    /// The value of the variable that `node` names. An unset one stops a deploy, but not a check.
    pub fn secret_variable(&mut self, node: &Node) -> Result<String> {
        let name = node.text()?;
        let value = self.variables.get(name).cloned();
        Ok(self.unless_unreadable(value.ok_or_else(|| node.error(format!("{name} is not set")))))
    }

    pub fn unless_unreadable<T: Default>(&mut self, content: Result<T>) -> T {
        content.map_err(|error| self.unreadable.push(error)).unwrap_or_default()
    }

    pub fn service_name(&self, node: &Node) -> Result<ServiceName> {
        let name = ServiceName::within(self.project, node.text()?);
        check_name("project", &name.project)
            .and_then(|()| check_name("service", &name.name))
            .map_err(|why| node.error(why))?;
        Ok(name)
    }
}
