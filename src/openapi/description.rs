//! A description's operations, each with its name, its route and, if it can be used, its skill.

use std::sync::{Arc, OnceLock};

use http::{HeaderMap, Method};
use serde_json::Value;

use super::document::{Document, Resolver, items, members, text_of};
use super::inputs::Source;
use super::names::{self, Labels};
use super::request::{Fault, Layout, Location, Request};
use super::reserved::{Reserved, field_name};
use super::servers::Servers;
use super::{Result, Text, path, payload_schema, read_back};
use crate::config::{BasePath, Operations, Table, Template, TemplateSegment};
use crate::envelope::json::RawObject;
use crate::error::{Error, quoted};
use crate::payload::PayloadError;
use crate::skills::{Schema, Skill};
use crate::transport::Head;

const METHODS: [&str; 9] = ["get", "put", "post", "delete", "options", "head", "patch", "trace", "query"];

/// All that reading a description gives.
pub struct Loaded {
    pub description: Description,
    /// What the description says of the agent.
    pub summary: Option<String>,
    pub skills: Vec<Skill>,
    pub left_out: Vec<LeftOut>,
    /// The entries of `include` and `exclude` that stand for no operation.
    pub unused_patterns: Vec<String>,
}

/// An operation that cannot be used.
pub struct LeftOut {
    /// Its method and path.
    pub operation: String,
    pub cause: String,
}

pub struct Description {
    shared: Arc<Shared>,
    operations: Table<String, Operation>,
}

/// What an operation's schemas are made from.
struct Shared {
    document: Document,
    reserved: Reserved,
}

pub struct Operation {
    pub name: String,
    /// With its server's base path, and without that of `app.url`.
    pub route: Arc<Template>,
    /// Whether `app.operations` lets it count.
    pub is_chosen: bool,
    /// Its path without a base path, and the base paths that it might also be served under.
    path: String,
    other_bases: Vec<String>,
    /// `None` unless it is a skill.
    layout: Option<Layout>,
    /// The operations that some values of its path parameters would lead to.
    shadows: OnceLock<Vec<usize>>,
}

/// An operation before it has its name.
struct Found {
    labels: Labels,
    operation: Operation,
    skill: Result<Skill>,
}

impl Description {
    /// `location` is its path on the agent, or `/` for a file.
    pub fn parse(text: Text, location: &str, choice: &Operations) -> Result<Loaded> {
        let document = Document::parse(text)?;
        let servers = Servers::new(&document, location, choice.base_path.as_deref())?;
        let info = document.get("/info").unwrap_or_default();
        let shared = Arc::new(Shared { reserved: Reserved::new(&document), document });
        let (found, mut left_out) = find_operations(&shared, &servers, &choice.app_base);

        let names = names::assign(found.iter().map(|found| &found.labels));
        let is_used =
            |pattern: &str| found.iter().zip(&names).any(|(found, name)| found.labels.fit(name, pattern));
        let patterns = choice.include.iter().flatten().chain(&choice.exclude);
        let unused_patterns = patterns.filter(|pattern| !is_used(pattern)).cloned().collect();
        let (mut operations, mut skills) = (Table::default(), Vec::new());
        for (Found { labels, mut operation, skill }, name) in found.into_iter().zip(names) {
            let is_among = |patterns: &[String]| patterns.iter().any(|pattern| labels.fit(&name, pattern));
            operation.is_chosen =
                choice.include.as_deref().is_none_or(is_among) && !is_among(&choice.exclude);
            match skill {
                _ if !operation.is_chosen => operation.layout = None,
                Ok(skill) => skills.push(Skill { name: name.clone(), tags: labels.tags, ..skill }),
                Err(cause) => left_out.push(LeftOut { operation: labels.request, cause }),
            }
            operations.insert(name.clone(), Operation { name, ..operation });
        }
        let summary = prose(&info, ["summary", "description"]).or_else(|| prose(&info, ["title"]));
        Ok(Loaded { description: Self { shared, operations }, summary, skills, left_out, unused_patterns })
    }

    pub fn get(&self, name: &str) -> Option<&Operation> {
        self.operations.get(name)
    }

    pub fn operations(&self) -> impl Iterator<Item = &Operation> {
        self.operations.values()
    }

    /// The request for `payload`, which is JSON. `limit` bounds the size of its body.
    pub fn request(&self, operation: &Operation, payload: &[u8], limit: usize) -> Result<Request, Error> {
        self.build(operation, payload, limit).map_err(|Fault { path, cause }| {
            let error = path.iter().rfold(PayloadError::new(cause), PayloadError::within);
            error.into_error(format_args!("the payload does not fit {}", quoted(&operation.name)), None)
        })
    }

    fn build(&self, operation: &Operation, payload: &[u8], limit: usize) -> Result<Request, Fault> {
        let layout = operation.layout.as_ref().ok_or_else(|| "the operation is no skill".to_owned())?;
        let request =
            layout.request(&operation.route, &RawObject::parse(payload)?, &self.shared.reserved, limit)?;
        let Some((_, last)) = layout.path.last() else { return Ok(request) };
        let shadows = operation.shadows.get_or_init(|| {
            let is_multi_segment = layout.segments_after_multi_segment().is_some();
            let may_shadow = |at: &usize| {
                path::may_shadow(&self.operations[*at].route, &operation.route, is_multi_segment)
            };
            (0..self.operations.len()).filter(may_shadow).collect()
        });
        match shadows.iter().any(|at| path::fits(&self.operations[*at].route, request.target.path())) {
            true => {
                Err(Fault::at(&layout.parameters[*last].field, "it makes the path that of another operation"))
            }
            false => Ok(request),
        }
    }
}

impl Operation {
    pub fn is_skill(&self) -> bool {
        self.layout.is_some()
    }

    /// Whether the agent could take one of `headers` for a parameter.
    pub fn has_parameter_among(&self, headers: &HeaderMap) -> bool {
        let mut parameters = self.layout.iter().flat_map(|layout| &layout.parameters);
        parameters.any(|parameter| {
            matches!(parameter.location, Location::Header(_))
                && headers.keys().any(|name| field_name(name.as_str()) == field_name(&parameter.name))
        })
    }

    /// The payload that would make this request, whose `body` is JSON or empty. `None` if that is not certain.
    pub fn payload_of(&self, head: &Head, body: &[u8]) -> Option<Vec<u8>> {
        read_back::payload(self.layout.as_ref()?, &self.route, head, body)
    }

    /// Other routes that may reach the same handler: under each of its base paths, and with several segments for a
    /// parameter. A description need not declare that, so it is assumed of the last.
    pub fn other_routes(&self, app_base: &BasePath) -> impl Iterator<Item = Template> {
        let rebased = self
            .other_bases
            .iter()
            .filter_map(|base| path::template(&self.route.method, base, &self.path).ok())
            .map(|route| app_base.strip_from_route(route));
        let routes = rebased.chain([Template::clone(&self.route)]);
        let declared = self.layout.as_ref().and_then(Layout::segments_after_multi_segment);
        routes.map(move |mut route| {
            let is_field = |segment: &TemplateSegment| matches!(segment, TemplateSegment::Field { .. });
            if let Some(rest) = declared.or_else(|| route.segments.iter().rev().position(is_field)) {
                route.segments.truncate(route.segments.len().saturating_sub(rest));
                if let Some(TemplateSegment::Field { after, .. }) = route.segments.last_mut() {
                    after.clear();
                }
                route.is_prefix = true;
            }
            route
        })
    }
}

fn find_operations(
    shared: &Arc<Shared>,
    servers: &Servers,
    app_base: &BasePath,
) -> (Vec<Found>, Vec<LeftOut>) {
    let (resolver, mut found, mut left_out) = (Resolver::new(&shared.document), Vec::new(), Vec::new());
    for (path, pointer) in shared.document.paths().filter(|(path, _)| !path.starts_with("x-")) {
        let item = shared
            .document
            .get(pointer)
            .ok_or_else(|| "it nests too deeply, or has a number out of range".to_owned());
        let item = match item.and_then(|item| resolver.resolve(item)) {
            Ok(item) => item,
            Err(cause) => {
                left_out.push(LeftOut { operation: format!("* {path}"), cause });
                continue;
            }
        };
        for (key, operation) in members(&item).filter(|(key, _)| METHODS.contains(&&*key.to_lowercase())) {
            let Ok(method) = key.to_uppercase().parse::<Method>() else { continue };
            let (request, mut bases) = (format!("{method} {path}"), servers.base_paths(&item, operation));
            let route = match path::template(&method, &bases.remove(0), &path) {
                Ok(route) => Arc::new(app_base.strip_from_route(route)),
                Err(cause) => {
                    left_out.push(LeftOut { operation: request, cause });
                    continue;
                }
            };
            let source = Source {
                resolver: &resolver,
                reserved: &shared.reserved,
                route: &route,
                item: &item,
                operation,
            };
            let layout = servers.check_host(&item, operation).and_then(|()| layout(&source));
            let place = Place {
                shared: shared.clone(),
                route: route.clone(),
                pointer: pointer.into(),
                key: key.clone(),
            };
            let skill = layout.as_ref().map(|_| skill(&source, place)).map_err(Clone::clone);
            let tags = items(&operation["tags"]).filter_map(text_of).collect();
            let labels = Labels { id: text_of(&operation["operationId"]), request, tags };
            let operation = Operation {
                name: String::new(),
                route,
                is_chosen: true,
                path: path.clone(),
                other_bases: bases,
                layout: layout.ok(),
                shadows: OnceLock::new(),
            };
            found.push(Found { labels, operation, skill });
        }
    }
    (found, left_out)
}

fn layout(source: &Source) -> Result<Layout> {
    match source.route.method {
        Method::HEAD => return Err("a response to HEAD has no body to reply with".into()),
        Method::TRACE => return Err("a response to TRACE would show the request's credentials".into()),
        _ if !source.operation.is_object() || source.operation.get("$ref").is_some() => {
            return Err("it is not an operation's own object".into());
        }
        _ => {}
    }
    let inputs = source.inputs()?;
    inputs.parameters.iter().try_for_each(|field| source.resolver.check_references(&field.schema))?;
    Ok(inputs.layout)
}

fn skill(source: &Source, place: Place) -> Skill {
    let (method, place) = (&source.route.method, Arc::new(place));
    let on_demand = |render: fn(&Source) -> Option<Value>| {
        let place = place.clone();
        Schema::on_demand(move || place.render(render).unwrap_or(Value::Bool(true)))
    };
    let prose = prose(source.operation, ["description"])
        .filter(|_| is_summary_only_a_name(source.operation))
        .or_else(|| prose(source.operation, ["summary", "description"]))
        .or_else(|| prose(source.item, ["summary", "description"]));
    let warning = if source.operation["deprecated"] == true { "Deprecated. " } else { "" };
    let is_safe = method.is_safe() || method == "QUERY";
    Skill {
        description: format!("{warning}{}", prose.unwrap_or_default()),
        input_schema: on_demand(|source| {
            Some(payload_schema::input(source.resolver, &source.inputs().ok()?))
        }),
        output_schema: source
            .output()
            .map(|_| on_demand(|source| Some(payload_schema::output(source.resolver, source.output()?)))),
        read_only: is_safe,
        idempotent: is_safe || method.is_idempotent(),
        ..Skill::default()
    }
}

/// FastAPI makes a summary and an id of the handler's name, and lists show only a description's first paragraph.
fn is_summary_only_a_name(operation: &Value) -> bool {
    let words = |key: &str| {
        format!("{}_", operation[key].as_str().unwrap_or_default().to_lowercase().replace(' ', "_"))
    };
    words("operationId").starts_with(&words("summary"))
}

/// Where an operation is in its document, so that it can be read again.
struct Place {
    shared: Arc<Shared>,
    route: Arc<Template>,
    pointer: String,
    key: String,
}

impl Place {
    fn render(&self, render: fn(&Source) -> Option<Value>) -> Option<Value> {
        let Shared { document, reserved } = &*self.shared;
        let resolver = Resolver::new(document);
        let item = resolver.resolve(document.get(&self.pointer)?).ok()?;
        render(&Source {
            resolver: &resolver,
            reserved,
            route: &self.route,
            item: &item,
            operation: &item[&self.key],
        })
    }
}

/// The texts under `keys`, as paragraphs.
fn prose<const N: usize>(owner: &Value, keys: [&str; N]) -> Option<String> {
    let mut texts = Vec::from_iter(
        keys.iter().filter_map(|key| owner[key].as_str()).map(str::trim).filter(|text| !text.is_empty()),
    );
    texts.dedup();
    (!texts.is_empty()).then(|| texts.join("\n\n"))
}
