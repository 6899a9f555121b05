//! The base path of an operation. A description never chooses the host: every request goes to the agent.

use serde_json::Value;
use url::Url;

use super::Result;
use super::document::{Document, Version, items, members, text_of};
use crate::error::quoted;

/// Stands for the agent, in a server's URL that is relative.
const OWN_HOST: &str = "agent.invalid";

pub struct Servers {
    /// Where the description was found.
    location: Url,
    /// Those of the whole description.
    urls: Vec<Url>,
    /// `app.operations.base_path`.
    configured: Option<String>,
}

impl Servers {
    /// `location` is the description's path on the agent, or `/` for a file.
    pub fn new(document: &Document, location: &str, configured: Option<&str>) -> Result<Self> {
        let location =
            Url::parse(&format!("http://{OWN_HOST}{location}")).map_err(|error| error.to_string())?;
        let urls = match document.version {
            Version::Swagger2 => {
                let path = document.get("/basePath").as_ref().and_then(text_of).unwrap_or_default();
                Vec::from_iter(location.join(&format!("/{}", path.trim().trim_start_matches('/'))))
            }
            _ => urls(&location, &document.get("/servers").unwrap_or_default()),
        };
        Ok(Self { location, urls, configured: configured.map(|path| path.trim_end_matches('/').to_owned()) })
    }

    /// The base path that requests get, then the others under which the agent might serve the operation too.
    pub fn base_paths(&self, item: &Value, operation: &Value) -> Vec<String> {
        let own = self.own_urls(item, operation);
        let listed = own.iter().chain(&self.urls).map(|url| url.path().trim_end_matches('/'));
        let mut paths = Vec::new();
        for path in self.configured.as_deref().into_iter().chain(listed).chain([""]) {
            if !paths.iter().any(|known| known == path) {
                paths.push(path.to_owned());
            }
        }
        paths
    }

    /// Fails if the operation is served only by other hosts than the rest of the description.
    pub fn check_host(&self, item: &Value, operation: &Value) -> Result<()> {
        let is_same = |a: &Url, b: &Url| a.host() == b.host() || a.host_str() == Some(OWN_HOST);
        let is_other = |own: &Url| !self.urls.iter().any(|url| is_same(own, url) || is_same(url, own));
        let own = self.own_urls(item, operation);
        match own.first().filter(|_| !self.urls.is_empty() && own.iter().all(is_other)) {
            Some(url) => {
                Err(format!("another host serves it, {}", quoted(url.host_str().unwrap_or_default())))
            }
            None => Ok(()),
        }
    }

    fn own_urls(&self, item: &Value, operation: &Value) -> Vec<Url> {
        let lists = [operation, item].into_iter().map(|level| urls(&self.location, &level["servers"]));
        lists.into_iter().find(|urls| !urls.is_empty()).unwrap_or_default()
    }
}

fn urls(location: &Url, servers: &Value) -> Vec<Url> {
    let url = |server: &Value| {
        let mut text = server["url"].as_str()?.trim().to_owned();
        for (name, variable) in members(&server["variables"]) {
            text = text.replace(&format!("{{{name}}}"), &text_of(&variable["default"]).unwrap_or_default());
        }
        // `api.example.com/v1` and `localhost:8080` are meant as hosts, though by the letter they are not.
        let start = text.split('/').next().unwrap_or_default();
        if start.contains(['.', ':']) && !start.starts_with('.') && !text.contains("://") {
            text.insert_str(0, "//");
        }
        location.join(if text.is_empty() { "/" } else { &text }).ok()
    };
    items(servers).filter_map(url).collect()
}
