//! What a payload holds: its schema, and its conversion among JSON, MessagePack, Protobuf and Avro.
//!
//! Each encoding is one `Codec`, which reads bytes into a `Value` and writes one back, exactly or not at all.
//! The receiver converts a request first and checks it afterwards, so that every check sees the bytes that
//! the agent will get.

mod avro;
mod codec;
pub mod document;
pub mod hop;
mod json;
mod msgpack;
mod number;
mod protobuf;
mod reply;
mod request;
mod schema;
mod value;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue};

pub use self::reply::{Expected, says_accepted};
pub use self::request::{as_json, check, convert, is_binary, is_bodiless, prepare};
use self::value::Fault;
use crate::config::{Config, MediaType};
use crate::error::Result;
use crate::transport::{Body, Holder};

/// Whether this sidecar looks into its agent's payloads at all.
pub fn are_read(config: &Config) -> bool {
    config.actions.have_schemas() || !config.accepts().is_empty()
}

fn content_type(headers: &HeaderMap) -> Option<&str> {
    headers.get(CONTENT_TYPE)?.to_str().ok()
}

fn media_type(headers: &HeaderMap) -> Option<MediaType> {
    MediaType::of(content_type(headers)?)
}

/// Fails if the agent could read the body in another way than a codec does.
fn check_readable(headers: &HeaderMap) -> Result<(), Fault> {
    if headers.get_all(CONTENT_ENCODING).iter().any(|coding| coding != "identity") {
        return Err(Fault::new("it is compressed"));
    }
    let kind = content_type(headers).unwrap_or_default();
    if kind.contains(',') || headers.get_all(CONTENT_TYPE).iter().count() > 1 {
        return Err(Fault::new("it has several content types"));
    }
    let kind = kind.to_ascii_lowercase().replace([' ', '"'], "");
    let mut charsets = kind.split(';').filter_map(|parameter| parameter.strip_prefix("charset="));
    match charsets.all(|charset| matches!(charset, "utf-8" | "utf8")) {
        true => Ok(()),
        false => Err(Fault::new("its charset is not UTF-8")),
    }
}

/// Makes `headers` describe a body that was written anew.
fn relabel(headers: &mut HeaderMap, content_type: HeaderValue, length: usize) {
    headers.insert(CONTENT_TYPE, content_type);
    headers.insert(CONTENT_LENGTH, length.into());
    for digest in ["content-digest", "repr-digest", "digest", "content-md5"] {
        headers.remove(digest);
    }
}

/// Puts `content` in the place of `body`. It is held under the same limits as the body was.
async fn replace(
    holder: &Holder,
    headers: &mut HeaderMap,
    body: &mut Body,
    content_type: HeaderValue,
    content: Vec<u8>,
) -> Result<()> {
    let mut stream = Body::stream(futures_util::stream::iter([Ok(Bytes::from(content))]));
    let content = holder.hold(&mut stream).await?;
    relabel(headers, content_type, content.len());
    *body = content.into();
    Ok(())
}
