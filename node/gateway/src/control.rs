//! Talking to a gateway: from its daemon, from the gateway that replaces it, or from `stop-tasks`.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net,
    },
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use mesh_core::codec;
use mesh_os::{data_dir::DataDir, socket_path::SocketPath, this_program};
use mesh_wire::{
    framing,
    gateway::{Greeting, MAX_MESSAGE_BYTES, Request, Status},
};
use rustix::{
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};
use socket2::Socket;
use tokio::{
    io::Interest,
    net::{UnixStream, unix::pipe},
    time::{Instant, sleep, timeout},
};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

pub(crate) const SOCKET_NAME: &str = "gateway.sock";
/// After this long, a gateway counts as frozen. The seconds are counted one by one, so that a
/// caller that was frozen itself does not time out at once.
const SECONDS_TO_ANSWER: u32 = 10;
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Connection {
    stream: Framed<UnixStream, LengthDelimitedCodec>,
    greeting: Option<Greeting>,
    /// A pidfd, which becomes readable when the process ends. Tokio can wait for it as a pipe.
    process: Arc<pipe::Receiver>,
}

/// Does not block, so it can be called before there is a runtime.
pub fn connect(data: &DataDir) -> io::Result<net::UnixStream> {
    let socket = Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM.nonblocking(), None)?;
    let path = SocketPath::of(data.path(), SOCKET_NAME)?;
    socket.connect(&socket2::SockAddr::unix(path.path())?)?;
    Ok(socket.into())
}

/// Ends the node's gateway, if it has one. Its open requests get `grace` to finish.
pub async fn stop(stream: io::Result<net::UnixStream>, grace: Duration) {
    let Ok(mut connection) = stream.and_then(Connection::over) else { return };
    let began = Instant::now();
    while began.elapsed() < grace
        && connection.call(&Request::Retire).await.is_ok_and(|it| it.connections > 0)
    {
        sleep(POLL_INTERVAL).await;
    }
    connection.stop().await;
}

impl Connection {
    pub fn over(stream: net::UnixStream) -> io::Result<Self> {
        let stream = UnixStream::from_std(stream)?;
        Self::new(stream.peer_cred()?.pid(), stream)
    }

    /// Starts a gateway, which takes over from any running one when it gets its first table.
    pub fn spawn(data: &DataDir) -> io::Result<Self> {
        let (child, stream) = this_program::spawn_helper("gateway", data.path())?;
        Self::new(child.id().and_then(|it| it.try_into().ok()), stream)
    }

    fn new(pid: Option<i32>, stream: UnixStream) -> io::Result<Self> {
        let pid = pid.and_then(Pid::from_raw).ok_or(io::ErrorKind::NotFound)?;
        let process =
            pipe::Receiver::from_owned_fd_unchecked(pidfd_open(pid, PidfdFlags::empty())?)?;
        let stream = Framed::new(stream, framing(MAX_MESSAGE_BYTES));
        Ok(Self { stream, greeting: None, process: Arc::new(process) })
    }

    pub fn until_ended(&self) -> impl Future<Output = ()> + use<> {
        let process = self.process.clone();
        async move { drop(process.readable().await) }
    }

    pub async fn greeting(&mut self) -> Result<&Greeting> {
        let greeting = match self.greeting.take() {
            Some(greeting) => greeting,
            None => codec::decode(&unless_frozen(&self.process, next(&mut self.stream)).await?)?,
        };
        Ok(self.greeting.insert(greeting))
    }

    /// Kills a gateway that does not answer, which would otherwise hold the ports forever.
    pub async fn call(&mut self, request: &Request) -> Result<Status> {
        self.greeting().await?;
        let exchange = async {
            self.stream.send(Bytes::from(codec::encode(request))).await?;
            next(&mut self.stream).await
        };
        Ok(codec::decode(&unless_frozen(&self.process, exchange).await?)?)
    }

    pub async fn stop(mut self) {
        let _ = self.call(&Request::Stop).await;
        let _ = unless_frozen(&self.process, async { Ok(self.process.readable().await?) }).await;
    }

    pub(crate) async fn take_sockets(&mut self) -> Result<Vec<Socket>> {
        self.greeting().await?;
        let exchange = async {
            self.stream.send(Bytes::from(codec::encode(&Request::HandOver))).await?;
            let (stream, mut sockets) = (self.stream.get_ref(), Vec::new());
            while let Some(socket) =
                stream.async_io(Interest::READABLE, || receive_socket(stream)).await?
            {
                sockets.push(socket.into());
            }
            next(&mut self.stream).await.map(|_| sockets)
        };
        unless_frozen(&self.process, exchange).await
    }
}

async fn next(stream: &mut Framed<UnixStream, LengthDelimitedCodec>) -> Result<Bytes> {
    Ok(stream.next().await.context("the gateway has exited")??.freeze())
}

async fn unless_frozen<T>(
    process: &pipe::Receiver,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let mut work = std::pin::pin!(work);
    for _ in 0..SECONDS_TO_ANSWER {
        if let Ok(result) = timeout(Duration::from_secs(1), &mut work).await {
            return result;
        }
    }
    pidfd_send_signal(process, Signal::KILL)?;
    let _ = timeout(Duration::from_secs(1), process.readable()).await;
    bail!("the gateway did not answer for {SECONDS_TO_ANSWER} s, and was killed")
}

/// The other end of [`Connection::take_sockets`].
pub(crate) async fn give_sockets(stream: &UnixStream, sockets: Vec<Socket>) -> io::Result<()> {
    for socket in sockets.iter().map(Some).chain([None]) {
        let send = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let descriptors = socket.map(AsFd::as_fd);
            let mut control = SendAncillaryBuffer::new(&mut space);
            if socket.is_some() {
                control.push(SendAncillaryMessage::ScmRights(descriptors.as_slice()));
            }
            let byte = [u8::from(socket.is_some())];
            Ok(sendmsg(stream, &[IoSlice::new(&byte)], &mut control, SendFlags::NOSIGNAL)?)
        };
        stream.async_io(Interest::WRITABLE, send).await?;
    }
    Ok(())
}

fn receive_socket(stream: &UnixStream) -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    Ok(control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    }))
}
