//! An HTTP client that keeps its connection, and never tries a request twice.

use std::{
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpSocket,
    runtime::Runtime,
};
use tokio_rustls::TlsConnector;

use super::PATIENCE;

pub type Body = BoxBody<Bytes, Infallible>;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

#[track_caller]
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, work).await }).expect("it hangs")
}

pub struct Browser {
    address: SocketAddr,
    source: Option<IpAddr>,
    /// In PEM. With one, it speaks TLS.
    root: Option<String>,
    is_http2: bool,
    sender: Option<Sender>,
    /// The one that it was last shown.
    pub certificate: Vec<u8>,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

#[derive(Debug)]
pub struct Page {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Page {
    /// The version and slot of the task that answered.
    #[track_caller]
    pub fn task(&self) -> String {
        assert_eq!(self.status, 200, "{}", self.text);
        self.text.lines().next().unwrap().into()
    }

    /// A header of the request, as the task got it.
    pub fn received(&self, name: &str) -> Option<&str> {
        self.text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

impl Browser {
    pub fn at(address: SocketAddr) -> Self {
        Self {
            address,
            source: None,
            root: None,
            is_http2: false,
            sender: None,
            certificate: Vec::new(),
        }
    }

    pub fn from(self, source: &str) -> Self {
        Self { source: source.parse().ok(), ..self }
    }

    pub fn trusting(self, root: &str) -> Self {
        Self { root: Some(root.into()), ..self }
    }

    pub fn http2(self) -> Self {
        Self { is_http2: true, ..self }
    }

    #[track_caller]
    pub fn get(&mut self, url: &str) -> Page {
        self.try_get(url, &[]).unwrap()
    }

    #[track_caller]
    pub fn get_with(&mut self, url: &str, headers: &[(&str, &str)]) -> Page {
        self.try_get(url, headers).unwrap()
    }

    pub fn try_get(&mut self, url: &str, headers: &[(&str, &str)]) -> Result<Page> {
        block_on(async {
            let (head, body) =
                self.send("GET", url, headers, Full::default().boxed()).await?.into_parts();
            let text = String::from_utf8(body.collect().await?.to_bytes().into())?;
            Ok(Page { status: head.status.as_u16(), headers: head.headers, text })
        })
    }

    /// `url` has no scheme.
    pub async fn send(
        &mut self,
        method: &str,
        url: &str,
        headers: &[(&str, &str)],
        body: Body,
    ) -> Result<Response<Incoming>> {
        let (host, path) = url.find('/').map_or((url, "/"), |at| url.split_at(at));
        let mut sender = match self.sender.take() {
            Some(Sender::Http2(sender)) if sender.is_closed() => self.connect(host).await?,
            Some(sender) => sender,
            None => self.connect(host).await?,
        };
        let request = headers
            .iter()
            .fold(Request::builder().method(method), |it, (name, value)| it.header(*name, *value));
        let response = match &mut sender {
            Sender::Http1(sender) => {
                sender.ready().await?;
                sender.send_request(request.uri(path).header("host", host).body(body)?).await?
            }
            Sender::Http2(sender) => {
                sender.send_request(request.uri(format!("http://{host}{path}")).body(body)?).await?
            }
        };
        self.sender = response.headers().get("connection").is_none().then_some(sender);
        Ok(response)
    }

    async fn connect(&mut self, host: &str) -> Result<Sender> {
        let socket =
            if self.address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        self.source.map(|ip| socket.bind((ip, 0).into())).transpose()?;
        socket.set_nodelay(true)?;
        let stream = socket.connect(self.address).await?;
        let Some(root) = &self.root else { return self.begin(stream).await };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(root.as_bytes()).flatten());
        let builder = ClientConfig::builder_with_provider(mesh_gateway::tls::provider());
        let mut config = builder
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![if self.is_http2 { "h2" } else { "http/1.1" }.into()];
        let stream = TlsConnector::from(Arc::new(config))
            .connect(host.to_owned().try_into()?, stream)
            .await?;
        self.certificate = stream.get_ref().1.peer_certificates().unwrap()[0].to_vec();
        self.begin(stream).await
    }

    async fn begin(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Sender> {
        if self.is_http2 {
            let (sender, connection) =
                http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            return Ok(Sender::Http2(sender));
        }
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());
        Ok(Sender::Http1(sender))
    }
}

struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Sends `addresses` up to 200 requests a second in all for as long as `work` takes, and gives how
/// many failed.
pub fn visiting(addresses: &[SocketAddr], work: impl FnOnce()) -> usize {
    visiting_with(addresses, |browser| browser.get("a.example").status == 200, work)
}

/// Like [`visiting`], where `visit` makes a request and says whether it went well.
pub fn visiting_with(
    addresses: &[SocketAddr],
    visit: impl Fn(&mut Browser) -> bool + Sync,
    work: impl FnOnce(),
) -> usize {
    const VISITORS: u32 = 10;
    let visit = &visit;
    let is_over = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let stop = Stop(is_over);
        let visitor = |(number, address): (u32, &SocketAddr)| {
            let (mut browser, interval) = (Browser::at(*address), Duration::from_millis(5));
            let mut due = Instant::now() + interval * number;
            scope.spawn(move || {
                let results = std::iter::repeat_with(|| {
                    std::thread::sleep(due.saturating_duration_since(Instant::now()));
                    due = due.max(Instant::now() - interval) + interval * VISITORS;
                    visit(&mut browser)
                });
                results
                    .take_while(|_| !is_over.load(Ordering::Relaxed))
                    .filter(|went_well| !went_well)
                    .count()
            })
        };
        let visitors: Vec<_> = (0..VISITORS).zip(addresses.iter().cycle()).map(visitor).collect();
        work();
        drop(stop);
        visitors.into_iter().map(|it| it.join().unwrap()).sum()
    })
}

/// Each of `browsers` asks for `url` up to 200 times a second for as long as `work` takes, and no
/// request may fail.
pub fn browsing(browsers: impl IntoIterator<Item = Browser>, url: &str, work: impl FnOnce()) {
    let is_over = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(is_over);
        for mut browser in browsers {
            browser.get(url).task();
            scope.spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    std::thread::sleep(Duration::from_millis(5));
                    browser.get(url).task();
                }
            });
        }
        work();
    });
}
