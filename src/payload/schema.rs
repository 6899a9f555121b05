//! Checks a payload against a JSON Schema.

use jsonschema::ValidationError;
use jsonschema::error::ValidationErrorKind as Kind;

use super::error::{PayloadError, Result};
use crate::config::{Explainer, SchemaValidator};

/// `json` has been through a codec, so it is within the limits and has no key twice. Empty, it is `null`.
pub fn check(schema: &SchemaValidator, json: &[u8]) -> Result<()> {
    let json = if json.is_empty() { b"null" } else { json };
    check_value(schema, &serde_json::from_slice(json).map_err(PayloadError::new)?)
}

pub fn check_value(schema: &SchemaValidator, payload: &serde_json::Value) -> Result<()> {
    match &schema.explainer {
        None => schema.validator.validate(payload).map_err(|failure| to_payload_error(&failure)),
        Some(_) if schema.validator.is_valid(payload) => Ok(()),
        Some(explainer) => Err(explain(Some(explainer), payload)),
    }
}

/// For a payload that is known not to fit.
pub fn explain(explainer: Option<&Explainer>, payload: &serde_json::Value) -> PayloadError {
    match explainer.and_then(|explainer| explainer.explain(payload)) {
        Some(failure) => to_payload_error(&failure),
        None => PayloadError::new("it is not valid under the schema"),
    }
}

fn to_payload_error(failure: &ValidationError) -> PayloadError {
    let own = match failure.kind() {
        // The library reports these on the object, but the field is what the caller must fix.
        Kind::Required { property } => {
            PayloadError::new("the field is required").within(property.as_str().unwrap_or_default())
        }
        Kind::AdditionalProperties { unexpected } | Kind::UnevaluatedProperties { unexpected } => unexpected
            .iter()
            .take(1)
            .fold(PayloadError::new("the field is not allowed"), PayloadError::within),
        // The library's message would list the items.
        Kind::AdditionalItems { .. } | Kind::UnevaluatedItems { .. } => {
            PayloadError::new("it has too many items")
        }
        _ => PayloadError::new(failure.masked()),
    };
    let keys = Vec::from_iter(failure.instance_path().as_str().split('/').skip(1));
    let own = keys.iter().rfold(own, |error, key| error.within(key.replace("~1", "/").replace("~0", "~")));
    match failure.kind() {
        // The alternative that got furthest is the likeliest to be meant, as with an optional object.
        Kind::AnyOf { context } | Kind::OneOfNotValid { context } => {
            let alternatives = context.iter().filter_map(|errors| errors.first()).map(to_payload_error);
            alternatives
                .fold(own, |nearest, other| if other.depth() > nearest.depth() { other } else { nearest })
        }
        _ => own,
    }
}
