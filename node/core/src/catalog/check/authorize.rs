//! What a credential may change. The rules compare the catalog before and after the command,
//! instead of reading the request, so they hold however a revision comes to run.

use std::collections::BTreeSet;

use super::{neighbours::check_neighbours, ports::check_gained_ports};
use crate::{
    catalog::{
        Authority, Catalog, Command, FactKey, IngressCommand, PolicyCommand, Proposal,
        RemovalOrder, Result, ServiceCommand, state,
        view::{
            domains::HostOwners,
            ingress::{ingress_rules_with, login_service},
            ownership::{Ownership, Resource, ResourceKind, resources_of},
        },
    },
    ids::ServiceId,
    ingress::{Rule, entry_point_labels, has_traefik_labels},
    model::{
        AccessRole, BindingState, ContentKind, Credential, ForwardAuth, Grant, Service, Settings,
        Template,
    },
    policy::Hook,
    time::Timestamp,
};

/// Returns the credential that limits `proposal`. An admin has none.
pub fn check_command<'a>(
    catalog: &'a Catalog,
    proposal: &Proposal,
) -> Result<Option<&'a Credential>> {
    let credential = proposal.credential.map(|it| catalog.credential(&it, proposal.at));
    let Some(credential) = credential.transpose()?.filter(|it| it.role != AccessRole::Admin) else {
        return Ok(None);
    };
    credential.check_role(AccessRole::Deploy)?;
    check_reach(catalog, credential, &proposal.command, proposal.at)?;
    if let Command::BeginOneOff { service, one_off, .. } = &proposal.command
        && let Some(service) = catalog.services.get(service)
        && let Some(revision) = service.revisions.get(&one_off.revision)
    {
        check_entry(catalog, credential, service, &revision.template)?;
    }
    Ok(Some(credential))
}

/// Refuses a command that names another project's service, and any that is not about services.
fn check_reach(
    catalog: &Catalog,
    credential: &Credential,
    command: &Command,
    now: Timestamp,
) -> Result<()> {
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
        Command::Policy(PolicyCommand::SetFact { key, .. } | PolicyCommand::RemoveFact(key)) => {
            return check_fact(catalog, credential, key, now);
        }
        Command::Service(id, ServiceCommand::Promote(()))
            if catalog
                .services
                .get(id)
                .is_some_and(|it| catalog.policies.requires(it, Hook::Judge)) =>
        {
            return credential.check_role(AccessRole::Admin);
        }
        Command::SetContent { kind, name, .. } | Command::RemoveContent { kind, name } => {
            check_ownership(catalog, credential, ((*kind).into(), name))?;
            return check_content_users(catalog, credential, (*kind, name));
        }
        Command::ForgetVolume(name) => return check_volume_deletion(catalog, credential, name),
        Command::Ingress(IngressCommand::AddHost { like, project, .. }) => {
            credential.check_project(project)?;
            let all = ingress_rules_with(catalog, false);
            return match HostOwners::of(&all).serving(like).iter().all(|it| credential.covers(it)) {
                true => Ok(()),
                false => Err(credential.out_of_reach(&format!("all the rules of {like}"))),
            };
        }
        Command::Ingress(IngressCommand::RemoveHost(host)) => {
            let domain = catalog.domains.by_host.get(host);
            let foreign = domain.filter(|it| !credential.covers(&it.project));
            return foreign.map_or(Ok(()), |_| Err(credential.out_of_reach(host)));
        }
        Command::Ingress(IngressCommand::Maintain(id, _))
        | Command::Service(id, _)
        | Command::Trigger(id)
        | Command::BeginOneOff { service: id, .. } => vec![*id],
        Command::Scale(counts) => counts.iter().map(|(id, _)| *id).collect(),
        Command::Suspend(ids, _) => ids.iter().copied().collect(),
        Command::Remove(order) => removed(order),
        _ => return credential.check_role(AccessRole::Admin),
    };
    let mut services = named.iter().filter_map(|id| catalog.services.get(id));
    let foreign = services.find(|it| !credential.covers(&it.name.project));
    foreign.map_or(Ok(()), |it| Err(credential.out_of_reach(&it.name.to_string())))
}

/// A secret may be a script, and any kept revision that has it may come to run with the new one.
fn check_content_users(
    catalog: &Catalog,
    credential: &Credential,
    content: (ContentKind, &str),
) -> Result<()> {
    let with_driver = state::DriverVolumes::of(catalog);
    for service in catalog.services.values() {
        let templates = service.revisions.values().map(|it| &it.template);
        let mut users = templates.filter(|it| it.stored_contents().any(|it| it == content));
        if let Some(what) =
            users.find_map(|it| missing_grant(catalog, credential, service, it, &with_driver))
        {
            let ((kind, name), user) = (content, &service.name);
            return Err(credential.refusal(format_args!(
                "change the {kind} `{name}`: a revision of {user} has it, and {what}"
            )));
        }
    }
    Ok(())
}

/// For the node that deletes the data, which it does before it proposes anything.
pub fn check_volume_deletion(catalog: &Catalog, credential: &Credential, name: &str) -> Result<()> {
    check_ownership(catalog, credential, (ResourceKind::Volume, name))
}

fn check_ownership(catalog: &Catalog, credential: &Credential, resource: Resource) -> Result<()> {
    if credential.role == AccessRole::Admin
        || Ownership::new(catalog).lets_change(credential, resource)
    {
        return Ok(());
    }
    let (kind, name) = resource;
    Err(credential.refusal(format_args!(
        "change the {kind} `{name}`; it can change only one that is named PROJECT_… after one of \
         its projects, and that no other project uses"
    )))
}

fn check_fact(
    catalog: &Catalog,
    credential: &Credential,
    key: &FactKey,
    now: Timestamp,
) -> Result<()> {
    match &key.project {
        Some(project) => credential.check_project(project)?,
        None if credential.projects.is_empty() => {}
        None => {
            return Err(credential.refusal(format_args!(
                "change a fact of the whole mesh; name a project with `-p`"
            )));
        }
    }
    let (actor, authority) = (credential.actor(), Authority::of(credential));
    let fact = catalog.facts.by_key.get(key).filter(|it| it.holds_at(now));
    match fact.filter(|it| !it.yields_to(Some(&actor), authority)).map(|it| &it.actor) {
        Some(author) => Err(credential.refusal(format_args!(
            "change the fact {}, which {} has set",
            key.name,
            author.as_deref().unwrap_or("an admin")
        ))),
        None => Ok(()),
    }
}

/// Whether `credential` may `exec` or `run` in `template`. Such a command gets all the task's
/// access.
pub fn check_entry(
    catalog: &Catalog,
    credential: &Credential,
    service: &Service,
    template: &Template,
) -> Result<()> {
    let whole = catalog.whole();
    let (name, with_driver) = (&service.name, state::DriverVolumes::of(whole));
    let missing = missing_grant(whole, credential, service, template, &with_driver);
    let Some(what) = missing else { return Ok(()) };
    Err(credential.refusal(format_args!("run a command in {name}: the service {what}")))
}

/// Describes what `template` does that needs a grant which `credential` does not have.
fn missing_grant(
    catalog: &Catalog,
    credential: &Credential,
    service: &Service,
    template: &Template,
    with_driver: &state::DriverVolumes,
) -> Option<String> {
    let declared = credential.lacks_for(template);
    if declared.is_some() || credential.is_granted(Grant::HostMounts) {
        return declared;
    }
    // Through `volumes_from`, a sidecar can reach any volume of its project.
    let borrows = template.sidecar().is_some_and(|it| !it.volumes_from.is_empty());
    let lenders =
        catalog.services_of(&service.name.project).filter(|_| borrows).map(|it| &**it.target());
    let resources = lenders.chain([template]).flat_map(resources_of);
    let mut volumes = resources.filter(|(kind, _)| *kind == ResourceKind::Volume);
    let (_, volume) = volumes.find(|(_, name)| with_driver.contains(name))?;
    Some(format!(
        "mounts `{volume}`, a volume that was made with a driver or its options, which needs \
         `--allow host-mounts`"
    ))
}

/// The effect of a command that came with `credential`.
pub struct Change<'a> {
    pub credential: &'a Credential,
    pub before: &'a Catalog,
    pub after: &'a Catalog,
}

impl Change<'_> {
    pub fn check(&self, command: &Command) -> Result<()> {
        // A restart makes a revision of the same template, with the current secrets.
        let is_restart = matches!(command, Command::Service(_, ServiceCommand::Restart));
        let (ownership, with_driver) =
            (Ownership::new(self.before), state::DriverVolumes::of(self.before));
        let mut may_route = false;
        for (old, new) in self.after.services_changed_since(self.before) {
            let Some(new) = new else { continue };
            let is_revised = !is_restart && old.is_none_or(|old| old.target() != new.target());
            if is_revised {
                self.check_template(new, &ownership, &with_driver)?;
            }
            self.check_bindings(old, new, is_revised)?;
            self.check_commands(old, new)?;
            self.check_providers(old, new)?;
            self.check_entry_points(old, new)?;
            may_route |= old.is_none_or(|old| {
                (old.rollout.id, &old.settings) != (new.rollout.id, &new.settings)
            });
        }
        if self.after.encrypts_traffic() && !self.before.encrypts_traffic() {
            let action = "turn on encryption, which is mesh-wide; an admin does that with \
                          `meshnode settings set encrypt-traffic true`";
            return Err(self.credential.refusal(action));
        }
        if may_route && !self.credential.projects.is_empty() {
            self.check_ingress()?;
        }
        Ok(())
    }

    fn check_template(
        &self,
        service: &Service,
        ownership: &Ownership,
        with_driver: &state::DriverVolumes,
    ) -> Result<()> {
        let (Service { name, .. }, credential) = (service, self.credential);
        let missing = missing_grant(self.after, credential, service, service.target(), with_driver);
        if let Some(what) = missing {
            return Err(credential.refusal(format_args!("roll out {name}: this revision {what}")));
        }
        // Checked again here, to cover an undo and the ports that the mesh has chosen.
        check_gained_ports(self.before, Some(credential), name, service.target())?;
        check_neighbours(self.before, credential, name, service.target())?;
        let foreign = resources_of(service.target())
            .find(|it| !ownership.allows(credential, Some(&name.project), *it));
        foreign.map_or(Ok(()), |(kind, resource)| {
            Err(credential.refusal(format_args!(
                "give {name} the {kind} `{resource}`, which does not belong to its project; use \
                 one named {}_…, or have an admin deploy this once",
                name.project
            )))
        })
    }

    /// The settings' commands and probes apply to whichever revision is running or is rolled back
    /// to, so the credential must be allowed into all of them.
    fn check_commands(&self, old: Option<&Service>, new: &Service) -> Result<()> {
        let none = Settings::default();
        let (old, new_settings) = (old.map_or(&none, |it| &it.settings), &*new.settings);
        let is_new_signal = |it| old.signals.values().all(|known| known != it);
        let has_new_verify_command = new_settings.backups.iter().any(|(name, it)| {
            !it.verify.is_empty() && old.backups.get(name).is_none_or(|old| old.verify != it.verify)
        });
        let runs_more = has_new_bind_command(old, new_settings)
            || has_new_verify_command
            || new_settings.signals.values().any(is_new_signal)
            || has_traefik_labels(&new_settings.labels) && new_settings.labels != old.labels;
        if runs_more { self.check_every_revision(new) } else { Ok(()) }
    }

    /// The output of `bind` goes into its consumers' environment, which is as powerful as running a
    /// command there.
    fn check_bindings(&self, old: Option<&Service>, new: &Service, is_revised: bool) -> Result<()> {
        if self.gained_providers(old, new).iter().any(|it| it.settings.bindings.bind.is_some()) {
            self.check_every_revision(new)?;
        }
        let may_differ =
            is_revised || old.is_none_or(|old| has_new_bind_command(&old.settings, &new.settings));
        if !may_differ || new.settings.bindings.bind.is_none() {
            return Ok(());
        }
        let awaited = new.bindings.iter().filter(|(_, it)| it.state != BindingState::Bound);
        awaited.filter_map(|(id, _)| self.after.services.get(id)).try_for_each(|it| {
            self.credential.check_project(&it.name.project)?;
            self.check_every_revision(it)
        })
    }

    fn check_every_revision(&self, service: &Service) -> Result<()> {
        let mut templates = service.revisions.values().map(|it| &it.template);
        templates.try_for_each(|it| check_entry(self.after, self.credential, service, it))
    }

    fn gained_providers(&self, old: Option<&Service>, new: &Service) -> Vec<&Service> {
        let is_new = |id: &&ServiceId| old.is_none_or(|it| !it.needs.contains_key(*id));
        let gained = new.needs.keys().filter(is_new);
        gained.filter_map(|id| self.after.services.get(id)).map(|it| &**it).collect()
    }

    fn check_providers(&self, old: Option<&Service>, new: &Service) -> Result<()> {
        let gained = self.gained_providers(old, new);
        let foreign = gained.iter().find(|it| !self.credential.covers(&it.name.project));
        foreign.map_or(Ok(()), |it| Err(self.credential.out_of_reach(&it.name.to_string())))
    }

    fn check_entry_points(&self, old: Option<&Service>, new: &Service) -> Result<()> {
        let [before, after] = [old, Some(new)].map(|service| {
            let staying = service.filter(|it| it.removal.is_none());
            staying.map(|it| entry_point_labels(&it.settings.labels)).unwrap_or_default()
        });
        if self.credential.projects.is_empty() || after == before {
            return Ok(());
        }
        let action = "change Traefik's entry points, which all projects' routers share";
        Err(self.credential.refusal(action))
    }

    fn check_ingress(&self) -> Result<()> {
        let (own, others) = self.rules(self.after, false);
        let (own_before, others_before) = self.rules(self.before, false);
        // Traefik's labels may name any project's middleware, and so could read or override it.
        let mut alone = self.after.clone();
        for (id, service) in &self.after.services {
            if !self.credential.covers(&service.name.project) {
                alone.services.remove(id);
            }
        }
        let (own_alone, _) = self.rules(&alone, false);
        if others != others_before
            || self.rules(self.after, true).1 != self.rules(self.before, true).1
            || own.iter().any(|it| !own_alone.contains(it) && !own_before.contains(it))
        {
            return Err(self.credential.refusal(
                "share a Traefik middleware with another project; define one of its own, under \
                 another name",
            ));
        }
        self.check_logins(&own, own_before.iter().chain(&others_before))?;
        let hosts = own.iter().map(|it| &it.host);
        let mut added = hosts.filter(|host| own_before.iter().all(|it| it.host != **host));
        let taken = added.find(|host| others.iter().any(|it| takes_from(host, &it.host)));
        let Some(host) = taken else { return Ok(()) };
        let host = if host.is_empty() { "every host" } else { host };
        Err(self.credential.refusal(format_args!("serve {host}, as another project has that host")))
    }

    /// A gateway relays a login service's answers, so a rule could read any port and path of it.
    /// Another project's is allowed only where some rule asks it already.
    fn check_logins<'a>(&self, own: &[Rule], known: impl Iterator<Item = &'a Rule>) -> Result<()> {
        let address = |it: &ForwardAuth| {
            let service = login_service(self.after, &it.service).map(|it| &it.name);
            (service.unwrap_or(&it.service).clone(), it.port, it.path.clone())
        };
        let known = BTreeSet::from_iter(known.flat_map(Rule::logins).map(address));
        let mut asked = own.iter().flat_map(Rule::logins).map(address);
        match asked.find(|it| !self.credential.covers(&it.0.project) && !known.contains(it)) {
            Some((service, ..)) => Err(self.credential.refusal(format_args!(
                "use {service}, which is another project's, for `forward_auth` with this port and \
                 path; have an admin deploy this once"
            ))),
            None => Ok(()),
        }
    }

    /// The rules of the credential's projects, and those of all others.
    fn rules(&self, catalog: &Catalog, entry_points: bool) -> (Vec<Rule>, Vec<Rule>) {
        let (mut own, mut others) = (Vec::new(), Vec::new());
        for ingress in ingress_rules_with(catalog, entry_points) {
            let is_own = self.credential.covers(&ingress.service.name.project);
            let side = if is_own { &mut own } else { &mut others };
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
