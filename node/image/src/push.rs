//! Exporting an image from an engine by having it push to a temporary registry on loopback.
//!
//! Unlike `docker save`, a push skips the layers that we already have, and compresses the rest.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    net::Ipv4Addr,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use bollard::{Docker, query_parameters::PushImageOptions};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use mesh_core::ids::Digest;
use mesh_engine::{explain, tag, untag};
use tempfile::TempPath;
use tokio::{io::AsyncWriteExt, net::TcpListener};

use crate::{TRANSFER_TIMEOUT, manifest::MAX_MANIFEST_BYTES, store::Store};

/// An engine in a virtual machine or on another host has a loopback of its own.
const CONTACT_TIMEOUT: Duration = Duration::from_secs(2);
const CONNECTIONS: usize = 64;
const SEVERAL_IMAGES: &str = "the name refers to several images";

struct Registry<'a, F> {
    store: &'a Store,
    size_elsewhere: F,
    /// Random, as any user of this host can reach the port.
    repository: String,
    uploads: RefCell<BTreeMap<String, TempPath>>,
    manifests: RefCell<Vec<Digest>>,
    was_reached: Cell<bool>,
}

/// Returns the digest of the image's manifest. Skips the blobs for which `size_elsewhere` returns a
/// size, and does not verify the others.
pub async fn push(
    docker: &Docker,
    image: &str,
    store: &Store,
    size_elsewhere: impl AsyncFn(Digest) -> Option<u64>,
) -> Result<Digest> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let registry = Registry {
        store,
        size_elsewhere,
        repository: format!("meshnode-{:032x}", rand::random::<u128>()),
        uploads: RefCell::default(),
        manifests: RefCell::default(),
        was_reached: Cell::new(false),
    };
    let name = format!("{}/{}:latest", listener.local_addr()?, registry.repository);
    tag(docker, image, &name).await?;
    let patient = docker.clone().with_timeout(TRANSFER_TIMEOUT);
    let pushing =
        patient.push_image(&name, None::<PushImageOptions>, None).try_for_each(async |_| Ok(()));
    let silence = async {
        tokio::time::sleep(CONTACT_TIMEOUT).await;
        (!registry.was_reached.get()).then_some(())
    };
    let pushed = tokio::select! {
        pushed = pushing => pushed.map_err(explain),
        () = registry.serve(listener) => Err(anyhow::anyhow!("cannot listen on loopback")),
        Some(()) = silence => Err(anyhow::anyhow!("the engine cannot reach this host's loopback")),
    };
    untag(docker, &name).await?;
    pushed?;
    match registry.manifests.take()[..] {
        [digest] => store.manifest(digest).map(|_| digest),
        _ => bail!(SEVERAL_IMAGES),
    }
}

impl<F: AsyncFn(Digest) -> Option<u64>> Registry<'_, F> {
    async fn serve(&self, listener: TcpListener) {
        let connections =
            stream::unfold((), async |()| Some((listener.accept().await.ok()?.0, ())));
        let answer = |request| async {
            self.answer(request).await.or_else(|error| {
                Response::builder()
                    .status(StatusCode::BAD_REQUEST)
                    .body(format!("{error:#}").into())
            })
        };
        let serve = |connection| async move {
            let _ = http1::Builder::new()
                .serve_connection(TokioIo::new(connection), service_fn(answer))
                .await;
        };
        connections.for_each_concurrent(CONNECTIONS, serve).await;
    }

    /// The part of the OCI distribution API that a push uses.
    async fn answer(&self, request: Request<Incoming>) -> Result<Response<Full<Bytes>>> {
        let (head, body) = request.into_parts();
        let base = format!("/v2/{}/", self.repository);
        let path: Vec<_> =
            head.uri.path().strip_prefix(&base).unwrap_or_default().split('/').collect();
        let status = |code| Response::builder().status(code);
        let about =
            |code, digest: Digest| status(code).header("docker-content-digest", digest.to_string());
        let in_progress = |id: &str, size: u64| {
            let range = format!("0-{}", size.saturating_sub(1));
            status(StatusCode::ACCEPTED)
                .header("location", format!("{base}blobs/uploads/{id}"))
                .header("range", range)
                .header("docker-upload-uuid", id)
        };
        self.was_reached.set(true);
        let response = match (head.method.as_str(), &path[..]) {
            ("GET", _) if head.uri.path() == "/v2/" => status(StatusCode::OK),
            ("HEAD", ["blobs", digest]) => {
                let digest = digest.parse()?;
                let size = match self.store.claim(digest) {
                    None => (self.size_elsewhere)(digest).await,
                    size => size,
                };
                size.map_or(status(StatusCode::NOT_FOUND), |size| {
                    about(StatusCode::OK, digest).header("content-length", size)
                })
            }
            ("POST", ["blobs", "uploads", ""]) => {
                let id = format!("{:x}", rand::random::<u64>());
                self.uploads
                    .borrow_mut()
                    .insert(id.clone(), self.store.temporary()?.into_temp_path());
                in_progress(&id, 0)
            }
            ("PATCH", ["blobs", "uploads", id]) => in_progress(id, self.append(id, body).await?),
            ("PUT", ["blobs", "uploads", id]) => {
                let query = head.uri.query().unwrap_or_default().replace("%3A", ":");
                let digest = query
                    .split('&')
                    .find_map(|it| it.strip_prefix("digest="))
                    .context("the upload has no digest")?
                    .parse()?;
                self.append(id, body).await?;
                let upload = self.uploads.borrow_mut().remove(*id);
                upload.context("there is no such upload")?.persist(self.store.path(digest))?;
                about(StatusCode::CREATED, digest)
            }
            ("PUT", ["manifests", _]) => {
                let bytes = Limited::new(body, MAX_MANIFEST_BYTES as usize).collect().await;
                let digest =
                    self.store.put(&bytes.map_err(anyhow::Error::from_boxed)?.to_bytes())?;
                self.manifests.borrow_mut().push(digest);
                ensure!(self.manifests.borrow().len() == 1, SEVERAL_IMAGES);
                about(StatusCode::CREATED, digest)
            }
            _ => status(StatusCode::NOT_FOUND),
        };
        Ok(response.body(Full::default())?)
    }

    /// Returns the size so far.
    async fn append(&self, upload: &str, body: Incoming) -> Result<u64> {
        let path =
            self.uploads.borrow().get(upload).context("there is no such upload")?.to_path_buf();
        let (mut file, mut pieces) =
            (tokio::fs::File::options().append(true).open(path).await?, body.into_data_stream());
        while let Some(piece) = pieces.try_next().await? {
            file.write_all(&piece).await?;
        }
        file.flush().await?;
        Ok(file.metadata().await?.len())
    }
}
