//! A description's text, and the parts of it that `$ref`s name.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::{Result, Text};
use crate::config::Table;
use crate::envelope::json::RawObject;
use crate::error::quoted;

/// Of `$ref`s that name nothing but another `$ref`.
const MAX_CHAIN: usize = 32;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Version {
    Swagger2,
    OpenApi30,
    /// And later. Its schemas are JSON Schema 2020-12.
    OpenApi31,
}

pub struct Document {
    pub version: Version,
    text: Vec<u8>,
    /// Where each section, path and component is in `text`, by its JSON Pointer.
    index: Table<Box<str>, Range<usize>>,
}

impl Document {
    pub fn parse(text: Text) -> Result<Self> {
        let unknown = "it has no `openapi` or `swagger` key, so it is no OpenAPI description";
        let text = text.into_json()?;
        if !text.trim_ascii_start().starts_with(b"{") {
            return Err(unknown.into());
        }
        let mut document = Self { version: Version::Swagger2, text, index: Table::default() };
        document.index_members("", 0..document.text.len())?;
        let version = document.get("/openapi").or_else(|| document.get("/swagger")).ok_or(unknown)?;
        // In YAML it is often left unquoted, which makes it a number.
        let version = version.as_str().map_or_else(|| version.to_string(), |text| text.trim().to_owned());
        let mut numbers = version.split('.');
        document.version = match (numbers.next(), numbers.next()) {
            (Some("2"), _) => Version::Swagger2,
            (Some("3"), None | Some("0")) => Version::OpenApi30,
            (Some("3"), _) => Version::OpenApi31,
            _ => return Err(format!("its version is {}; write OpenAPI 3 or Swagger 2.0", quoted(&version))),
        };
        Ok(document)
    }

    fn index_members(&mut self, pointer: &str, range: Range<usize>) -> Result<()> {
        let object = RawObject::parse(&self.text[range]).map_err(|cause| {
            // The position is in the compact text, which the user has never seen.
            format!(
                "at {}: {}",
                quoted(&format!("#{pointer}")),
                cause.split(" at line ").next().unwrap_or("")
            )
        })?;
        let members = Vec::from_iter(object.0.iter().map(|(key, value)| {
            let start = value.get().as_ptr().addr() - self.text.as_ptr().addr();
            (child(pointer, key), start..start + value.get().len())
        }));
        for (member, range) in members {
            if is_collection(&member) && self.text[range.start] == b'{' {
                self.index_members(&member, range.clone())?;
            }
            self.index.insert(member.into(), range);
        }
        Ok(())
    }

    /// Each key of `paths`, with its pointer.
    pub fn paths(&self) -> impl Iterator<Item = (String, &str)> {
        let keys = self.index.keys().filter_map(|pointer| Some((pointer.strip_prefix("/paths/")?, pointer)));
        keys.map(|(key, pointer)| (key.replace("~1", "/").replace("~0", "~"), &**pointer))
    }

    pub fn get(&self, pointer: &str) -> Option<Value> {
        self.get_with_size(pointer).map(|(value, _)| value)
    }

    fn get_with_size(&self, pointer: &str) -> Option<(Value, usize)> {
        let mut ends = std::iter::once(pointer.len()).chain(pointer.rmatch_indices('/').map(|(at, _)| at));
        let (end, range) = ends.find_map(|end| Some((end, self.index.get(&pointer[..end])?)))?;
        // The index has all of its members, and it may be most of the document.
        if end < pointer.len() && is_collection(&pointer[..end]) {
            return None;
        }
        let mut value: Value = serde_json::from_slice(&self.text[range.clone()]).ok()?;
        let value = value.pointer_mut(&pointer[end..])?.take();
        let size = if end == pointer.len() { range.len() } else { value.to_string().len() };
        Some((value, size))
    }
}

/// Whether the index has each member of the object there.
fn is_collection(pointer: &str) -> bool {
    ["/components", "/paths", "/definitions", "/parameters", "/responses"].contains(&pointer)
        || pointer.strip_prefix("/components/").is_some_and(|kind| !kind.contains('/'))
}

fn child(pointer: &str, key: &str) -> String {
    format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1"))
}

/// Follows `$ref`s, and keeps what it has parsed for as long as it lives.
pub struct Resolver<'a> {
    pub document: &'a Document,
    targets: RefCell<HashMap<String, Target>>,
    /// The `$ref`s from which no broken one can be reached.
    sound: RefCell<HashSet<String>>,
}

#[derive(Clone)]
pub struct Target {
    pub value: Rc<Value>,
    /// Of its text.
    pub size: usize,
}

impl<'a> Resolver<'a> {
    pub fn new(document: &'a Document) -> Self {
        Self { document, targets: RefCell::default(), sound: RefCell::default() }
    }

    pub fn target(&self, reference: &str) -> Result<Target> {
        if let Some(target) = self.targets.borrow().get(reference) {
            return Ok(target.clone());
        }
        let pointer = reference.strip_prefix('#').ok_or_else(|| {
            format!("the `$ref` {} names another document; bundle them into one", quoted(reference))
        })?;
        let found = self.document.get_with_size(&percent_decode_str(pointer).decode_utf8_lossy());
        let (value, size) = found.ok_or_else(|| format!("the `$ref` {} names nothing", quoted(reference)))?;
        let target = Target { value: value.into(), size };
        self.targets.borrow_mut().insert(reference.to_owned(), target.clone());
        Ok(target)
    }

    /// What `value` stands for. Members beside a `$ref` replace those of its target.
    pub fn resolve(&self, mut value: Value) -> Result<Value> {
        for _ in 0..MAX_CHAIN {
            let Some(reference) = value["$ref"].as_str() else { return Ok(value) };
            let mut target = Value::clone(&self.target(reference)?.value);
            if let (Value::Object(target), Value::Object(own)) = (&mut target, value) {
                target.extend(own.into_iter().filter(|(key, _)| key != "$ref"));
            }
            value = target;
        }
        Err("its `$ref`s lead in a circle".into())
    }

    /// Fails if a `$ref` that cannot be followed can be reached from `schema`.
    pub fn check_references(&self, schema: &Value) -> Result<()> {
        let (mut pending, mut seen) = (Vec::new(), HashSet::default());
        collect_references(schema, &mut pending);
        while let Some(reference) = pending.pop() {
            if !self.sound.borrow().contains(&reference) && !seen.contains(&reference) {
                collect_references(&self.target(&reference)?.value, &mut pending);
                seen.insert(reference);
            }
        }
        self.sound.borrow_mut().extend(seen);
        Ok(())
    }
}

fn collect_references(value: &Value, found: &mut Vec<String>) {
    let is_data = |key: &str| {
        key.starts_with("x-") || ["example", "examples", "default", "enum", "const"].contains(&key)
    };
    match value {
        Value::Array(items) => items.iter().for_each(|item| collect_references(item, found)),
        Value::Object(members) => {
            found.extend(value["$ref"].as_str().map(Into::into));
            let schemas = members.iter().filter(|(key, _)| !is_data(key));
            schemas.for_each(|(_, member)| collect_references(member, found));
        }
        _ => {}
    }
}

/// The items of a list. Anything else has none.
pub fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// The members of an object. Anything else has none.
pub fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// A scalar as text, as YAML makes a number of an unquoted name such as `2024`.
pub fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}
