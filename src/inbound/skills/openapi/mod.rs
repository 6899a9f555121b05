//! The operations of `app.openapi` as skills: loading them, and admitting calls for them.

mod admission;
mod routes;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use http::header::ACCEPT;
use http::uri::PathAndQuery;
use http::{HeaderValue, Method};

use self::routes::Routes;
use super::{Offer, Source, actions};
use crate::config::{Config, OpenApi, Operations};
use crate::error::{Code, Error, Result, quoted};
use crate::inbound::Inbound;
use crate::inbound::app::AppClient;
use crate::openapi::{Description, LeftOut, Loaded, Text};
use crate::transport::Body;
use crate::transport::headers::content_length;

/// A greeting is sent again at each change of health. Callers learn of other idempotent actions from their responses.
const MAX_GREETED_NAMES: usize = 128 << 10;

pub struct Api {
    description: Description,
    routes: Routes,
    /// Of the description's text.
    pub digest: u64,
    /// What the operator should know: operations that are left out, and config that names no operation.
    pub problems: Vec<Problem>,
}

pub enum Problem {
    LeftOut(LeftOut),
    /// A key of the config, and what is wrong with it.
    Config(String, String),
}

/// Returns `previous` if the description is the same.
pub async fn load(
    inbound: &Inbound,
    config: &Arc<Config>,
    source: &OpenApi,
    previous: Option<Arc<Offer>>,
) -> Result<Arc<Offer>> {
    let offer = read(&*inbound.app(config)?, config, source, previous.clone()).await?;
    if let Some(api) = offer.api().filter(|_| previous.is_none_or(|previous| !Arc::ptr_eq(&previous, &offer)))
    {
        for problem in &api.problems {
            match problem {
                Problem::LeftOut(LeftOut { operation, cause }) => {
                    tracing::warn!(operation, cause, "an operation is left out")
                }
                Problem::Config(key, cause) => tracing::warn!(key, cause, "the config names no operation"),
            }
        }
        tracing::info!(openapi = %source, skills = offer.skills.len(), "read the OpenAPI description");
        let mut room = MAX_GREETED_NAMES;
        let names = offer.skills.iter().filter(|skill| skill.idempotent).map_while(|skill| {
            room = room.checked_sub(skill.name.len())?;
            Some(skill.name.clone())
        });
        inbound.health.set_idempotent(names.collect());
    }
    Ok(offer)
}

pub async fn read(
    app: &AppClient,
    config: &Arc<Config>,
    source: &OpenApi,
    previous: Option<Arc<Offer>>,
) -> Result<Arc<Offer>> {
    let fetched = match source {
        OpenApi::OnAgent(path) => fetch(app, path).await?,
        OpenApi::File(_) => Text::with_capacity(0),
    };
    let choice = Operations { app_base: app.config.url.base.clone(), ..app.config.operations.clone() };
    let (config, source) = (config.clone(), source.clone());
    let work = move || {
        let (text, location) = match &source {
            OpenApi::OnAgent(path) => (fetched, path.path()),
            OpenApi::File(file) => (read_file(file).map_err(|error| unreadable(&source, error))?, "/"),
        };
        let digest = text.digest();
        match previous.filter(|offer| offer.api().is_some_and(|api| api.digest == digest)) {
            Some(unchanged) => Ok(unchanged),
            None => {
                offer(&config, text, location, &choice, digest).map_err(|cause| unreadable(&source, cause))
            }
        }
    };
    // A large description would stall all calls.
    tokio::task::spawn_blocking(work).await.map_err(|error| Code::Overloaded.because(error))?
}

fn offer(
    config: &Config,
    text: Text,
    location: &str,
    choice: &Operations,
    digest: u64,
) -> Result<Arc<Offer>, String> {
    let Loaded { description, summary, skills, left_out, unused_patterns } =
        Description::parse(text, location, choice)?;
    let routes = Routes::new(config, &description, &choice.app_base);
    let unused = unused_patterns.iter().map(|pattern| {
        Problem::Config("app.operations".into(), format!("{} stands for no operation", quoted(pattern)))
    });
    let stray = routes
        .stray_rules
        .iter()
        .map(|name| Problem::Config(format!("actions.{name}"), routes::explain_stray(&description, name)));
    let problems = left_out.into_iter().map(Problem::LeftOut).chain(unused).chain(stray).collect();

    // An action with `http` of its own runs that request, even if an operation has its name.
    let is_own_skill = |name: &str| match config.actions.get(name) {
        Some(action) if action.http.is_some() => true,
        _ => description.get(name).is_none() && !routes.stray_rules.iter().any(|stray| stray == name),
    };
    let mut all = actions::skills(config);
    all.retain(|skill| is_own_skill(&skill.name));
    all.extend(skills.into_iter().filter(|skill| !is_own_skill(&skill.name)).map(|skill| {
        match config.actions.get(&skill.name) {
            Some(action) => actions::merge(action, skill),
            None => skill,
        }
    }));
    Ok(Offer::new(summary, all, Source::OpenApi(Box::new(Api { description, routes, digest, problems }))))
}

async fn fetch(app: &AppClient, path: &PathAndQuery) -> Result<Text> {
    let mut head = app.own_request(Method::GET, None, path.as_str())?;
    head.headers.insert(ACCEPT, HeaderValue::from_static("application/json, */*;q=0.9"));
    let mut response = app.send(head, Body::default()).await?;
    if !response.status().is_success() {
        return Err(unreadable(
            path,
            format!("there is no such file, and the agent answered {}", response.status()),
        ));
    }
    let mut text = Text::with_capacity(content_length(response.headers()).unwrap_or_default());
    while let Some(data) = response.body_mut().data().await {
        let data = data.map_err(|error| unreadable(path, &error.detail))?;
        text.push(&data).map_err(|cause| unreadable(path, cause))?;
    }
    Ok(text)
}

fn read_file(file: &Path) -> io::Result<Text> {
    let (mut file, mut chunk) = (File::open(file)?, vec![0; 64 << 10]);
    let mut text = Text::with_capacity(file.metadata()?.len());
    while let length @ 1.. = file.read(&mut chunk)? {
        text.push(&chunk[..length]).map_err(io::Error::other)?;
    }
    Ok(text)
}

fn unreadable(source: impl std::fmt::Display, cause: impl std::fmt::Display) -> Error {
    Code::AppUnreachable.because(format!("{source}: {cause}")).key("app.openapi")
}

impl Offer {
    pub fn api(&self) -> Option<&Api> {
        match &self.source {
            Source::OpenApi(api) => Some(api),
            _ => None,
        }
    }
}
