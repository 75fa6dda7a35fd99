//! Size limits on a change and on the catalog, which every node holds in memory and sends whole.

use crate::{
    catalog::{Catalog, Rejection, Result, refuse},
    codec::size_of,
};

pub const MAX_PROPOSAL_BYTES: usize = 4 << 20;
/// Including its external configs and secrets. A keeper receives the template in one message.
const MAX_TEMPLATE_BYTES: usize = 6 << 20;
const MAX_CATALOG_BYTES: usize = 128 << 20;
/// A full catalog may still grow by this much, so that an ordinary service can always be updated.
const SMALL_GROWTH_BYTES: usize = 64 << 10;

pub fn check_change_size(bytes: usize) -> Result<()> {
    if bytes <= MAX_PROPOSAL_BYTES {
        return Ok(());
    }
    Err(Rejection::Invalid(format!(
        "the change takes {} KiB, and the limit is {} KiB; deploy fewer services at once, and put \
         large data in an image or a volume",
        bytes >> 10,
        MAX_PROPOSAL_BYTES >> 10
    )))
}

/// Refuses a new revision that is too large.
pub fn check_templates(before: &Catalog, after: &Catalog) -> Result<()> {
    for (old, new) in after.services_changed_since(before) {
        let Some(new) = new.filter(|new| old.is_none_or(|it| it.target() != new.target())) else {
            continue;
        };
        let bytes = size_of(new.target());
        if bytes > MAX_TEMPLATE_BYTES {
            return Err(Rejection::Invalid(format!(
                "{} would take {} KiB with its configs and secrets, and the limit is {} KiB; put \
                 large data in an image or a volume",
                new.name,
                bytes >> 10,
                MAX_TEMPLATE_BYTES >> 10
            )));
        }
    }
    Ok(())
}

pub fn check_growth(before: &Catalog, after: &Catalog) -> Result<()> {
    let bytes = size_of(after);
    if bytes > MAX_CATALOG_BYTES && bytes > size_of(before) + SMALL_GROWTH_BYTES {
        refuse!(
            "the catalog would take {} MiB, and the limit is {} MiB; remove services, secrets or \
             configs, or keep fewer revisions with `x-mesh.cleanup`",
            bytes >> 20,
            MAX_CATALOG_BYTES >> 20
        );
    }
    Ok(())
}
