//! Fits a skill's schemas to what MCP's clients accept.

use serde_json::{Map, Value, json};

use crate::envelope::json::RawObject;
use crate::skills::Schema;

/// A tool's arguments are an object, so any other payload is this one argument.
pub const PAYLOAD: &str = "payload";
const COMBINATORS: [&str; 7] = ["allOf", "anyOf", "oneOf", "not", "if", "then", "else"];
const MAX_REFERENCES: u32 = 16;

/// Whether the schema rules out an object.
pub fn needs_wrapping(schema: &Schema) -> bool {
    match root_type(schema) {
        Some(kind) => !kind.contains(r#""object""#),
        None => {
            let root = schema.to_value();
            rules_out_object(&root, &root, &mut { MAX_REFERENCES })
        }
    }
}

/// `budget` counts down the references that are followed, as they may form a cycle.
fn rules_out_object(root: &Value, schema: &Value, budget: &mut u32) -> bool {
    if let Some(kind) = schema.get("type") {
        return !kind.to_string().contains(r#""object""#);
    }
    let target = schema["$ref"].as_str().and_then(|reference| root.pointer(reference.strip_prefix('#')?));
    if let Some(target) = target.filter(|_| *budget > 0) {
        *budget -= 1;
        return rules_out_object(root, target, budget);
    }
    let alternatives = schema["anyOf"].as_array().or(schema["oneOf"].as_array());
    alternatives.is_some_and(|all| all.iter().all(|one| rules_out_object(root, one, budget)))
}

/// Whether `part` of a root says nothing of properties that the root does not list.
fn adds_no_property(listed: &Value, part: &Value) -> bool {
    match part {
        Value::Array(parts) => parts.iter().all(|part| adds_no_property(listed, part)),
        Value::Object(keywords) => {
            let mut names = part["properties"].as_object().into_iter().flat_map(Map::keys);
            let mut inner = COMBINATORS.iter().filter_map(|key| keywords.get(*key));
            !keywords.contains_key("$ref")
                && names.all(|name| listed.get(name).is_some())
                && inner.all(|part| adds_no_property(listed, part))
        }
        _ => true,
    }
}

/// Before 2026-07-28 an output schema must say that it is an object's.
pub fn is_of_object(schema: &Schema) -> bool {
    root_type(schema).is_some_and(|kind| kind == r#""object""#)
}

fn root_type(schema: &Schema) -> Option<String> {
    Some(RawObject::from_raw(&schema.text()).ok()?.get("type")?.get().to_owned())
}

/// `is_of_tool` says that an MCP server has written the schema, and so with its clients in mind.
pub fn input(schema: &Schema, is_of_tool: bool) -> Value {
    let Value::Object(mut root) = schema.to_value() else { return json!({"type": "object"}) };
    if needs_wrapping(schema) {
        // References start at the root, so what they lead to stays there.
        let kept = ["$schema", "$defs", "definitions"].map(|key| root.shift_remove_entry(key));
        let wrapper = [("properties".into(), json!({PAYLOAD: root})), ("required".into(), json!([PAYLOAD]))];
        root = kept.into_iter().flatten().chain(wrapper).collect();
    }
    // Some model APIs refuse these at the root. The agent's sidecar still checks them.
    if let Some(listed) = root.get("properties").filter(|_| !is_of_tool)
        && COMBINATORS.iter().filter_map(|key| root.get(*key)).all(|part| adds_no_property(listed, part))
    {
        root.retain(|key, _| !COMBINATORS.contains(&key.as_str()));
    }
    root.insert("type".into(), "object".into());
    // Some clients refuse the whole list for a property whose schema is a boolean, and some model APIs for no `properties`.
    let properties = root.entry("properties").or_insert_with(|| json!({}));
    properties.as_object_mut().into_iter().flat_map(Map::values_mut).for_each(spell_out);
    root.into()
}

fn spell_out(schema: &mut Value) {
    if let Value::Bool(allows_all) = *schema {
        *schema = if allows_all { json!({}) } else { json!({"not": {}}) };
    }
}

/// A client fails a call whose result breaks the output schema, although the tool has run. So the schema loses the
/// keywords that validators read differently: FastAPI's `date-time` without a zone is an error to TypeScript's SDK.
pub fn output(schema: &Schema) -> Value {
    let mut root = schema.to_value();
    spell_out(&mut root);
    root.get_mut("properties")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flat_map(Map::values_mut)
        .for_each(spell_out);
    loosen(&mut root);
    root
}

fn loosen(schema: &mut Value) {
    let keywords = match schema {
        Value::Object(keywords) => keywords,
        Value::Array(schemas) => return schemas.iter_mut().for_each(loosen),
        _ => return,
    };
    keywords.retain(|key, _| !matches!(key.as_str(), "format" | "pattern" | "not" | "if" | "then" | "else"));
    // Its alternatives may have differed only in what is now gone.
    if let Some(alternatives) = keywords.shift_remove("oneOf") {
        keywords.entry("anyOf").or_insert(alternatives);
    }
    for (key, value) in keywords {
        match (key.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(by_name)) => {
                by_name.values_mut().for_each(loosen);
            }
            (
                "items" | "prefixItems" | "additionalProperties" | "propertyNames" | "allOf" | "anyOf",
                inner,
            ) => {
                loosen(inner);
            }
            _ => {}
        }
    }
}
