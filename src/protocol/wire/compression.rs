//! Decompresses a body that the sidecar must read, or asks the agent not to compress it.

use std::borrow::Cow;
use std::io::{self, Read};

use async_compression::tokio::bufread;
use bytes::Bytes;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use http_body::Body as _;
use http_body_util::BodyDataStream;
use tokio::task::coop::consume_budget;
use tokio_util::either::Either;
use tokio_util::io::{ReaderStream, StreamReader};

use super::protobuf;
use crate::config::Size;
use crate::error::{Code, Error, quoted};
use crate::payload;
use crate::transport::headers::tokens;
use crate::transport::{Body, Head};

const GRPC_ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
/// Limited because decompression runs on the thread that serves all calls.
const MAX_SIZE: Size = Size(16 << 20);

enum Coding {
    Gzip,
    Deflate,
}

pub fn is_compressed(headers: &HeaderMap) -> bool {
    !matches!(coding(headers, CONTENT_ENCODING), Ok(None))
}

/// Undoes an HTTP body's `Content-Encoding`.
pub fn decompress_body(headers: &HeaderMap, body: Bytes) -> Result<Bytes, String> {
    decompress(coding(headers, CONTENT_ENCODING)?, body)
}

/// Undoes a response's `Content-Encoding` as its body is read, whatever its size.
pub fn decompress_response(response: Response<Body>) -> Result<Response<Body>, String> {
    let (mut head, body) = response.into_parts();
    let coding = if body.is_end_stream() { None } else { coding(&head.headers, CONTENT_ENCODING)? };
    let Some(coding) = coding else { return Ok(Response::from_parts(head, body)) };
    head.headers.remove(CONTENT_ENCODING);
    head.headers.remove(CONTENT_LENGTH);
    payload::remove_digests(&mut head.headers);
    let compressed = StreamReader::new(BodyDataStream::new(body).map_err(io::Error::other));
    let plain = match coding {
        Coding::Gzip => {
            let mut decoder = bufread::GzipDecoder::new(compressed);
            decoder.multiple_members(true);
            Either::Left(decoder)
        }
        Coding::Deflate => Either::Right(bufread::ZlibDecoder::new(compressed)),
    };
    // Little input can make much output, with no wait that would let other calls run.
    let pieces = ReaderStream::new(plain).then(|piece| consume_budget().map(|()| piece)).map_err(|error| {
        let invalid = |error| Code::AppUnreachable.because(format!("it cannot be decompressed: {error}"));
        error.downcast::<Error>().unwrap_or_else(invalid)
    });
    Ok(Response::from_parts(head, Body::stream(pieces)))
}

/// Unframes and decompresses a gRPC body that has exactly one message.
pub fn decompress_grpc(headers: &HeaderMap, body: Bytes) -> Result<Bytes, String> {
    match protobuf::frame_header(&body)
        .filter(|(_, length)| protobuf::FRAME_HEADER_LEN + length == body.len())
    {
        Some((true, _)) => {
            decompress(coding(headers, GRPC_ENCODING)?, body.slice(protobuf::FRAME_HEADER_LEN..))
        }
        Some((false, _)) => Ok(body.slice(protobuf::FRAME_HEADER_LEN..)),
        None => Err("it is not one gRPC message".into()),
    }
}

/// Like `decompress_grpc`, for a borrowed body. A message that is not compressed is not copied.
pub fn grpc_message<'a>(headers: &HeaderMap, body: &'a [u8]) -> Option<Cow<'a, [u8]>> {
    let decompressed = || decompress_grpc(headers, Bytes::copy_from_slice(body)).ok().map(Vec::from);
    protobuf::unframe(body).map(Cow::Borrowed).or_else(|| decompressed().map(Cow::Owned))
}

/// Asks for an uncompressed response, so that the sidecars can read its outcome and its task ids.
pub fn request_uncompressed(head: &mut Head) {
    for name in ["accept-encoding", "grpc-accept-encoding"] {
        if let Some(encodings) = head.headers.get_mut(name) {
            *encodings = HeaderValue::from_static("identity");
        }
    }
}

fn coding(headers: &HeaderMap, name: HeaderName) -> Result<Option<Coding>, String> {
    let mut codings =
        tokens(headers, name).filter(|coding| !coding.is_empty() && !coding.eq_ignore_ascii_case("identity"));
    let Some(coding) = codings.next() else { return Ok(None) };
    match &*coding.to_ascii_lowercase() {
        _ if codings.next().is_some() => Err("it is compressed twice".into()),
        "gzip" | "x-gzip" => Ok(Some(Coding::Gzip)),
        "deflate" => Ok(Some(Coding::Deflate)),
        _ => Err(format!("it is compressed with {}, not gzip or deflate", quoted(coding))),
    }
}

fn decompress(coding: Option<Coding>, bytes: Bytes) -> Result<Bytes, String> {
    let (coding, reader): (_, Box<dyn Read>) = match coding {
        None => return Ok(bytes),
        Some(Coding::Gzip) => ("gzip", Box::new(MultiGzDecoder::new(&bytes[..]))),
        Some(Coding::Deflate) => ("deflate", Box::new(ZlibDecoder::new(&bytes[..]))),
    };
    let mut plain = Vec::new();
    match reader.take(MAX_SIZE.0 as u64 + 1).read_to_end(&mut plain) {
        Ok(length) if length <= MAX_SIZE.0 => Ok(plain.into()),
        Ok(_) => Err(format!("it is over {MAX_SIZE} once decompressed")),
        Err(error) => Err(format!("it is not valid {coding}: {error}")),
    }
}
