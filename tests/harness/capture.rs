//! What crosses a test host's wire.

use super::{Mesh, Running, until};

pub struct Capture<'a> {
    mesh: &'a Mesh,
    host: usize,
    tcpdump: Running,
}

impl<'a> Capture<'a> {
    /// `filter` is tcpdump's.
    pub fn start(mesh: &'a Mesh, host: usize, filter: &str) -> Self {
        let script =
            format!("exec tcpdump -Z root --immediate-mode -U -i wire -w - 'arp or ({filter})'");
        let tcpdump = Running::start(&mut mesh.on_host(host, &script));
        until("it captures", || tcpdump.printed()[1].contains("listening"));
        Self { mesh, host, tcpdump }
    }

    /// The packets' bytes, as text.
    pub fn finish(self) -> String {
        // The request for this address comes after all else. Each host has its own, as all hear it.
        let last = 126 - self.host as u8;
        self.mesh
            .shell(self.host, &format!("busybox arping -c 1 -I wire 10.99.0.{last} || true"))
            .ok();
        let marker = format!("\nc\0{}", char::from(last));
        until("all is written", || self.tcpdump.printed()[0].contains(&marker));
        let [packets, _] = self.tcpdump.printed();
        packets
    }
}
