//! The properties of a body that is an object, gathered from its `$ref`s, `allOf`, `oneOf` and `anyOf`.

use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use super::document::{Resolver, items, members};
use super::schema::Side;

/// Schemas that combine each other can multiply. A body that takes more visits than this is not flattened.
const MAX_VISITS: usize = 1000;
const MAX_DEPTH: usize = 32;

/// Its schemas are as the description has them.
#[derive(Default)]
pub struct Shape {
    /// Those of all alternatives.
    pub properties: IndexMap<String, Value>,
    pub required: IndexSet<String>,
    /// The schema of other properties.
    pub additional: Option<Value>,
    /// Of each list, the body must fit one.
    pub alternatives: Vec<Vec<Shape>>,
    is_object: bool,
    read_only: IndexSet<String>,
}

impl Shape {
    /// `None` unless the schema is that of an object.
    pub fn of(resolver: &Resolver, schema: &Value) -> Option<Self> {
        let mut walk = Walk { resolver, visits: 0, open: Vec::new() };
        walk.shape(schema).filter(|shape| shape.is_object)
    }

    fn is_map(&self) -> bool {
        match &self.additional {
            Some(additional) => *additional != false,
            None => self.is_object && self.properties.is_empty() && self.required.is_empty(),
        }
    }

    fn add_property(&mut self, name: &str, schema: Value) {
        match self.properties.get_mut(name) {
            Some(known) if *known != schema => *known = json!({"allOf": [known.take(), schema]}),
            Some(_) => {}
            None => drop(self.properties.insert(name.to_owned(), schema)),
        }
    }

    fn add_alternatives(&mut self, alternatives: Vec<Self>) {
        self.is_object |= alternatives.iter().all(|shape| shape.is_object);
        let mut choices = IndexMap::<&str, Vec<&Value>>::new();
        for (name, schema) in alternatives.iter().flat_map(|shape| &shape.properties) {
            let known = choices.entry(name).or_default();
            known.extend(Some(schema).filter(|schema| !known.contains(schema)));
        }
        // Beside an alternative that is a map, a property may have any value.
        let has_map = alternatives.iter().any(Self::is_map);
        for (name, mut schemas) in choices {
            schemas.extend(has_map.then_some(&Value::Bool(true)));
            let any = if let [only] = schemas[..] { only.clone() } else { json!({"anyOf": schemas}) };
            self.properties.entry(name.to_owned()).or_insert(any);
        }
        self.alternatives.push(alternatives);
    }
}

struct Walk<'a> {
    resolver: &'a Resolver<'a>,
    visits: usize,
    /// The `$ref`s that lead to the schema in hand.
    open: Vec<String>,
}

impl Walk<'_> {
    fn shape(&mut self, schema: &Value) -> Option<Shape> {
        let mut shape = Shape::default();
        self.add(schema, &mut shape)?;
        shape.required.retain(|name| !shape.read_only.contains(name));
        shape.properties.retain(|name, _| !shape.read_only.contains(name));
        Some(shape)
    }

    /// `None` if the schema allows something other than an object or `null`.
    fn add(&mut self, schema: &Value, shape: &mut Shape) -> Option<()> {
        self.visits += 1;
        let types = Vec::from_iter(items(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str));
        let is_other = |name: &&str| *name != "object" && *name != "null";
        if self.visits > MAX_VISITS || self.open.len() > MAX_DEPTH || types.iter().any(is_other) {
            return None;
        }
        // A subtype refers to its base, which lists its subtypes.
        if let Some(reference) =
            schema["$ref"].as_str().filter(|name| !self.open.iter().any(|open| open == name))
        {
            self.open.push(reference.to_owned());
            self.add(&self.resolver.target(reference).ok()?.value, shape)?;
            self.open.pop();
        }
        shape.is_object |= types.contains(&"object") || schema["properties"].is_object();
        for (name, property) in members(&schema["properties"]) {
            if Side::Request.omits(self.resolver, property) {
                shape.read_only.insert(name.clone());
            }
            shape.add_property(name, property.clone());
        }
        shape.required.extend(items(&schema["required"]).filter_map(Value::as_str).map(Into::into));
        if let Some(additional) = schema.get("additionalProperties").or(schema.get("unevaluatedProperties"))
            && schema.get("patternProperties").is_none()
        {
            shape.additional = Some(additional.clone());
        }
        items(&schema["allOf"]).try_for_each(|part| self.add(part, shape))?;
        for key in ["oneOf", "anyOf"] {
            match Vec::from_iter(items(&schema[key]).filter(|choice| choice["type"] != "null"))[..] {
                [] => {}
                [only] => self.add(only, shape)?,
                ref several => shape.add_alternatives(
                    several.iter().map(|choice| self.shape(choice)).collect::<Option<_>>()?,
                ),
            }
        }
        Some(())
    }
}
