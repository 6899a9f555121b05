//! The JSON Schemas of an operation's flat payload and of its reply.

use serde_json::{Map, Value, json};

use super::document::Resolver;
use super::inputs::{Field, Inputs};
use super::request::BODY;
use super::schema::{Converter, Side};
use super::shape::Shape;

pub fn input(resolver: &Resolver, inputs: &Inputs) -> Value {
    let mut converter = Converter::new(resolver, Side::Request);
    let (mut properties, mut required) = (Map::new(), Vec::new());
    let mut add = |name: &str, field: &Field, mut schema: Value| {
        if let (Some(schema), Some(description)) = (schema.as_object_mut(), &field.description) {
            schema.insert("description".into(), description.as_str().into());
        }
        properties.insert(name.to_owned(), schema);
        required.extend(field.is_required.then(|| Value::from(name)));
    };
    for (parameter, field) in inputs.layout.parameters.iter().zip(&inputs.parameters) {
        add(&parameter.field, field, converter.convert(&field.schema));
    }
    let mut root = json!({"type": "object", "properties": {}, "additionalProperties": false});
    match inputs.layout.body.as_ref().zip(inputs.body.as_ref()) {
        Some((body, (_, Some(shape)))) if body.is_flat => {
            let mut demands = object(&mut converter, shape);
            let parameters = Vec::from_iter(properties.keys().cloned());
            if let Some(Value::Object(own)) = demands.shift_remove("properties") {
                properties.extend(own);
            }
            root["additionalProperties"] =
                demands.shift_remove("additionalProperties").unwrap_or(true.into());
            if body.is_required {
                required.extend(shape.required.iter().map(|name| name.as_str().into()));
                demands.shift_remove("required");
                demands.into_iter().for_each(|(key, value)| root[key] = value);
            } else if !demands.is_empty() {
                // A payload with nothing but parameters has no body.
                root["if"] = match parameters.is_empty() {
                    true => json!({"maxProperties": 0}),
                    false => json!({"propertyNames": {"enum": parameters}}),
                };
                root["else"] = demands.into();
            }
        }
        // A form's files are not as the description has them.
        Some((body, (field, Some(shape)))) if !body.encoding.fields.is_empty() => {
            let mut schema = object(&mut converter, shape);
            schema.insert("type".into(), "object".into());
            add(BODY, field, schema.into());
        }
        Some((_, (field, _))) => add(BODY, field, converter.convert(&field.schema)),
        None => {}
    }
    root["properties"] = properties.into();
    if !required.is_empty() {
        root["required"] = required.into();
    }
    converter.finish(root)
}

pub fn output(resolver: &Resolver, schema: Value) -> Value {
    let mut converter = Converter::new(resolver, Side::Response);
    // Clients look for the type at the top.
    let root = converter.convert(&resolver.resolve(schema).unwrap_or_default());
    converter.finish(root)
}

fn object(converter: &mut Converter, shape: &Shape) -> Map<String, Value> {
    let mut schema = Map::new();
    if !shape.properties.is_empty() {
        let properties =
            shape.properties.iter().map(|(name, schema)| (name.clone(), converter.convert(schema)));
        schema.insert("properties".into(), properties.collect());
    }
    if !shape.required.is_empty() {
        schema.insert("required".into(), shape.required.iter().map(String::as_str).collect());
    }
    schema.extend(
        shape.additional.as_ref().map(|other| ("additionalProperties".into(), converter.convert(other))),
    );
    let mut lists = Vec::from_iter(shape.alternatives.iter().map(|alternatives| {
        let open = alternatives.iter().map(|alternative| {
            // An alternative does not know the parameters that stand beside its properties.
            let mut schema = object(converter, alternative);
            schema.shift_remove("additionalProperties");
            Value::from(schema)
        });
        Value::from_iter(open)
    }));
    match lists.len() {
        0 => None,
        1 => schema.insert("anyOf".into(), lists.remove(0)),
        _ => schema.insert("allOf".into(), lists.into_iter().map(|list| json!({"anyOf": list})).collect()),
    };
    schema
}
