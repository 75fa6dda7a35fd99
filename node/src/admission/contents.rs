//! Storing a secret or a config, and warning of outdated ones.

use mesh_api::{Changed, Failure};
use mesh_core::{
    catalog::{Catalog, Command, Receipt, Submission},
    codec::FIRST_FORMAT,
    ids::SlotNo,
    model::ContentKind,
    text,
};

use super::{Admission, check_growth, format_warning, ingress};
use crate::catalog::{proposal, write_deadline};

impl Admission {
    pub async fn set_content(
        &self,
        kind: ContentKind,
        name: String,
        bytes: Vec<u8>,
        dry_run: bool,
    ) -> Result<Changed, Failure> {
        let deadline = write_deadline();
        let catalog = self.replica.fresh(deadline).await?;
        let key = (kind, name.clone());
        let mut proposal = proposal(Command::SetContent { kind, name, bytes });
        let mut warnings = Vec::new();
        let halted =
            catalog.content_users(&key).filter(|it| kind == ContentKind::Secret && it.is_halted());
        let halted = text::list(halted.map(|it| &it.name));
        if !halted.is_empty() && catalog.format == FIRST_FORMAT {
            // Reaching their tasks takes the second level, and a signed proposal raises the mesh to it.
            match catalog.nodes.values().all(|it| it.profile.format() > FIRST_FORMAT) {
                true => proposal = self.signed(proposal),
                false => warnings.push(format!("the tasks of {halted} keep the old secret while the rollout is halted, as some nodes run an older meshnode")),
            }
        }
        if dry_run {
            check_growth(&catalog, &proposal).await?;
        }
        let (after, Receipt { services, .. }) = catalog.preview(&proposal)?;
        warnings.extend(format_warning(&catalog, &after).filter(|_| dry_run));
        if kind == ContentKind::Secret {
            warnings.extend(ingress::certificate_warnings(&after, &key.1));
        }
        let mut changed = match dry_run {
            false => self.commit(&proposal, deadline).await?,
            true => {
                let warnings = self.admit(&catalog, &proposal, true, deadline).await?.warnings;
                Changed { services, warnings, ..Changed::default() }
            }
        };
        changed.warnings.extend(warnings);
        Ok(changed)
    }
}

/// For an undo or a restart, of `slot` alone if given, as `catalog` was before it.
pub(super) fn outdated_secrets(
    catalog: &Catalog,
    changed: &[Submission],
    slot: Option<SlotNo>,
) -> Vec<String> {
    let warning = |it: &Submission| {
        let service = catalog.services.get(&it.id)?;
        let revision = slot.and_then(|slot| service.slots.get(&slot)).unwrap_or(&it.revision);
        let template = service.revisions.get(revision).map_or(service.target(), |it| &it.template);
        let outdated = text::list(catalog.outdated_secrets(template));
        let remedy = if slot.is_some() { "restart the whole service" } else { "repeat this" };
        (!outdated.is_empty()).then(|| {
            format!("{} gets an outdated secret: {outdated} has changed since that revision was made; if the old one is revoked, {remedy} with --current-secrets", it.name)
        })
    };
    changed.iter().filter_map(warning).collect()
}
