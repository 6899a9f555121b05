//! Evaluates expressions over JSON. What is only passed on stays the bytes that it was.

use std::collections::HashMap;

use bytes::Bytes;
use cel::objects::Key;
use serde_json::Value as Json;

use super::failure::Failure;
use crate::config::{Cel, Expression, cel_context};
use crate::envelope::json::Object;

struct Variable {
    json: Bytes,
    /// Whether the context has it. Only an expression that is more than a path needs that.
    is_bound: bool,
    /// The members that were picked, as each item of a `for_each` asks for them again.
    picked: HashMap<Vec<String>, Option<Bytes>>,
}

pub struct Scope {
    variables: HashMap<String, Variable>,
    context: cel::Context<'static, 'static>,
}

impl Scope {
    pub fn new() -> Self {
        Self { variables: HashMap::new(), context: cel_context() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.variables.contains_key(name)
    }

    pub fn set(&mut self, name: &str, json: Bytes) {
        self.variables.insert(name.to_owned(), Variable { json, is_bound: false, picked: HashMap::new() });
    }

    /// Gives JSON of at most `limit` bytes.
    pub fn evaluate(&mut self, expression: &Expression, limit: usize) -> Result<Bytes, Failure> {
        let mut json = Vec::new();
        self.write(expression, &mut json, limit).map(|()| json.into())
    }

    fn write(&mut self, expression: &Expression, json: &mut Vec<u8>, limit: usize) -> Result<(), Failure> {
        match expression {
            Expression::Json(literal) => json.extend_from_slice(literal.as_bytes()),
            Expression::Cel(cel) => match cel.path.as_deref().and_then(|path| self.pick(path)) {
                Some(member) => json.extend_from_slice(&member),
                // Also for a path that leads nowhere, so that the cause is in CEL's words.
                None => {
                    serde_json::to_writer(&mut *json, &self.compute(cel)?).map_err(Failure::expression)?
                }
            },
            Expression::List(items) => {
                json.push(b'[');
                for (i, item) in items.iter().enumerate() {
                    json.extend((i > 0).then_some(b','));
                    self.write(item, json, limit)?;
                }
                json.push(b']');
            }
            Expression::Object(members) => {
                json.push(b'{');
                for (i, (key, value)) in members.iter().enumerate() {
                    json.extend((i > 0).then_some(b','));
                    serde_json::to_writer(&mut *json, key).map_err(Failure::expression)?;
                    json.push(b':');
                    self.write(value, json, limit)?;
                }
                json.push(b'}');
            }
        }
        if json.len() > limit { Err(Failure::too_large("its size")) } else { Ok(()) }
    }

    fn pick(&mut self, path: &[String]) -> Option<Bytes> {
        let (name, keys) = path.split_first()?;
        let Variable { json, picked, .. } = self.variables.get_mut(name)?;
        let member = |object: Bytes, key: &String| {
            let (_, value) = Object::parse(&object).ok()?.0.into_iter().find(|(name, _)| name == key)?;
            Some(object.slice_ref(value.get().as_bytes()))
        };
        picked.entry(keys.to_vec()).or_insert_with(|| keys.iter().try_fold(json.clone(), member)).clone()
    }

    fn compute(&mut self, cel: &Cel) -> Result<Json, Failure> {
        for name in &cel.variables {
            if let Some(variable) = self.variables.get_mut(name).filter(|variable| !variable.is_bound) {
                let json = serde_json::from_slice(&variable.json)
                    .map_err(|cause| Failure::expression(format!("`{name}` cannot be read: {cause}")))?;
                self.context.add_variable_from_value(name, from_json(json));
                variable.is_bound = true;
            }
        }
        to_json(&self.context.resolve(&cel.tree).map_err(Failure::expression)?)
    }
}

/// The library's own conversion makes every positive number a `uint`, to which `1` cannot be added.
fn from_json(json: Json) -> cel::Value {
    match json {
        Json::Null => cel::Value::Null,
        Json::Bool(flag) => cel::Value::Bool(flag),
        Json::Number(number) => (number.as_i64().map(cel::Value::Int))
            .or(number.as_u64().map(cel::Value::UInt))
            .unwrap_or(cel::Value::Float(number.as_f64().unwrap_or_default())),
        Json::String(text) => text.into(),
        Json::Array(items) => items.into_iter().map(from_json).collect::<Vec<_>>().into(),
        Json::Object(members) => {
            members.into_iter().map(|(key, value)| (key, from_json(value))).collect::<HashMap<_, _>>().into()
        }
    }
}

fn to_json(value: &cel::Value) -> Result<Json, Failure> {
    let name = |key: &Key| match key {
        Key::String(text) => text.to_string(),
        Key::Int(number) => number.to_string(),
        Key::Uint(number) => number.to_string(),
        Key::Bool(flag) => flag.to_string(),
    };
    Ok(match value {
        cel::Value::Null => Json::Null,
        cel::Value::Bool(flag) => (*flag).into(),
        cel::Value::Int(number) => (*number).into(),
        cel::Value::UInt(number) => (*number).into(),
        cel::Value::Float(number) if number.is_finite() => (*number).into(),
        cel::Value::String(text) => text.as_str().into(),
        cel::Value::List(items) => items.iter().map(to_json).collect::<Result<_, _>>()?,
        cel::Value::Map(map) => {
            // Sorted, or the same value would give other bytes each time.
            let mut members: Vec<_> = map.map.iter().map(|(key, value)| (name(key), value)).collect();
            members.sort_by(|a, b| a.0.cmp(&b.0));
            let member = |(key, value)| to_json(value).map(|value| (key, value));
            Json::Object(members.into_iter().map(member).collect::<Result<_, _>>()?)
        }
        other => return Err(Failure::expression(format!("JSON has no form for {other:?}"))),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn evaluate(expression: &str, input: &str) -> Result<Bytes, Failure> {
        let mut scope = Scope::new();
        scope.set("input", input.to_owned().into());
        scope.evaluate(&Expression::parse(&expression.into()).unwrap(), usize::MAX)
    }

    fn json() -> impl Strategy<Value = Json> {
        let scalar = prop_oneof![
            Just(Json::Null),
            any::<i64>().prop_map(Json::from),
            any::<u64>().prop_map(Json::from),
            any::<i16>().prop_map(|number| Json::from(f64::from(number) / 8.0)),
            ".{0,5}".prop_map(Json::from),
        ];
        scalar.prop_recursive(3, 20, 4, |inner| {
            let object = prop::collection::vec((".{0,3}", inner.clone()), 0..4).prop_map(Json::from_iter);
            prop_oneof![prop::collection::vec(inner, 0..4).prop_map(Json::from), object]
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_value_is_the_same_picked_or_computed(value in json()) {
            let input = serde_json::json!({"a": value}).to_string();
            prop_assert_eq!(evaluate("input.a", &input).unwrap(), value.to_string());
            let computed = evaluate("[input.a][0]", &input).unwrap();
            prop_assert_eq!(serde_json::from_slice::<Json>(&computed).unwrap(), value);
        }
    }
}
