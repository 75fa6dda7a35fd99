//! Compressing a response: a small one in one piece, and any other as it passes.

use std::{
    cell::RefCell,
    io::{self, Write},
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Method, StatusCode,
    header::{
        ACCEPT_ENCODING, ACCEPT_RANGES, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH,
        CONTENT_TYPE, ETAG, VARY,
    },
    request::Parts,
    response,
};
use http_body_util::Either;
use hyper::body::{Body, Frame};
use libdeflater::{CompressionLvl, Compressor};
use mesh_core::ingress::{Compression, Encoding};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::headers::items;
use crate::{backend::is_endless, observe::MeasuredBody};

/// Each takes about a MiB. Past this many, responses go out as they are.
static ENCODERS: Semaphore = Semaphore::const_new(128);
/// How far back an encoder looks, as a power of two.
const WINDOW_LOG: u32 = 18;
/// A body that is known to be no longer is compressed in one piece, which takes half the time.
const WHOLE_BYTES: u64 = 128 << 10;
const ZSTD_LEVEL: i32 = 1;
/// libdeflate's, which compresses as well as level 2 of zlib.
const GZIP_LEVEL: i32 = 1;

thread_local! {
    static GZIP: RefCell<Compressor> =
        Compressor::new(CompressionLvl::new(GZIP_LEVEL).unwrap_or_default()).into();
    static ZSTD: RefCell<zstd::zstd_safe::CCtx<'static>> = RefCell::default();
}

/// Besides `text/*`, and the types that end in `+json` or `+xml`.
const COMPRESSIBLE: [&str; 13] = [
    "application/javascript",
    "application/json",
    "application/toml",
    "application/vnd.ms-fontobject",
    "application/wasm",
    "application/x-javascript",
    "application/x-ndjson",
    "application/xml",
    "application/yaml",
    "font/otf",
    "font/ttf",
    "image/vnd.microsoft.icon",
    "image/x-icon",
];

/// The encoding that the client likes best. Among equals, the rule's order decides.
pub fn negotiate(rule: &Compression, request: &Parts) -> Option<Encoding> {
    // `Accept-Language` has the same syntax.
    let header = request.headers.get(ACCEPT_ENCODING)?.to_str().ok()?;
    let accepted = accept_language::parse_with_quality(header);
    let weight = |encoding: &Encoding| {
        let found = accepted.iter().find(|(it, _)| it.eq_ignore_ascii_case(encoding.word()));
        found.map_or(0.0, |(_, weight)| *weight)
    };
    let best = rule.encodings.iter().rev().max_by(|a, b| weight(a).total_cmp(&weight(b)))?;
    (weight(best) > 0.0 && request.method != Method::HEAD).then_some(*best)
}

/// The task's body as it is, or compressed.
pub type TaskContent = Either<MeasuredBody, Box<Compressed>>;

pub fn apply(
    rule: &Compression,
    encoding: Option<Encoding>,
    head: &mut response::Parts,
    body: MeasuredBody,
) -> TaskContent {
    let (size, headers) = (body.size_hint().exact(), &mut head.headers);
    let is_suited = is_compressible(rule, headers);
    if is_suited && !items(headers, &VARY).any(|it| it.eq_ignore_ascii_case("accept-encoding")) {
        headers.append(VARY, HeaderValue::from_static("accept-encoding"));
    }
    let is_worth_it = is_suited
        && head.status != StatusCode::PARTIAL_CONTENT
        && size.is_none_or(|it| it >= rule.min_bytes.max(1));
    let start = |it| Some((it, ENCODERS.try_acquire().ok()?, Encoder::new(it, size).ok()?));
    let Some((encoding, permit, encoder)) = encoding.filter(|_| is_worth_it).and_then(start) else {
        return Either::Left(body);
    };
    headers.insert(CONTENT_ENCODING, HeaderValue::from_static(encoding.word()));
    headers.remove(CONTENT_LENGTH);
    headers.remove(ACCEPT_RANGES);
    // A strong tag promises the same bytes.
    if let Some(tag) = headers.get_mut(ETAG).filter(|it| !it.as_bytes().starts_with(b"W/"))
        && let Ok(weak) = HeaderValue::from_bytes(&[b"W/", tag.as_bytes()].concat())
    {
        *tag = weak;
    }
    let encoder = Some(encoder);
    let body = Compressed { body, encoder, has_unflushed: false, trailers: None, _permit: permit };
    Either::Right(Box::new(body))
}

fn is_compressible(rule: &Compression, headers: &HeaderMap) -> bool {
    let full = headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default();
    let media_type = full.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    let is_wanted = match rule.included.is_empty() {
        false => rule.included.contains(&media_type),
        true => {
            media_type.starts_with("text/")
                || ["+json", "+xml"].iter().any(|it| media_type.ends_with(it))
                || COMPRESSIBLE.contains(&&*media_type)
        }
    };
    is_wanted
        && !rule.excluded.contains(&media_type)
        && !is_endless(headers)
        && !headers.contains_key(CONTENT_ENCODING)
        && !items(headers, &CACHE_CONTROL).any(|it| it.eq_ignore_ascii_case("no-transform"))
}

/// Each at a level that is fast enough for the gateway's few threads.
enum Encoder {
    Zstd(zstd::Encoder<'static, Vec<u8>>),
    Brotli(Box<brotli::CompressorWriter<Vec<u8>>>),
    Gzip(flate2::write::GzEncoder<Vec<u8>>),
    /// The input so far, and what compresses it.
    Whole(Vec<u8>, fn(&[u8]) -> io::Result<Vec<u8>>),
}

impl Encoder {
    /// With `size`, a small body needs only small tables.
    fn new(encoding: Encoding, size: Option<u64>) -> io::Result<Self> {
        let room = size.filter(|it| *it <= WHOLE_BYTES).map(|it| it as usize);
        Ok(match encoding {
            Encoding::Zstd if let Some(room) = room => {
                Self::Whole(Vec::with_capacity(room), whole_zstd)
            }
            Encoding::Gzip if let Some(room) = room => {
                Self::Whole(Vec::with_capacity(room), whole_gzip)
            }
            Encoding::Zstd => {
                let mut encoder = zstd::Encoder::new(Vec::new(), ZSTD_LEVEL)?;
                encoder.window_log(WINDOW_LOG)?;
                encoder.set_pledged_src_size(size)?;
                Self::Zstd(encoder)
            }
            Encoding::Brotli => {
                let window = size.map_or(WINDOW_LOG, |it| (it.ilog2() + 1).clamp(10, WINDOW_LOG));
                Self::Brotli(brotli::CompressorWriter::new(Vec::new(), 4096, 2, window).into())
            }
            Encoding::Gzip => {
                Self::Gzip(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::new(2)))
            }
        })
    }

    fn input(&mut self) -> &mut dyn Write {
        match self {
            Self::Zstd(it) => it,
            Self::Brotli(it) => it,
            Self::Gzip(it) => it,
            Self::Whole(input, _) => input,
        }
    }

    fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(match self {
            Self::Zstd(it) => it.get_mut(),
            Self::Brotli(it) => it.get_mut(),
            Self::Gzip(it) => it.get_mut(),
            Self::Whole(..) => return Vec::new(),
        })
    }

    fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Zstd(it) => it.finish(),
            Self::Brotli(it) => Ok(it.into_inner()),
            Self::Gzip(it) => it.finish(),
            Self::Whole(input, compress) => compress(&input),
        }
    }
}

fn whole_zstd(input: &[u8]) -> io::Result<Vec<u8>> {
    let mut output = Vec::with_capacity(zstd::zstd_safe::compress_bound(input.len()));
    let written = ZSTD.with_borrow_mut(|it| it.compress(&mut output, input, ZSTD_LEVEL));
    written.map(|_| output).map_err(|code| io::Error::other(zstd::zstd_safe::get_error_name(code)))
}

fn whole_gzip(input: &[u8]) -> io::Result<Vec<u8>> {
    GZIP.with_borrow_mut(|compressor| {
        let mut output = vec![0; compressor.gzip_compress_bound(input.len())];
        let length = compressor.gzip_compress(input, &mut output).map_err(io::Error::other)?;
        output.truncate(length);
        Ok(output)
    })
}

pub struct Compressed {
    body: MeasuredBody,
    /// `None` once the body has ended.
    encoder: Option<Encoder>,
    has_unflushed: bool,
    trailers: Option<Frame<Bytes>>,
    _permit: SemaphorePermit<'static>,
}

impl Body for Compressed {
    type Data = Bytes;
    type Error = <MeasuredBody as Body>::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Self { body, encoder: open, has_unflushed, trailers, .. } = &mut *self;
        while let Some(encoder) = open {
            let has_ended = match Pin::new(&mut *body).poll_frame(context)? {
                Poll::Ready(Some(frame)) => match frame.into_data() {
                    Ok(data) => {
                        encoder.input().write_all(&data)?;
                        *has_unflushed = true;
                        body.is_end_stream()
                    }
                    Err(last) => trailers.replace(last).is_none(),
                },
                Poll::Ready(None) => true,
                // The task may pause for any time, so the client gets all that has come.
                Poll::Pending if std::mem::take(has_unflushed) => {
                    encoder.input().flush().map(|()| false)?
                }
                Poll::Pending => return Poll::Pending,
            };
            let output = match has_ended {
                true => open.take().map(Encoder::finish).transpose()?.unwrap_or_default(),
                false => encoder.take_output(),
            };
            if !output.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(output.into()))));
            }
        }
        Poll::Ready(trailers.take().map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.encoder.is_none() && self.trailers.is_none()
    }
}
