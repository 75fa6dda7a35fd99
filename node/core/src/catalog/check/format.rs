//! The format level that a proposal needs. An upgraded mesh rises only when a person's command
//! first needs that, since no node can go back to an earlier version afterwards.

use crate::{
    catalog::{
        Catalog, Command, DataCommand, NodeCommand, Proposal, Result, apply::rules::check_level_1,
        refuse,
    },
    codec::{self, FORMAT, Feature, Since},
    ids::{RequestId, mix},
};

/// Names who gave the command, unless the mesh would have to rise only to record that.
pub fn attributed(catalog: &Catalog, proposal: Proposal, actor: Option<String>) -> Proposal {
    match needed(catalog, &proposal) >= Feature::Actors.level() {
        true => Proposal { actor: Since(actor), ..proposal },
        false => proposal,
    }
}

/// The catalog's level, or the higher one that `proposal` needs.
pub fn needed(catalog: &Catalog, proposal: &Proposal) -> u8 {
    if catalog.format == FORMAT {
        return FORMAT;
    }
    let level = catalog.format.max(codec::format_of(proposal));
    match check_level_1(catalog, &proposal.command) {
        Ok(()) => level,
        // What only level 1's frozen rules refuse can be applied above that level.
        Err(_) => level.max(Feature::RulesCheckedByLeader.level()),
    }
}

/// What must be applied just before `proposal`, if that is the first to need a higher level.
pub fn raise_for(catalog: &Catalog, proposal: &Proposal) -> Result<Option<Proposal>> {
    let format = needed(catalog, proposal);
    let command = match proposal.command {
        _ if format == catalog.format => return Ok(None),
        Command::Plan(_) | Command::Record(_) => {
            refuse!(
                "this decision needs format {format}, and only a command raises the mesh's \
                 format; run `meshnode settings set format {format}`"
            );
        }
        // A dead node cannot be upgraded, so it must not block the level that its removal needs.
        Command::Node(_, NodeCommand::TakeOver { former: leaving })
        | Command::Data(DataCommand::RemoveNode(leaving))
        | Command::RecordCopies { leaving: Some(leaving), .. } => {
            Command::RaiseFormatWithout { format, leaving }
        }
        _ => Command::RaiseFormat(format),
    };
    let request = RequestId(mix(&[proposal.request.0, format.into()]));
    Ok(Some(Proposal::new(request, proposal.at, command)))
}
