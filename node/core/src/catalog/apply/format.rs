//! Raising the catalog's format level.

use super::Write;
use crate::{
    catalog::{Result, refuse},
    ids::NodeId,
    model::CatalogEvent,
    text,
};

/// `leaving` is a node that is about to be removed, and so need not support `format`.
pub fn raise(write: &mut Write, format: u8, leaving: Option<NodeId>) -> Result<()> {
    let staying = write.catalog.nodes.values().filter(|it| Some(it.id) != leaving);
    refuse_older_nodes(format, staying.map(|it| (it.name(), it.profile.format())))?;
    if format > write.catalog.format {
        write.catalog.format = format;
        write.event(None, CatalogEvent::FormatRaised(format));
    }
    Ok(())
}

/// `nodes` has each node's name, and the highest level that it supports.
pub fn refuse_older_nodes<'a>(
    format: u8,
    nodes: impl Iterator<Item = (&'a str, u8)>,
) -> Result<()> {
    let mut older: Vec<_> = nodes.filter(|(_, it)| *it < format).map(|(name, _)| name).collect();
    older.sort_unstable();
    let (run, them) = match older.len() {
        0 => return Ok(()),
        1 => ("runs", "it"),
        _ => ("run", "them"),
    };
    refuse!(
        "this change needs format {format}, and {} {run} an older meshnode; upgrade {them} first, \
         or remove {them} with `meshnode node rm`",
        text::list(older)
    )
}
