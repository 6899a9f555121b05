//! A payload of any encoding as JSON, which is what schemas, access rules and path templates read.

use bytes::Bytes;
use http::HeaderMap;

use super::codecs::{self, JsonCodec};
use super::error::PayloadError;
use super::headers::{check_unambiguous, media_type};
use super::value::Value;
use crate::config::{Encoding, Limits, MediaType, PayloadSchemas};
use crate::envelope::json::without_bom;

/// `body` as JSON. Fails if the agent could read it in another way.
pub fn json_view(
    headers: &HeaderMap,
    body: &Bytes,
    schemas: Option<&PayloadSchemas>,
    limits: &Limits,
) -> Result<Bytes, PayloadError> {
    read(headers, body, schemas, limits).map(|(json, _)| json)
}

/// Like `json_view`, with its value.
pub fn parsed_json_view(
    headers: &HeaderMap,
    body: &Bytes,
    schemas: Option<&PayloadSchemas>,
    limits: &Limits,
) -> Result<(Bytes, serde_json::Value), PayloadError> {
    let (json, value) = read(headers, body, schemas, limits)?;
    let value = match value {
        Some(value) => value.into_json(),
        None => serde_json::from_slice(&json).map_err(PayloadError::new)?,
    };
    Ok((json, value))
}

/// Also gives the value of a body that is JSON already.
fn read(
    headers: &HeaderMap,
    body: &Bytes,
    schemas: Option<&PayloadSchemas>,
    limits: &Limits,
) -> Result<(Bytes, Option<Value>), PayloadError> {
    check_unambiguous(headers)?;
    let given = media_type(headers)
        .ok_or_else(|| PayloadError::new("it is not JSON, MessagePack, Protobuf or Avro"))?;
    let from = codecs::find(given.encoding, schemas).ok_or_else(|| PayloadError::new(no_schema(given).0))?;
    match given.encoding {
        Encoding::Json => {
            codecs::read(from, body, limits).map(|value| (body.slice_ref(without_bom(body)), Some(value)))
        }
        _ => codecs::transcode(from, &JsonCodec, body, limits).map(|json| (json.into(), None)),
    }
}

/// The cause, and the key of an action that would give the schema.
pub fn no_schema(media_type: MediaType) -> (String, &'static str) {
    let key = if media_type.encoding == Encoding::Avro { "avro" } else { "protobuf" };
    (format!("{media_type} needs the action's `{key}`"), key)
}
