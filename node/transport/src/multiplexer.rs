//! yamux, with frames batched into fewer packets.

use std::{
    io, mem,
    pin::Pin,
    task::{Context, Poll},
};

use futures::{AsyncRead, AsyncWrite, future::Ready};
use libp2p_core::upgrade::{InboundConnectionUpgrade, OutboundConnectionUpgrade, UpgradeInfo};
use libp2p_yamux::{Config, Muxer};

#[derive(Clone, Default)]
pub struct Multiplexer(Config);

impl UpgradeInfo for Multiplexer {
    type Info = <Config as UpgradeInfo>::Info;
    type InfoIter = <Config as UpgradeInfo>::InfoIter;

    fn protocol_info(&self) -> Self::InfoIter {
        self.0.protocol_info()
    }
}

impl<C: AsyncRead + AsyncWrite + Send + Unpin + 'static> InboundConnectionUpgrade<C>
    for Multiplexer
{
    type Output = Muxer<LateFlush<C>>;
    type Error = io::Error;
    type Future = Ready<io::Result<Self::Output>>;

    fn upgrade_inbound(self, io: C, info: Self::Info) -> Self::Future {
        self.0.upgrade_inbound(LateFlush { io, has_written: false }, info)
    }
}

impl<C: AsyncRead + AsyncWrite + Send + Unpin + 'static> OutboundConnectionUpgrade<C>
    for Multiplexer
{
    type Output = Muxer<LateFlush<C>>;
    type Error = io::Error;
    type Future = Ready<io::Result<Self::Output>>;

    fn upgrade_outbound(self, io: C, info: Self::Info) -> Self::Future {
        self.0.upgrade_outbound(LateFlush { io, has_written: false }, info)
    }
}

/// yamux flushes after each frame, so a message and the end of its stream would take a packet each.
/// While a flush is pending, yamux writes its next frame, so this delays each flush by one poll.
pub struct LateFlush<C> {
    io: C,
    has_written: bool,
}

impl<C: AsyncRead + Unpin> AsyncRead for LateFlush<C> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        to: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_read(context, to)
    }
}

impl<C: AsyncWrite + Unpin> AsyncWrite for LateFlush<C> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.io).poll_write(context, bytes);
        self.has_written |= written.is_ready();
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        if mem::take(&mut self.has_written) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_close(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, BufWriter, duplex},
        sync::{mpsc, oneshot},
    };

    use crate::{drive_outbound, frame, multiplex};

    #[tokio::test]
    async fn a_message_and_the_end_of_its_stream_are_sent_at_once() {
        const HEADER: usize = 12;
        const FIN: u8 = 4;
        let (near, mut far) = duplex(1 << 10);
        let (opener, requests) = mpsc::channel(1);
        let (sender, stream) = oneshot::channel();
        opener.send(sender).await.unwrap();
        let mut driver = Box::pin(drive_outbound(
            multiplex(BufWriter::new(near), true).await.unwrap(),
            requests,
        ));
        let mut stream =
            tokio::select! { it = stream => it.unwrap(), () = &mut driver => panic!() };
        let mut ping = [0; HEADER];
        tokio::select! {
            it = far.read_exact(&mut ping) => it.unwrap(),
            () = &mut driver => panic!(),
        };

        frame::write(&mut stream, b"hello".into()).await.unwrap();
        let mut packet = Vec::new();
        assert!(futures::poll!(&mut driver).is_pending());
        assert!(futures::poll!(Box::pin(far.read_buf(&mut packet))).is_pending());
        tokio::select! {
            it = far.read_buf(&mut packet) => it.unwrap(),
            () = &mut driver => panic!(),
        };
        let (message, end) = packet.split_at(packet.len() - HEADER);
        assert!(message.ends_with(b"hello") && end[3] & FIN != 0, "{packet:?}");
    }
}
