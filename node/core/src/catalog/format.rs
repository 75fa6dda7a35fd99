//! The catalog's format level. An upgraded mesh rises when a person's command first needs that, and
//! never by itself, since no node can go back to an earlier release afterwards.

use serde::{Serialize, Serializer};

use super::{
    Catalog, Command, DataCommand, NodeCommand, Proposal, Receipt, Rejection, Write, rules::Rules,
};
use crate::{
    codec::{self, FIRST_FORMAT, Feature},
    ids::{NodeId, RequestId, mix},
    model::EventKind,
    text,
};

impl Catalog {
    pub fn has(&self, feature: Feature) -> bool {
        self.format >= feature.level()
    }

    pub fn all_nodes_support(&self, feature: Feature) -> bool {
        self.has(feature) || self.nodes.values().all(|it| it.profile.supports(feature))
    }

    /// Checks `proposal` by this release's rules, and gives the level that the catalog must have for
    /// it, which every member supports. `encoded_at` is the level of its bytes.
    pub fn check(&self, proposal: &Proposal, encoded_at: u8) -> Result<u8, Rejection> {
        if self.receipt_for(proposal.request).is_some() {
            return Ok(self.format);
        }

        Rules::CURRENT.check(self, &proposal.command)?;
        self.check_undo(&proposal.command)?;
        self.authorize(proposal)?;
        self.check_overlap(proposal)?;
        self.check_wireguard_port(&proposal.command)?;
        // What level 1's own rules refuse can be applied only past that level.
        let is_refused = self.check_first_rules(&proposal.command).is_err();
        let needed = self.format.max(encoded_at).max(FIRST_FORMAT + u8::from(is_refused));
        if needed > self.format {
            if matches!(proposal.command, Command::Plan(_) | Command::Record(_)) {
                return Err(Rejection::Refused(format!(
                    "this decision needs format {needed}, and only a command raises the mesh's \
                     format; run `meshnode settings set format {needed}`"
                )));
            }
            self.refuse_older_nodes(needed, proposal.command.leaving_node())?;
        }
        self.check_ingress(proposal, needed)?;
        Ok(needed)
    }

    /// The catalog as `proposal` would leave it, with its level raised if need be.
    pub fn preview(&self, proposal: &Proposal) -> Result<(Self, Receipt), Rejection> {
        let (mut catalog, needed) =
            (self.clone(), self.check(proposal, codec::format_of(proposal))?);
        if needed > self.format {
            catalog.apply(&proposal.raising_format_to(needed))?;
        }
        let receipt = catalog.apply(proposal)?;
        Ok((catalog, receipt))
    }

    /// Release 1 checks its rules as it applies a command, so at its level every release must.
    pub(super) fn check_first_rules(&self, command: &Command) -> Result<(), Rejection> {
        if self.format == FIRST_FORMAT { Rules::FIRST.check(self, command) } else { Ok(()) }
    }

    fn refuse_older_nodes(&self, format: u8, leaving: Option<NodeId>) -> Result<(), Rejection> {
        let staying = self.nodes.values().filter(|it| Some(it.id) != leaving);
        refuse_older_nodes(format, staying.map(|it| (it.name(), it.profile.format())))
    }
}

/// `nodes` are names, each with the highest level that the node supports.
pub fn refuse_older_nodes<'a>(
    format: u8,
    nodes: impl Iterator<Item = (&'a str, u8)>,
) -> Result<(), Rejection> {
    let mut older: Vec<_> = nodes.filter(|(_, it)| *it < format).map(|(name, _)| name).collect();
    older.sort_unstable();
    let (run, them) = match older.len() {
        0 => return Ok(()),
        1 => ("runs", "it"),
        _ => ("run", "them"),
    };
    Err(Rejection::Refused(format!(
        "this change needs format {format}, and {} {run} an older meshnode; upgrade {them} first, \
         or remove {them} with `meshnode node rm`",
        text::list(older)
    )))
}

impl Proposal {
    /// What goes just before this one, if it is the first to need `format`.
    #[must_use]
    pub fn raising_format_to(&self, format: u8) -> Self {
        let request = RequestId(mix(&[self.request.0, format.into()]));
        let command = match self.command.leaving_node() {
            Some(leaving) => Command::RaiseFormatWithout { format, leaving },
            None => Command::RaiseFormat(format),
        };
        Self::new(request, self.at, command)
    }
}

impl Command {
    /// A dead node cannot be upgraded, so it must not hold down the level that its removal needs.
    fn leaving_node(&self) -> Option<NodeId> {
        match self {
            Self::Node(_, NodeCommand::TakeOver { former }) => Some(*former),
            Self::Data(DataCommand::RemoveNode(node)) => Some(*node),
            Self::RecordCopies { leaving, .. } => *leaving,
            _ => None,
        }
    }
}

impl Write {
    pub(super) fn raise_format(
        &mut self,
        format: u8,
        leaving: Option<NodeId>,
    ) -> Result<(), Rejection> {
        self.catalog.refuse_older_nodes(format, leaving)?;
        if format > self.catalog.format {
            self.catalog.format = format;
            let message = format!("the mesh now uses format {format}, so no node can go back");
            self.event(EventKind::Mesh, None, message);
        }
        Ok(())
    }
}

/// What names a level is written at that level, so that an older release stops there and says why.
pub(super) fn at_own_level<S: Serializer>(format: &u8, to: S) -> Result<S::Ok, S::Error> {
    codec::require(codec::FORMAT.min(*format))?;
    format.serialize(to)
}
