//! Getting a changed secret or config to its users, and keeping an outdated secret from coming back.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Catalog, Effect, Rejection, Submission, Write};
use crate::{
    codec::FIRST_FORMAT,
    ids::RevisionNo,
    model::{ContentKind, File, Phase, Service, Template},
};

type Key = (ContentKind, String);

impl Service {
    /// Its slots stay on their revisions until a person acts.
    pub fn is_halted(&self) -> bool {
        matches!(self.rollout.phase, Phase::Paused | Phase::Aborted | Phase::Cancelled)
    }

    /// The revision that it would start with, if it is halted and has no lasting slots.
    fn standby(&self) -> Option<RevisionNo> {
        let is_idle = self.slots.is_empty() || self.is_scheduled();
        self.newest_stable(None)
            .filter(|it| is_idle && self.is_halted() && *it != self.rollout.target)
    }
}

impl Catalog {
    fn is_outdated(&self, file: &File) -> bool {
        file.stored
            .as_ref()
            .is_some_and(|key| self.contents.get(key).is_none_or(|it| it.bytes != file.content))
    }

    fn has_outdated(&self, template: &Template, key: &Key) -> bool {
        template
            .files
            .iter()
            .any(|file| file.stored.as_ref() == Some(key) && self.is_outdated(file))
    }

    /// The external secrets that have changed, or have been removed, since `template` was made.
    pub fn outdated_secrets<'a>(&self, template: &'a Template) -> BTreeSet<&'a str> {
        let outdated = template.files.iter().filter(|file| self.is_outdated(file));
        let keys = outdated.filter_map(|file| file.stored.as_ref());
        keys.filter(|(kind, _)| *kind == ContentKind::Secret)
            .map(|(_, name)| name.as_str())
            .collect()
    }

    /// The services that run an earlier content of `key`, or would start with one.
    pub fn services_behind<'a>(&'a self, key: &'a Key) -> impl Iterator<Item = &'a Arc<Service>> {
        self.services_by_name().filter(move |service| {
            let live = service.tasks.values().filter(|it| it.end.is_none()).map(|it| it.revision);
            let revisions: BTreeSet<_> =
                live.chain([service.rollout.target]).chain(service.standby()).collect();
            revisions.into_iter().any(|it| self.has_outdated(service.template(it), key))
        })
    }

    /// Whether storing `key` has anything to change in `service`.
    pub(super) fn is_due_for(&self, service: &Service, key: &Key) -> bool {
        // One that was taken back gets the content with its next deploy.
        !*service.rollout.runs_nothing
            && (self.has_outdated(service.target(), key)
                || !self.slots_to_renew(service, key).is_empty()
                || self.standby_to_renew(service, key).is_some())
    }

    fn reaches_halted(&self, service: &Service, key: &Key) -> bool {
        self.format > FIRST_FORMAT
            && key.0 == ContentKind::Secret
            && service.is_halted()
            && !service.settings.must_complete
    }

    fn standby_to_renew(&self, service: &Service, key: &Key) -> Option<RevisionNo> {
        service.standby().filter(|it| {
            self.reaches_halted(service, key) && self.has_outdated(service.template(*it), key)
        })
    }

    /// Those of a halted rollout, each with the revision that it is on or is getting.
    fn slots_to_renew(&self, service: &Service, key: &Key) -> Vec<(u32, RevisionNo)> {
        let is_reachable = self.reaches_halted(service, key) && !service.is_scheduled();
        let slots = service.slots.iter().filter(|_| is_reachable);
        let slots = slots.map(|(slot, it)| (*slot, *service.replacements.get(slot).unwrap_or(it)));
        slots.filter(|(_, it)| self.has_outdated(service.template(*it), key)).collect()
    }
}

impl Write {
    pub(super) fn renew(&mut self, mut service: Service, key: &Key) -> Submission {
        let (was_halted, target) = (service.is_halted(), service.rollout.target);
        let (slots, mut replacements) =
            (self.catalog.slots_to_renew(&service, key), service.replacements.0.clone());
        let standby = self.catalog.standby_to_renew(&service, key);
        let outdated: BTreeSet<_> =
            slots.iter().map(|(_, it)| *it).chain(standby).filter(|it| *it != target).collect();
        let mut renewed = BTreeMap::new();
        for old in outdated.into_iter().chain([target]) {
            let mut template = Template::clone(service.template(old));
            for file in template.files.iter_mut().filter(|it| it.stored.as_ref() == Some(key)) {
                file.content.clone_from(&self.catalog.contents[key].bytes);
            }
            renewed.insert(old, self.revise(&mut service, old, Arc::new(template)));
        }
        if let Some(old) = standby {
            service.revisions[&renewed[&old]].stable_at = Some(self.catalog.index);
        }
        self.roll_forward(&mut service, renewed[&target]);
        let (kind, name) = key;
        if was_halted {
            // The new revision has all that was held back, too.
            service.rollout.phase = Phase::Paused;
            service.rollout.reason =
                Some(format!("{kind} {name} changed while its rollout was halted"));
            replacements.extend(slots.into_iter().map(|(slot, old)| (slot, renewed[&old])));
            *service.replacements = replacements;
        }
        self.submit(service, Effect::Update, vec![format!("{kind} {name}")])
    }

    /// `old` itself if it has `template`, and else a new revision with its labels.
    fn revise(
        &self,
        service: &mut Service,
        old: RevisionNo,
        template: Arc<Template>,
    ) -> RevisionNo {
        if template == *service.template(old) {
            return old;
        }
        let labels = service.revisions[&old].labels.clone();
        let new = self.add_revision(service, template);
        service.revisions[&new].labels = labels;
        new
    }

    /// The template of `revision`, with the current secrets if the command asks for those.
    pub(super) fn with_wanted_secrets(
        &self,
        service: &Service,
        revision: RevisionNo,
    ) -> Result<Arc<Template>, Rejection> {
        let old = service.template(revision);
        if !self.options.takes_current_secrets {
            return Ok(old.clone());
        }
        let mut template = Template::clone(old);
        self.catalog.fill_in(&service.name, &mut template, |kind| kind == ContentKind::Secret)?;
        Ok(Arc::new(template))
    }

    pub(super) fn revision_with_wanted_secrets(
        &self,
        service: &mut Service,
        revision: RevisionNo,
    ) -> Result<RevisionNo, Rejection> {
        let template = self.with_wanted_secrets(service, revision)?;
        // A repeated command finds the one that it made.
        let base = if self.options.takes_current_secrets
            && template == *service.target()
            && template != *service.template(revision)
        {
            service.rollout.target
        } else {
            revision
        };
        Ok(self.revise(service, base, template))
    }
}
