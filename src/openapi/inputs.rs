//! Reads an operation's parameters and body as the fields of one flat payload.

use serde_json::{Map, Value, json};

use super::body::{self, BodyEncoding, FormField, Format};
use super::document::{Resolver, Version, items, members, text_of};
use super::read_back::ValueType;
use super::request::{BODY, Body, Layout, Location, Parameter};
use super::reserved::Reserved;
use super::shape::Shape;
use super::style::{Kind, Style};
use super::{Result, path};
use crate::config::Template;
use crate::error::quoted;

/// A field of the payload. Its schema is as the description has it.
pub struct Field {
    pub schema: Value,
    pub description: Option<String>,
    pub is_required: bool,
}

/// A body, with its shape if it is an object.
pub type BodyField = (Field, Option<Shape>);

pub struct Inputs {
    pub layout: Layout,
    /// One for each of the layout's parameters.
    pub parameters: Vec<Field>,
    pub body: Option<BodyField>,
}

/// An operation, with the item of `paths` that it is in.
pub struct Source<'a> {
    pub resolver: &'a Resolver<'a>,
    pub reserved: &'a Reserved,
    pub route: &'a Template,
    pub item: &'a Value,
    pub operation: &'a Value,
}

impl Source<'_> {
    pub fn inputs(&self) -> Result<Inputs> {
        let declared = self.declared_parameters()?;
        if self.route.target.split_once('?').is_some_and(|(_, query)| query.contains('{')) {
            return Err("its path has a field after a `?`".into());
        }
        let (in_path, path_end) = path::split(self.route.path());
        let (mut parameters, mut path) = (Vec::<(Parameter, Field)>::new(), Vec::new());
        for (before, name) in in_path {
            let parameter = self.path_parameter(&name, &declared)?;
            let known = parameters.iter().position(|(known, _)| known.name == parameter.0.name);
            path.push((before.to_owned(), known.unwrap_or(parameters.len())));
            parameters.extend(known.is_none().then_some(parameter));
        }
        for parameter in &declared {
            if let Some((name, location)) = self.location(parameter)? {
                parameters.push(self.parameter(name, location, parameter)?);
            }
        }
        let (mut parameters, fields): (Vec<_>, Vec<_>) = parameters.into_iter().unzip();
        let (body, body_field) = self.body(&declared, &parameters)?.unzip();
        rename_clashing(&mut parameters, body.as_ref().is_some_and(|body| !body.is_flat));
        let layout = Layout { parameters, path, path_end: path_end.to_owned(), body };
        Ok(Inputs { layout, parameters: fields, body: body_field })
    }

    /// The schema of its reply, if it has only one, and that is JSON.
    pub fn output(&self) -> Option<Value> {
        let successes = members(&self.operation["responses"]).filter(|(status, _)| status.starts_with('2'));
        let [(_, response)] = Vec::from_iter(successes)[..] else { return None };
        let response = self.resolver.resolve(response.clone()).ok()?;
        let mut as_json =
            members(&response["content"]).filter(|(kind, _)| Format::of(kind, false).0 == Format::Json);
        let schema = &as_json.next().map_or(&response, |(_, media)| media)["schema"];
        (members(schema).next().is_some() && schema["type"] != "file").then(|| schema.clone())
    }

    fn is_swagger(&self) -> bool {
        self.resolver.document.version == Version::Swagger2
    }

    /// The operation's own replace those of its path.
    fn declared_parameters(&self) -> Result<Vec<Value>> {
        let mut declared = indexmap::IndexMap::new();
        for parameter in items(&self.item["parameters"]).chain(items(&self.operation["parameters"])) {
            let parameter = self.resolver.resolve(parameter.clone())?;
            let (Some(name), Some(location)) = (text_of(&parameter["name"]), text_of(&parameter["in"]))
            else {
                return Err("a parameter has no `name` or no `in`".into());
            };
            declared
                .insert((if location == "header" { name.to_lowercase() } else { name }, location), parameter);
        }
        Ok(declared.into_values().collect())
    }

    fn path_parameter(&self, written: &str, declared: &[Value]) -> Result<(Parameter, Field)> {
        // `{path+}` and its like take several segments.
        let name = written.trim_matches(['+', '*']);
        let undeclared = json!({"schema": {"type": ["string", "number"]}});
        let is_named = |parameter: &&Value| {
            parameter["in"] == "path"
                && text_of(&parameter["name"]).is_some_and(|own| own == name || own == written)
        };
        let parameter = declared.iter().find(is_named).unwrap_or(&undeclared);
        let is_multi_segment = name != written
            || parameter["x-multi-segment"] == true
            || parameter["allowReserved"] == true
            || parameter.get("schema").unwrap_or(parameter)["format"] == "path";
        self.parameter(name.to_owned(), Location::Path { is_multi_segment }, parameter)
    }

    /// `None` for a parameter that is read elsewhere, or that no payload may set.
    fn location(&self, parameter: &Value) -> Result<Option<(String, Location)>> {
        let name = text_of(&parameter["name"]).unwrap_or_default();
        let location = match parameter["in"].as_str().unwrap_or_default() {
            "query" if !self.reserved.has_field(&name) => Location::Query,
            "header" if !self.reserved.has_header(&name) => {
                Location::Header(name.parse().map_err(|_| format!("{} is no header's name", quoted(&name)))?)
            }
            "query" | "header" | "cookie" | "path" | "body" | "formData" => return Ok(None),
            other => {
                return Err(format!(
                    "the parameter {} is in {}, which is not supported",
                    quoted(&name),
                    quoted(other)
                ));
            }
        };
        Ok(Some((name, location)))
    }

    fn parameter(&self, name: String, location: Location, parameter: &Value) -> Result<(Parameter, Field)> {
        let content = members(&parameter["content"]).next();
        let style = match content {
            Some((kind, _)) if Format::of(kind, false).0 == Format::Json => {
                Style { kind: Kind::Json, explode: false }
            }
            _ if self.is_swagger() => Style::of_swagger(parameter),
            _ => Style::of(parameter, location == Location::Query)?,
        };
        // In Swagger, a parameter is its own schema.
        let schema = content.map_or(parameter, |(_, media)| media).get("schema").unwrap_or(parameter);
        let mut field = field(parameter, schema.clone());
        field.is_required |= matches!(location, Location::Path { .. });
        let value_type = ValueType::of(self.resolver, schema);
        Ok((Parameter { field: name.clone(), name, location, style, value_type }, field))
    }

    fn body(&self, declared: &[Value], parameters: &[Parameter]) -> Result<Option<(Body, BodyField)>> {
        let body = match self.operation.get("requestBody") {
            Some(body) => self.resolver.resolve(body.clone())?,
            None => self.swagger_body(declared),
        };
        let choices = members(&body["content"]).map(|(kind, media)| {
            (
                Format::of(kind, !kind.contains("json") && body::is_file(self.resolver, &media["schema"])),
                media,
            )
        });
        // Of `application/json` and its variants, the plain one.
        let Some(((format, content_type), media)) =
            choices.min_by_key(|((format, kind), _)| (*format, kind.len()))
        else {
            return Ok(None);
        };
        let schema = match format {
            Format::Text if media["schema"]["type"] != "string" => {
                json!({"type": "string", "contentMediaType": content_type})
            }
            Format::Bytes => body::base64_schema(),
            _ => media["schema"].clone(),
        };
        self.resolver.check_references(&schema)?;
        let mut shape = Shape::of(self.resolver, &schema);
        let mut fields = Vec::new();
        if matches!(format, Format::Form | Format::Multipart) {
            if shape.is_none() && members(&schema).next().is_some() {
                return Err("its body is a form, and the form's schema is no object".into());
            }
            fields = self.form_fields(shape.get_or_insert_default(), &media["encoding"], format)?;
        }
        let clashes = |shape: &Shape| {
            parameters.iter().any(|Parameter { name, .. }| {
                shape.properties.contains_key(name) || shape.required.contains(name)
            })
        };
        let content_type =
            content_type.parse().map_err(|_| format!("{} is no media type", quoted(content_type)))?;
        let field = field(&body, schema);
        let body = Body {
            encoding: BodyEncoding { format, content_type, fields },
            is_flat: shape.as_ref().is_some_and(|shape| !clashes(shape)),
            is_required: field.is_required,
        };
        Ok(Some((body, (field, shape))))
    }

    /// Also gives each file in `shape` the schema that it has in a payload.
    fn form_fields(&self, shape: &mut Shape, encodings: &Value, format: Format) -> Result<Vec<FormField>> {
        let mut fields = Vec::new();
        for (name, schema) in &mut shape.properties {
            let encoding = &encodings[name];
            let is_file = format == Format::Multipart && body::is_file(self.resolver, schema);
            if is_file {
                *schema = file_field_schema(&self.resolver.resolve(schema.take())?);
            }
            let has_style = encoding.get("style").or(encoding.get("explode")).is_some();
            let style = match self.is_swagger() {
                true => Some(Style::of_swagger(encoding)),
                false => has_style.then(|| Style::of(encoding, true)).transpose()?,
            };
            let content_type = encoding["contentType"].as_str().and_then(|kinds| kinds.split(',').next());
            let content_type =
                content_type.filter(|kind| !kind.contains('*')).map(|kind| kind.trim().to_owned());
            fields.push(FormField { name: name.clone(), style, content_type, is_file });
        }
        // The alternatives would ask for a file's bytes.
        for alternative in shape.alternatives.iter_mut().flatten() {
            alternative
                .properties
                .retain(|name, _| !fields.iter().any(|field| field.is_file && field.name == *name));
        }
        Ok(fields)
    }

    /// Swagger's `body` or `formData` parameters, as a `requestBody`.
    fn swagger_body(&self, declared: &[Value]) -> Value {
        let consumes = || {
            let list =
                self.operation.get("consumes").cloned().or_else(|| self.resolver.document.get("/consumes"));
            Vec::from_iter(items(&list.unwrap_or_default()).filter_map(text_of))
        };
        if let Some(body) = declared.iter().find(|parameter| parameter["in"] == "body") {
            let mut kinds = consumes();
            kinds.extend(kinds.is_empty().then(|| "*/*".to_owned()));
            let content =
                Map::from_iter(kinds.into_iter().map(|kind| (kind, json!({"schema": body["schema"]}))));
            return json!({"required": body["required"], "description": body["description"], "content": content});
        }
        let in_form = declared.iter().filter(|parameter| parameter["in"] == "formData");
        let properties =
            Map::from_iter(in_form.filter_map(|field| Some((text_of(&field["name"])?, field.clone()))));
        if properties.is_empty() {
            return Value::Null;
        }
        let required = Vec::from_iter(properties.keys().filter(|name| properties[*name]["required"] == true));
        let best = consumes()
            .iter()
            .map(|kind| Format::of(kind, false).0)
            .filter(|format| *format != Format::Json)
            .min();
        let is_multipart = best == Some(Format::Multipart)
            || properties.values().any(|field| body::is_file(self.resolver, field));
        let kind = if is_multipart { "multipart/form-data" } else { "application/x-www-form-urlencoded" };
        let schema = json!({"type": "object", "properties": properties, "required": required});
        json!({"required": !required.is_empty(), "content": {kind: {"schema": schema, "encoding": properties}}})
    }
}

fn field(owner: &Value, schema: Value) -> Field {
    Field { schema, description: text_of(&owner["description"]), is_required: owner["required"] == true }
}

fn file_field_schema(declared: &Value) -> Value {
    let choices = || items(&declared["anyOf"]).chain(items(&declared["oneOf"])).chain([declared]);
    let mut schema = match choices().any(|choice| choice.get("items").is_some()) {
        true => json!({"type": "array", "items": body::file_schema()}),
        false => body::file_schema(),
    };
    schema["description"] = declared["description"].clone();
    schema["nullable"] =
        choices().any(|choice| choice["type"] == "null" || choice["nullable"] == true).into();
    schema
}

/// Of two parameters with one name, the later becomes `query_NAME` or `header_NAME`.
fn rename_clashing(parameters: &mut [Parameter], has_nested_body: bool) {
    let mut taken = foldhash::HashSet::from_iter(has_nested_body.then(|| BODY.to_owned()));
    for parameter in parameters {
        let place = match parameter.location {
            Location::Path { .. } => "path",
            Location::Query => "query",
            Location::Header(_) => "header",
        };
        while !taken.insert(parameter.field.clone()) {
            parameter.field = format!("{place}_{}", parameter.field);
        }
    }
}
