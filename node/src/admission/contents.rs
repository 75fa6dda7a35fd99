//! Storing a secret or a config.

use mesh_api::{Changed, Failure};
use mesh_core::{
    catalog::{
        Command,
        view::contents::{feature_to_rotate, has_halted_user},
    },
    codec::Feature,
    model::ContentKind,
};

use super::{Admission, ingress};
use crate::catalog::{proposal, write_deadline};

pub async fn set(
    admission: &Admission,
    kind: ContentKind,
    name: String,
    bytes: Vec<u8>,
    is_dry_run: bool,
) -> Result<Changed, Failure> {
    let (deadline, is_secret) = (write_deadline(), kind == ContentKind::Secret);
    let catalog = admission.replica.fresh(deadline).await?;
    let key = (kind, name.clone());
    let mut proposal = proposal(Command::SetContent { kind, name, bytes });
    if let Some(feature) = feature_to_rotate(&catalog, &key) {
        proposal = proposal.needing(feature);
    }
    let change = admission.check(&catalog, proposal).await?;
    let mut changed = match is_dry_run {
        true => admission.dry_run(&change).await?,
        false => admission.commit(&change, deadline).await?,
    };
    if has_halted_user(&catalog, &key) && !change.after().has(Feature::RotationWhileHalted) {
        let warning = "services with a halted rollout keep the old secret until it continues";
        changed.warnings.push(warning.into());
    }
    if is_secret {
        changed.warnings.extend(ingress::certificate_warnings(change.after(), &key.1));
    }
    Ok(changed)
}
