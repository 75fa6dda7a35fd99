//! What a credential may change. It goes by the catalog before and after, and not by the request, so
//! it holds however a revision comes to run. The leader checks it last, on the state that it writes to.

use super::{
    Catalog, Command, Proposal, Rejection, RemovalOrder, ServiceCommand, Setting,
    ownership::{Ownership, ResourceKind, resources_of},
};
use crate::{
    ids::ServiceId,
    ingress::{Rule, entry_point_labels, has_traefik_labels},
    model::{
        AccessRole, BindingState, Credential, Grant, IngressSetting, Service, Settings, Template,
    },
};

impl Catalog {
    pub(super) fn authorize(&self, proposal: &Proposal) -> Result<(), Rejection> {
        let credential = proposal.credential.map(|it| self.credential(&it, proposal.at));
        let Some(credential) = credential.transpose()?.filter(|it| it.role != AccessRole::Admin)
        else {
            return self.check_shared_names(None, &proposal.command);
        };
        credential.check_role(AccessRole::Deploy)?;
        self.check_reach(credential, &proposal.command)?;
        self.check_shared_names(Some(credential), &proposal.command)?;
        match &proposal.command {
            Command::BeginOneOff { service, one_off, .. } => {
                let revision = self
                    .services
                    .get(service)
                    .and_then(|it| Some((it, it.revisions.get(&one_off.revision)?)));
                revision.map_or(Ok(()), |(service, it)| {
                    self.check_entry(credential, service, &it.template)
                })
            }
            command => {
                let mut after = self.clone();
                after.apply(proposal)?;
                let is_restart = matches!(command, Command::Service(_, ServiceCommand::Restart));
                Change { credential, before: self, after: &after, is_restart }.check()
            }
        }
    }

    /// These hold for an admin too, who would take another's port or volume only by mistake.
    fn check_shared_names(
        &self,
        credential: Option<&Credential>,
        command: &Command,
    ) -> Result<(), Rejection> {
        match command {
            Command::Deploy { services, .. } => services.iter().try_for_each(|spec| {
                self.check_gained_ports(credential, &spec.name, &spec.template)?;
                self.check_names_are_free(spec)
            }),
            Command::Set(Setting::Ingress(
                IngressSetting::HttpPort(port) | IngressSetting::HttpsPort(port),
            )) => self.check_ingress_port(*port),
            _ => Ok(()),
        }
    }

    /// Refuses a command that names another project's service, and any that is not about services.
    fn check_reach(&self, credential: &Credential, command: &Command) -> Result<(), Rejection> {
        let removed = |order: &RemovalOrder| {
            let unbound = order.severed.iter().map(|(_, consumer)| consumer);
            Vec::from_iter(order.named.iter().chain(&order.cascaded).chain(unbound).copied())
        };
        let named: Vec<ServiceId> = match command {
            Command::Deploy { services, prune } => {
                services.iter().try_for_each(|it| credential.check_project(&it.name.project))?;
                prune.iter().flat_map(removed).collect()
            }
            Command::UndoRelease { project, .. } => return credential.check_project(project),
            Command::Service(id, _)
            | Command::Trigger(id)
            | Command::BeginOneOff { service: id, .. } => vec![*id],
            Command::Scale(counts) => counts.iter().map(|(id, _)| *id).collect(),
            Command::Suspend(ids, _) => ids.iter().copied().collect(),
            Command::Remove(order) => removed(order),
            _ => return credential.check_role(AccessRole::Admin),
        };
        let mut services = named.iter().filter_map(|id| self.services.get(id));
        let foreign = services.find(|it| !credential.covers(&it.name.project));
        foreign.map_or(Ok(()), |it| Err(credential.out_of_reach(&it.name.to_string())))
    }
}

impl Catalog {
    /// For `exec` and `run`, whose command gets all that the task has.
    pub fn check_entry(
        &self,
        credential: &Credential,
        service: &Service,
        template: &Template,
    ) -> Result<(), Rejection> {
        let whole = self.whole();
        let refusal =
            |what| credential.refusal(format_args!("run a command in {}: it {what}", service.name));
        whole
            .grant_lacking(credential, service, template, &Ownership::new(whole))
            .map(refusal)
            .map_or(Ok(()), Err)
    }

    /// What `template` does that takes a grant which `credential` lacks.
    fn grant_lacking(
        &self,
        credential: &Credential,
        service: &Service,
        template: &Template,
        ownership: &Ownership,
    ) -> Option<String> {
        let declared = credential.lacks_for(template);
        if declared.is_some() || credential.is_granted(Grant::HostMounts) {
            return declared;
        }
        // Through `volumes_from` it may come by any volume of its project.
        let borrows = template.sidecar().is_some_and(|it| !it.volumes_from.is_empty());
        let lenders =
            self.services_of(&service.name.project).filter(|_| borrows).map(|it| &**it.target());
        let (_, volume) = lenders
            .chain([template])
            .flat_map(resources_of)
            .find(|(kind, name)| *kind == ResourceKind::Volume && ownership.has_driver(name))?;
        Some(format!(
            "mounts `{volume}`, a volume that was made with a driver or its options, which takes \
             `--allow host-mounts`"
        ))
    }
}

struct Change<'a> {
    credential: &'a Credential,
    before: &'a Catalog,
    after: &'a Catalog,
    /// It makes a revision of the same template, with the secrets as they are now.
    is_restart: bool,
}

impl Change<'_> {
    fn check(&self) -> Result<(), Rejection> {
        let (ownership, mut may_route) = (Ownership::new(self.before), false);
        for (old, new) in self.after.services_changed_since(self.before) {
            let Some(new) = new else { continue };
            let is_revised = !self.is_restart && old.is_none_or(|old| old.target() != new.target());
            if is_revised {
                self.check_template(new, &ownership)?;
            }
            self.check_bind_output(old, new, is_revised)?;
            self.check_commands(old, new)?;
            self.check_providers(old, new)?;
            self.check_entry_points(old, new)?;
            may_route |= old.is_none_or(|old| {
                (old.rollout.id, &old.settings) != (new.rollout.id, &new.settings)
            });
        }
        if self.after.encrypts_traffic() && !self.before.encrypts_traffic() {
            let deed = "turn on encryption, which is mesh-wide; an admin does that with `meshnode settings set encrypt-traffic true`";
            return Err(self.credential.refusal(deed));
        }
        if may_route && !self.credential.projects.is_empty() {
            self.check_ingress()
        } else {
            Ok(())
        }
    }

    fn check_template(&self, service: &Service, ownership: &Ownership) -> Result<(), Rejection> {
        let (Service { name, .. }, credential) = (service, self.credential);
        if let Some(what) =
            self.after.grant_lacking(credential, service, service.target(), ownership)
        {
            return Err(
                credential.refusal(format_args!("roll out this revision of {name}: it {what}"))
            );
        }
        // Again, for an undo and for the ports that the mesh has chosen.
        self.before.check_gained_ports(Some(credential), name, service.target())?;
        self.before.check_neighbours(credential, name, service.target())?;
        let foreign = resources_of(service.target())
            .find(|it| !ownership.allows(credential, Some(&name.project), *it));
        foreign.map_or(Ok(()), |(kind, resource)| {
            Err(credential.refusal(format_args!(
                "give {name} the {kind} `{resource}`, which is not its project's; use one named {}_…, or have an admin deploy this once",
                name.project
            )))
        })
    }

    /// The settings' commands are run in, and their ports are called at, whichever revision is there or
    /// is rolled back to.
    fn check_commands(&self, old: Option<&Service>, new: &Service) -> Result<(), Rejection> {
        let none = Settings::default();
        let (old, new_settings) = (old.map_or(&none, |it| &it.settings), &*new.settings);
        let has_news = has_new_bind_command(old, new_settings)
            || new_settings
                .signals
                .values()
                .any(|it| old.signals.values().all(|known| known != it))
            || has_traefik_labels(&new_settings.labels) && new_settings.labels != old.labels;
        if has_news { self.check_every_revision(new) } else { Ok(()) }
    }

    /// What `bind` prints joins its consumers' environment, which is as good as a command there.
    fn check_bind_output(
        &self,
        old: Option<&Service>,
        new: &Service,
        is_revised: bool,
    ) -> Result<(), Rejection> {
        let services = &self.after.services;
        let mut gained = new
            .needs
            .keys()
            .filter(|id| old.is_none_or(|it| !it.needs.contains_key(*id)))
            .filter_map(|id| services.get(id));
        if gained.any(|it| it.settings.bindings.bind.is_some()) {
            self.check_every_revision(new)?;
        }
        let may_differ =
            is_revised || old.is_none_or(|old| has_new_bind_command(&old.settings, &new.settings));
        let mut awaited = new.bindings.iter().filter(|(_, it)| {
            may_differ && new.settings.bindings.bind.is_some() && it.state != BindingState::Bound
        });
        awaited.try_for_each(|(id, _)| {
            services.get(id).map_or(Ok(()), |it| {
                self.credential.check_project(&it.name.project)?;
                self.check_every_revision(it)
            })
        })
    }

    fn check_every_revision(&self, service: &Service) -> Result<(), Rejection> {
        service
            .revisions
            .values()
            .try_for_each(|it| self.after.check_entry(self.credential, service, &it.template))
    }

    fn check_providers(&self, old: Option<&Service>, new: &Service) -> Result<(), Rejection> {
        let added = new.needs.keys().filter(|id| old.is_none_or(|it| !it.needs.contains_key(*id)));
        let foreign = added
            .filter_map(|id| self.after.services.get(id))
            .find(|it| !self.credential.covers(&it.name.project));
        foreign.map_or(Ok(()), |it| Err(self.credential.out_of_reach(&it.name.to_string())))
    }

    fn check_entry_points(&self, old: Option<&Service>, new: &Service) -> Result<(), Rejection> {
        let [before, after] = [old, Some(new)].map(|service| {
            let staying = service.filter(|it| it.removal.is_none());
            staying.map(|it| entry_point_labels(&it.settings.labels)).unwrap_or_default()
        });
        if self.credential.projects.is_empty() || after == before {
            return Ok(());
        }
        Err(self
            .credential
            .refusal("change Traefik's entry points, which every project's routers are on"))
    }

    fn check_ingress(&self) -> Result<(), Rejection> {
        let (own, others) = self.rules(self.after, false);
        let (own_before, others_before) = self.rules(self.before, false);
        // Traefik's labels may name any project's middleware, and so read it or contradict it.
        let mut alone = self.after.clone();
        alone.services = alone
            .services
            .into_iter()
            .filter(|(_, it)| self.credential.covers(&it.name.project))
            .collect();
        let (own_alone, _) = self.rules(&alone, false);
        if others != others_before
            || self.rules(self.after, true).1 != self.rules(self.before, true).1
            || own.iter().any(|it| !own_alone.contains(it) && !own_before.contains(it))
        {
            return Err(self.credential.refusal("share a Traefik middleware with another project; define one of its own, under another name"));
        }
        let mut added = own
            .iter()
            .map(|it| &it.host)
            .filter(|host| own_before.iter().all(|it| it.host != **host));
        match added.find(|host| others.iter().any(|it| takes_from(host, &it.host))) {
            Some(host) => Err(self.credential.refusal(format_args!(
                "serve {}, as another project has that host",
                if host.is_empty() { "every host" } else { host }
            ))),
            None => Ok(()),
        }
    }

    /// The credential's, and the rest.
    fn rules(&self, catalog: &Catalog, entry_points: bool) -> (Vec<Rule>, Vec<Rule>) {
        let (mut own, mut others) = (Vec::new(), Vec::new());
        for ingress in catalog.ingress_with(entry_points) {
            let side = if self.credential.covers(&ingress.service.name.project) {
                &mut own
            } else {
                &mut others
            };
            side.extend(ingress.revisions.into_iter().flat_map(|(_, it)| it.rules));
        }
        (own, others)
    }
}

fn has_new_bind_command(old: &Settings, new: &Settings) -> bool {
    let pairs =
        [(&old.bindings.bind, &new.bindings.bind), (&old.bindings.unbind, &new.bindings.unbind)];
    pairs.into_iter().any(|(old, new)| new.is_some() && new != old)
}

/// Whether a rule for `new` could get requests that are meant for `held`. An empty host is any.
fn takes_from(new: &str, held: &str) -> bool {
    let covers =
        |pattern: &str, host: &str| pattern.strip_prefix('*').is_some_and(|it| host.ends_with(it));
    new.is_empty() || new == held || covers(new, held) || covers(held, new)
}
