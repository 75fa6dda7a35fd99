//! Deleting the kernel's connection tracking entries.

use std::io;

use nix::libc::{NFNL_SUBSYS_CTNETLINK, NLM_F_REQUEST};
use rtnetlink::sys::{Socket, SocketAddr, protocols::NETLINK_NETFILTER};

// From the kernel's nfnetlink_conntrack.h.
const CT_DELETE: u16 = 2;
const CTA_MARK: u16 = 8;
const CTA_MARK_MASK: u16 = 21;

/// Deletes the flows with `mark`. The kernel does so before the send returns.
pub fn forget(mark: u32) -> io::Result<()> {
    let attribute = |kind: u16, value: u32| {
        [&8u16.to_ne_bytes()[..], &kind.to_ne_bytes(), &value.to_be_bytes()].concat()
    };
    let any_family = vec![0; 4];
    let body = [any_family, attribute(CTA_MARK, mark), attribute(CTA_MARK_MASK, u32::MAX)].concat();
    let (length, kind) = (16 + body.len() as u32, (NFNL_SUBSYS_CTNETLINK as u16) << 8 | CT_DELETE);
    let flags = NLM_F_REQUEST as u16;
    let message =
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body]
            .concat();
    Socket::new(NETLINK_NETFILTER)?.send_to(&message, &SocketAddr::new(0, 0), 0).map(drop)
}
