//! Asking the kernel about its links.

use anyhow::Result;
use futures::TryStreamExt;
use rtnetlink::{
    Handle,
    packet_route::link::{LinkAttribute, LinkInfo, LinkMessage},
};

/// The connection ends with its last handle.
pub fn connect() -> Result<Handle> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    Ok(handle)
}

pub async fn find(handle: &Handle, name: &str) -> Option<LinkMessage> {
    handle.link().get().match_name(name.into()).execute().try_next().await.ok()?
}

pub fn infos(link: &LinkMessage) -> impl Iterator<Item = &LinkInfo> {
    link.attributes
        .iter()
        .filter_map(|it| if let LinkAttribute::LinkInfo(it) = it { Some(it) } else { None })
        .flatten()
}
