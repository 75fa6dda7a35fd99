//! Asking the kernel about its links.

use anyhow::Result;
use futures::TryStreamExt;
use rtnetlink::{
    Handle,
    packet_route::link::{LinkAttribute, LinkInfo, LinkMessage},
};

/// Iterates over the attributes of a netlink message that match a pattern.
macro_rules! attributes {
    ($message:expr, $pattern:pat => $value:expr) => {
        $message.attributes.iter().filter_map(|it| match it {
            $pattern => Some($value),
            _ => None,
        })
    };
}
pub(super) use attributes;

/// The connection ends with its last handle.
pub fn connect() -> Result<Handle> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    Ok(handle)
}

pub async fn find(handle: &Handle, name: &str) -> Option<LinkMessage> {
    handle.link().get().match_name(name.into()).execute().try_next().await.ok()?
}

pub async fn index_of(handle: &Handle, name: &str) -> Option<u32> {
    Some(find(handle, name).await?.header.index)
}

pub fn infos(link: &LinkMessage) -> impl Iterator<Item = &LinkInfo> {
    attributes!(link, LinkAttribute::LinkInfo(it) => it).flatten()
}

pub async fn delete(handle: &Handle, name: &str) -> Result<()> {
    let Some(link) = find(handle, name).await else { return Ok(()) };
    Ok(handle.link().del(link.header.index).execute().await?)
}
