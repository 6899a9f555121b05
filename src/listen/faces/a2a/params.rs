//! A request's parameters, read as Protobuf's JSON mapping says: a name may be in snake case, a number may be a
//! string, and `null` or an empty string means that there is none.

use std::time::SystemTime;

use serde_json::{Map, Value};

use super::error::{A2aError, A2aResult, Kind};

#[derive(Clone, Debug, Default)]
pub struct Params {
    /// Of this object in the request, for errors. Unless it is empty, it ends with a dot.
    path: String,
    members: Map<String, Value>,
}

impl Params {
    pub fn new(path: &str, value: Value) -> A2aResult<Self> {
        let members = match value {
            Value::Null => Map::new(),
            Value::Object(members) => members,
            _ if path.is_empty() => {
                return Err(Kind::InvalidParams.because("the parameters must be an object"));
            }
            _ => return Err(Kind::InvalidParams.because(format!("`{path}` must be an object"))),
        };
        let members = members.into_iter().filter(|(_, value)| !value.is_null());
        let path = if path.is_empty() { String::new() } else { format!("{path}.") };
        Ok(Self { path, members: members.map(|(name, value)| (camel_case(name), value)).collect() })
    }

    pub fn invalid(&self, name: &str, expected: &str) -> A2aError {
        Kind::InvalidParams.because(format!("`{}{name}` must be {expected}", self.path))
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.members.get(name)
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.members.insert(name.to_owned(), value.into());
    }

    pub fn take(&mut self, name: &str) -> Option<Value> {
        self.members.shift_remove(name)
    }

    pub fn rename(&mut self, old: &str, new: &str) {
        if let Some(value) = self.take(old) {
            self.set(new, value);
        }
    }

    pub fn into_value(self) -> Value {
        self.members.into()
    }

    /// An empty one if there is none.
    pub fn object(&self, name: &str) -> A2aResult<Self> {
        Self::new(&format!("{}{name}", self.path), self.get(name).cloned().unwrap_or_default())
    }

    pub fn text(&self, name: &str) -> A2aResult<Option<&str>> {
        let text = self.get(name).map(|value| value.as_str().ok_or_else(|| self.invalid(name, "a string")));
        Ok(text.transpose()?.filter(|text| !text.is_empty()))
    }

    pub fn required(&self, name: &str) -> A2aResult<&str> {
        self.text(name)?.ok_or_else(|| self.invalid(name, "given"))
    }

    pub fn count(&self, name: &str) -> A2aResult<Option<usize>> {
        let read = |value: &Value| value.as_u64().or_else(|| value.as_str()?.parse().ok());
        let count = |value| read(value).ok_or_else(|| self.invalid(name, "a whole number, 0 or more"));
        self.get(name).map(|value| count(value).map(|count| count as usize)).transpose()
    }

    pub fn flag(&self, name: &str) -> A2aResult<bool> {
        let read =
            |value: &Value| value.as_bool().or_else(|| value.as_str()?.to_ascii_lowercase().parse().ok());
        self.get(name)
            .map_or(Ok(false), |value| read(value).ok_or_else(|| self.invalid(name, "true or false")))
    }

    /// In milliseconds since 1970.
    pub fn time(&self, name: &str) -> A2aResult<Option<i64>> {
        let read = |text| humantime::parse_rfc3339(text).ok()?.duration_since(SystemTime::UNIX_EPOCH).ok();
        let time = |text| {
            read(text).ok_or_else(|| self.invalid(name, "a time in UTC, such as 2026-03-01T08:30:00Z"))
        };
        self.text(name)?.map(|text| time(text).map(crate::delivery::millis)).transpose()
    }
}

fn camel_case(name: String) -> String {
    if !name.contains('_') {
        return name;
    }
    let mut words = name.split('_');
    let first = words.next().unwrap_or_default().to_owned();
    words.fold(first, |mut camel, word| {
        let mut letters = word.chars();
        camel.extend(letters.next().map(|initial| initial.to_ascii_uppercase()));
        camel + letters.as_str()
    })
}
