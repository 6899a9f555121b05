//! Rewrites a description's schemas as self-contained JSON Schema 2020-12.
//!
//! A keyword that is malformed or unknown is dropped, so a flaw in a description loosens a check and never refuses a
//! payload that the agent would take. So are `not`, `if` and their like, under which a looser schema refuses more.

use serde_json::{Map, Value, json};

use super::document::{Resolver, Version, items, members};
use crate::config::Table;

const TYPES: [&str; 7] = ["null", "boolean", "object", "array", "number", "string", "integer"];

#[derive(Clone, Copy)]
pub enum Side {
    Request,
    Response,
}

impl Side {
    /// Whether a property with this schema belongs only to the other side.
    pub fn omits(self, resolver: &Resolver, property: &Value) -> bool {
        let key = match self {
            Self::Request => "readOnly",
            Self::Response => "writeOnly",
        };
        let target = property["$ref"].as_str().and_then(|reference| resolver.target(reference).ok());
        property[key] == true || target.is_some_and(|target| target.value[key] == true)
    }

    /// How much text one schema takes in by its `$ref`s, the nearest first. The rest stand for any value. In some APIs
    /// nearly every type can be reached from every other.
    fn budget(self) -> usize {
        match self {
            Self::Request => 256 << 10,
            Self::Response => 16 << 10,
        }
    }
}

pub struct Converter<'a> {
    resolver: &'a Resolver<'a>,
    side: Side,
    /// The name under `$defs` of each `$ref` met so far, and whether that is a part.
    definitions: Table<(String, bool), String>,
}

impl<'a> Converter<'a> {
    pub fn new(resolver: &'a Resolver<'a>, side: Side) -> Self {
        Self { resolver, side, definitions: Table::default() }
    }

    /// Gives `root`, which is made of converted schemas, the definitions that they refer to.
    pub fn finish(mut self, mut root: Value) -> Value {
        let (mut definitions, mut budget) = (Map::new(), self.side.budget());
        while let Some(((reference, is_part), name)) = self.definitions.get_index(definitions.len()) {
            let (name, is_part) = (name.clone(), *is_part);
            let target = self.resolver.target(reference).ok().filter(|target| target.size <= budget);
            budget -= target.as_ref().map_or(0, |target| target.size);
            definitions
                .insert(name, target.map_or(json!({}), |target| self.convert_as(&target.value, is_part)));
        }
        if let Some(root) = root.as_object_mut().filter(|_| !definitions.is_empty()) {
            root.insert("$defs".into(), definitions.into());
        }
        root
    }

    pub fn convert(&mut self, schema: &Value) -> Value {
        self.convert_as(schema, false)
    }

    /// A schema that `is_part` describes its object together with others, and so must allow their properties. .NET's
    /// generators forbid other properties in a base type and in each type derived from it.
    fn convert_as(&mut self, schema: &Value, is_part: bool) -> Value {
        if schema.is_boolean() {
            return schema.clone();
        }
        // Before 3.1, what stands beside a `$ref` has no effect.
        let is_only_reference =
            self.resolver.document.version < Version::OpenApi31 && schema["$ref"].is_string();
        let parts = ["$ref", "properties", "anyOf", "oneOf"].iter().filter(|key| schema.get(**key).is_some());
        let is_part = is_part || !is_only_reference && parts.count() + items(&schema["allOf"]).count() > 1;
        let mut converted = Map::new();
        for (key, value) in members(schema) {
            if !is_only_reference || key == "$ref" || key == "description" {
                converted.extend(
                    self.keyword(schema, key, value, is_part).map(|(key, value)| (key.to_owned(), value)),
                );
            }
        }
        if schema["nullable"] == true || schema["x-nullable"] == true {
            return allow_null(converted);
        }
        converted.into()
    }

    fn keyword<'k>(
        &mut self,
        schema: &Value,
        key: &'k str,
        value: &Value,
        is_part: bool,
    ) -> Option<(&'k str, Value)> {
        let keep_if = |is_valid: bool| is_valid.then(|| (key, value.clone()));
        let is_list = value.as_array().is_some_and(|list| !list.is_empty());
        match key {
            "$ref" => Some((key, format!("#/$defs/{}", self.definition(value.as_str()?, is_part)).into())),
            "type" => types(value).map(|types| (key, types)),
            "title" | "description" | "format" | "contentEncoding" | "contentMediaType" => {
                keep_if(value.is_string())
            }
            "default" | "const" => keep_if(true),
            // Some generators repeat the items' choices on their list, or write numbers as strings.
            "enum" => keep_if(items(value).any(|choice| may_have_type(choice, &schema["type"]))),
            "deprecated" | "uniqueItems" | "readOnly" | "writeOnly" => keep_if(*value == true),
            "minimum" if schema["exclusiveMinimum"] == true => {
                keep_if(value.is_number()).map(|(_, bound)| ("exclusiveMinimum", bound))
            }
            "maximum" if schema["exclusiveMaximum"] == true => {
                keep_if(value.is_number()).map(|(_, bound)| ("exclusiveMaximum", bound))
            }
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => keep_if(value.is_number()),
            "multipleOf" => keep_if(value.as_f64().is_some_and(|factor| factor > 0.0)),
            "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties"
            | "minContains" => keep_if(value.is_u64()),
            "pattern" => keep_if(value.as_str().is_some_and(is_pattern)),
            "required" => {
                let is_sent = |name: &&str| !self.side.omits(self.resolver, &schema["properties"][*name]);
                let names = indexmap::IndexSet::<_>::from_iter(
                    items(value).filter_map(Value::as_str).filter(is_sent),
                );
                (!names.is_empty()).then(|| (key, names.into_iter().collect()))
            }
            "items" | "prefixItems" if is_list => Some(("prefixItems", self.convert_all(value, false))),
            "allOf" | "anyOf" if is_list => Some((key, self.convert_all(value, is_part))),
            // The alternatives of real descriptions overlap, as when only a discriminator tells them apart.
            "oneOf" if is_list && schema.get("anyOf").is_none() => {
                Some(("anyOf", self.convert_all(value, is_part)))
            }
            "properties" | "patternProperties" | "dependentSchemas" => {
                let named = members(value).filter(|(name, _)| key != "patternProperties" || is_pattern(name));
                Some((key, named.map(|(name, schema)| (name.clone(), self.convert(schema))).collect()))
            }
            "additionalProperties"
                if is_part || !members(&schema["patternProperties"]).all(|(name, _)| is_pattern(name)) =>
            {
                None
            }
            "items" | "additionalProperties" | "propertyNames" | "contains" => {
                (value.is_object() || value.is_boolean()).then(|| (key, self.convert(value)))
            }
            _ => None,
        }
    }

    fn convert_all(&mut self, schemas: &Value, are_parts: bool) -> Value {
        items(schemas).map(|schema| self.convert_as(schema, are_parts)).collect()
    }

    fn definition(&mut self, reference: &str, is_part: bool) -> &str {
        let key = (reference.to_owned(), is_part);
        if !self.definitions.contains_key(&key) {
            let last = reference.rsplit('/').next().unwrap_or_default();
            let mut name = last.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c), "_");
            if name.is_empty() || self.definitions.values().any(|taken| *taken == name) {
                name = format!("{name}+{}", self.definitions.len());
            }
            self.definitions.insert(key.clone(), name);
        }
        &self.definitions[&key]
    }
}

/// `None` if any of them is not a type of JSON, such as Swagger's `file`.
fn types(value: &Value) -> Option<Value> {
    let is_type = |name: &Value| name.as_str().is_some_and(|name| TYPES.contains(&name));
    if is_type(value) {
        return Some(value.clone());
    }
    let names = indexmap::IndexSet::<_>::from_iter(items(value).filter_map(Value::as_str));
    (!names.is_empty() && items(value).all(is_type)).then(|| names.into_iter().collect())
}

fn may_have_type(value: &Value, declared: &Value) -> bool {
    match declared.as_str() {
        Some("array") => value.is_array(),
        Some("string") => value.is_string(),
        Some("boolean") => value.is_boolean(),
        Some("integer" | "number") => value.is_number(),
        _ => true,
    }
}

/// Frameworks pass on patterns in the syntax of their own language. `/^a$/` is valid, but matches nothing.
fn is_pattern(pattern: &str) -> bool {
    !pattern.starts_with("/^") && jsonschema::validator_for(&json!({"pattern": pattern})).is_ok()
}

fn allow_null(mut schema: Map<String, Value>) -> Value {
    if ["$ref", "allOf", "anyOf", "const"].iter().any(|key| schema.contains_key(*key)) {
        let description = schema.shift_remove_entry("description");
        let alternatives = ("anyOf".to_owned(), json!([schema, {"type": "null"}]));
        return description.into_iter().chain([alternatives]).collect();
    }
    for (key, more) in [("type", json!("null")), ("enum", Value::Null)] {
        match schema.get_mut(key) {
            Some(Value::Array(list)) if !list.contains(&more) => list.push(more),
            Some(one) if one.is_string() && *one != more => *one = json!([one.take(), more]),
            _ => {}
        }
    }
    schema.into()
}
