//! Storing a secret or a config.

use mesh_api::{Changed, Failure};
use mesh_core::{
    catalog::{Command, state},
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
    if is_secret && state::content_users(&catalog, &key).any(|it| state::is_halted(it)) {
        proposal = proposal.needing(Feature::RotationWhileHalted);
    }
    let change = admission.check(&catalog, proposal).await?;
    let mut changed = match is_dry_run {
        true => admission.dry_run(&change).await?,
        false => admission.commit(&change, deadline).await?,
    };
    if is_secret {
        changed.warnings.extend(ingress::certificate_warnings(change.after(), &key.1));
    }
    Ok(changed)
}
