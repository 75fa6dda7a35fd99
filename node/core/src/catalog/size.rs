//! Bounds in bytes on a change and on the catalog, which every node holds in memory and sends whole.

use super::{Catalog, Command, Proposal, Rejection, ServiceCommand};
use crate::codec::size_of;

pub const MAX_PROPOSAL_BYTES: usize = 4 << 20;
/// With its external configs and secrets. A keeper is sent it in one message.
const MAX_TEMPLATE_BYTES: usize = 6 << 20;
const MAX_CATALOG_BYTES: usize = 128 << 20;
/// A full catalog still takes this much, so that an ordinary service can always be updated.
const SMALL_GROWTH_BYTES: usize = 64 << 10;

pub fn check_change_size(bytes: usize) -> Result<(), Rejection> {
    if bytes <= MAX_PROPOSAL_BYTES {
        return Ok(());
    }
    Err(Rejection::Invalid(format!(
        "the change takes {} KiB, and the limit is {}; deploy fewer services at once, and put large \
         data in an image or a volume",
        bytes >> 10,
        MAX_PROPOSAL_BYTES >> 10
    )))
}

impl Command {
    /// Whether it can add what a user supplies. The histories bound all other growth.
    pub fn stores_data(&self) -> bool {
        matches!(
            self,
            Self::Deploy { .. }
                | Self::SetContent { .. }
                | Self::UndoRelease { .. }
                | Self::Service(_, ServiceCommand::Restart | ServiceCommand::Undo { .. })
        )
    }
}

impl Catalog {
    /// Refuses `proposal` only for what it would add. It takes time in proportion to the catalog.
    pub fn check_growth(&self, proposal: &Proposal) -> Result<(), Rejection> {
        let Ok((after, _)) = self.preview(proposal) else { return Ok(()) };
        for (old, new) in after.services_changed_since(self) {
            let Some(new) = new.filter(|new| old.is_none_or(|it| it.target() != new.target()))
            else {
                continue;
            };
            let bytes = size_of(new.target());
            if bytes > MAX_TEMPLATE_BYTES {
                return Err(Rejection::Invalid(format!(
                    "{} would take {} KiB with its configs and secrets, and the limit is {}; put \
                     large data in an image or a volume",
                    new.name,
                    bytes >> 10,
                    MAX_TEMPLATE_BYTES >> 10
                )));
            }
        }
        let bytes = size_of(&after);
        if bytes > MAX_CATALOG_BYTES && bytes > size_of(self) + SMALL_GROWTH_BYTES {
            return Err(Rejection::Refused(format!(
                "the catalog would take {} MiB, and the limit is {}; remove services, secrets or \
                 configs, or keep fewer revisions with `x-mesh.cleanup`",
                bytes >> 20,
                MAX_CATALOG_BYTES >> 20
            )));
        }
        Ok(())
    }
}
