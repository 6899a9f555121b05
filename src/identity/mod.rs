//! This sidecar's certificate, where it comes from, and what a peer's certificate proves.

mod authority;
mod certificate;
mod credentials;
mod home;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use arc_swap::ArcSwap;

pub use self::authority::{Authority, write_new};
pub use self::certificate::Subject;
pub use self::credentials::{Credentials, Pem};
pub use self::home::Home;
use crate::config::{self, Config, DEFAULT_TRUST_DOMAIN};
use crate::envelope::{Agent, unix_time};

pub const LIFETIME: Duration = Duration::from_secs(72 * 3600);

pub struct Identity {
    pub agent: Agent,
    current: ArcSwap<Credentials>,
    /// The local mesh's authority, where no certificate files are given.
    local: Option<Authority>,
}

impl Identity {
    pub fn new(config: &Config) -> Result<Self> {
        let agent = config.agent.clone();
        let (credentials, local) = match &config.identity {
            Some(files) => (Self::read(&agent, files)?, None),
            None => {
                let authority = Home::open()?.authority()?;
                (issue(&agent, &authority)?, Some(authority))
            }
        };
        Ok(Self { agent, current: ArcSwap::from_pointee(credentials), local })
    }

    pub fn credentials(&self) -> Arc<Credentials> {
        self.current.load_full()
    }

    /// Reads and checks the certificate files.
    pub fn read(agent: &Agent, files: &config::Identity) -> Result<Credentials> {
        let read = |key: &str, path: &std::path::Path| {
            std::fs::read(path).with_context(|| format!("cannot read `identity.{key}`, {}", path.display()))
        };
        let pem = Pem {
            ca: read("ca", &files.ca)?,
            cert: read("cert", &files.cert)?,
            key: read("key", &files.key)?,
        };
        Credentials::new(agent, &files.trust_domain, pem)
            .with_context(|| format!("cannot use the certificate {}", files.cert.display()))
    }

    /// Puts other credentials in force. Open calls finish on their connections; new ones reconnect.
    pub fn replace(&self, credentials: Credentials) {
        if credentials.pem != self.current.load().pem {
            tracing::info!(expires = %credentials.subject.expiry(), "certificate loaded");
            self.current.swap(Arc::new(credentials)).supersede();
        }
    }

    /// Renews a certificate of the local mesh when it is due. It goes by the wall clock, which unlike a
    /// timer counts the time that a laptop slept.
    pub fn renew_if_due(&self) -> Result<()> {
        if let Some(authority) =
            self.local.as_ref().filter(|_| self.current.load().subject.is_due(unix_time()))
        {
            self.replace(issue(&self.agent, authority)?);
        }
        Ok(())
    }
}

fn issue(agent: &Agent, authority: &Authority) -> Result<Credentials> {
    Credentials::new(agent, DEFAULT_TRUST_DOMAIN, authority.issue(agent, DEFAULT_TRUST_DOMAIN, LIFETIME)?)
}
