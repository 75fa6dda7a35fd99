//! The rules that differ between releases. They are checked before a command is proposed: replicas
//! that each applied their own would drift apart.

use super::{Catalog, Command, NodeCommand, Rejection};
use crate::{
    model::{RESERVED_PORTS, ServiceSpec},
    policy::{BUILT_IN, Hook, Module},
    text,
};

/// The policies inside the binary, and their hooks.
pub const SHIPPED: &[(&str, &[Hook])] = &[
    (BUILT_IN, Hook::ALL),
    ("canary", &[Hook::Pace]),
    ("deploy-window", &[Hook::Pace]),
    ("protect", &[Hook::OnDelete]),
    ("quorum-guard", &[Hook::OnFailure, Hook::Pace]),
    ("regression-guard", &[Hook::Judge]),
    ("pack", &[Hook::Placement]),
    ("autoscale", &[Hook::Scale]),
    ("restricted", &[Hook::Admit]),
];

pub(super) struct Rules {
    shipped: &'static [(&'static str, &'static [Hook])],
    reserved_ports: &'static [u16],
}

impl Rules {
    pub const CURRENT: Self = Self { shipped: SHIPPED, reserved_ports: RESERVED_PORTS };

    /// Release 1's. Never edit them.
    pub const FIRST: Self = {
        use Hook::{Cleanup, OnDelete, OnDuplicate, OnFailure, OnNodeLost, Pace};
        Self {
            shipped: &[
                (BUILT_IN, &[OnFailure, Cleanup, OnDelete, OnNodeLost, OnDuplicate, Pace]),
                ("canary", &[Pace]),
                ("deploy-window", &[Pace]),
                ("protect", &[OnDelete]),
                ("quorum-guard", &[OnFailure, Pace]),
            ],
            reserved_ports: &[7421, 7422],
        }
    };

    pub fn check(&self, catalog: &Catalog, command: &Command) -> Result<(), Rejection> {
        match command {
            Command::Deploy { services, .. } => services.iter().try_for_each(|spec| {
                let invalid = |why| Rejection::Invalid(format!("{}: {why}", spec.name));
                self.check_spec(catalog, spec).map_err(invalid)
            }),
            Command::DefaultPolicy { hook, name, .. } => {
                self.check_choice(catalog, name, *hook).map_err(Rejection::Invalid)
            }
            Command::DefaultShadow(hook, Some(choice)) => {
                self.check_choice(catalog, choice.module.name(), *hook).map_err(Rejection::Invalid)
            }
            // A name that was free in release 1 stays so: an added policy hides the shipped one.
            Command::AddPolicy { name, .. } if Self::FIRST.hooks_of(name).is_some() => {
                Err(is_shipped(name))
            }
            Command::RemovePolicy(name)
                if !catalog.policies.added.contains_key(name) && self.hooks_of(name).is_some() =>
            {
                Err(is_shipped(name))
            }
            _ => Ok(()),
        }
    }

    fn check_spec(&self, catalog: &Catalog, spec: &ServiceSpec) -> Result<(), String> {
        spec.check_ports(self.reserved_ports)?;
        spec.check_policies()?;
        spec.check_schedule()?;
        spec.settings.choices().try_for_each(|(hook, choice)| match &choice.module {
            Module::Named(name) => self.check_choice(catalog, name, *hook),
            // The node that receives it checks its hooks, as that takes a compiler.
            Module::File { .. } => Ok(()),
        })
    }

    fn check_choice(&self, catalog: &Catalog, name: &str, hook: Hook) -> Result<(), String> {
        let added = catalog.policies.added.get(name);
        match added.map(|module| &module.hooks[..]).or_else(|| self.hooks_of(name)) {
            Some(hooks) if hooks.contains(&hook) || added.is_some_and(|it| it.may_have(hook)) => {
                Ok(())
            }
            Some(hooks) => {
                Err(format!("policy `{name}` has no {hook} hook, only {}", text::list(hooks)))
            }
            None => Err(format!("there is no policy `{name}`; use `policy add`, or give a file")),
        }
    }

    fn hooks_of(&self, shipped: &str) -> Option<&'static [Hook]> {
        self.shipped.iter().find(|(name, _)| *name == shipped).map(|(_, hooks)| *hooks)
    }
}

fn is_shipped(name: &str) -> Rejection {
    Rejection::Refused(format!("`{name}` is the name of a policy that ships with meshnode"))
}

impl Command {
    /// Whether it changes how later commands are [checked](Catalog::check), so that it must have
    /// been applied before they are.
    pub fn affects_checks(&self) -> bool {
        matches!(
            self,
            Self::AddPolicy { .. }
                | Self::RemovePolicy(_)
                | Self::AddCredential(..)
                | Self::RemoveCredential(_)
                | Self::Set(_)
        ) || self.affects_ingress()
    }

    /// Whether it records a node's first start, or a later one. That affects the checks of all
    /// commands but another such.
    pub fn is_join(&self) -> bool {
        matches!(self, Self::Node(_, NodeCommand::Admit { .. } | NodeCommand::Register(_)))
    }
}
