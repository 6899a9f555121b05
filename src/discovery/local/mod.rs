//! The local mesh's entries: a file for each running sidecar, under `agents/NAME/` in the home folder.
//!
//! A sidecar holds a lock on its file. The kernel drops the lock when the process dies, however it dies,
//! so an entry needs no lease and no heartbeat.

mod subscriptions;

use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use self::subscriptions::Subscriptions;
use crate::config::Dial;
use crate::envelope::Agent;
use crate::identity::Home;

/// A running sidecar's addresses.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Entry {
    pub agent: Agent,
    pub inbound: Dial,
    pub outbound: SocketAddr,
    pub admin: SocketAddr,
    pub metrics: SocketAddr,
}

pub struct LocalMesh {
    agents: PathBuf,
    pub subscriptions: Subscriptions,
}

/// Removes the entry when dropped.
pub struct Membership {
    path: PathBuf,
    _lock: File,
}

impl LocalMesh {
    pub fn open() -> Result<Self> {
        let home = Home::open()?;
        Ok(Self {
            agents: home.path().join("agents"),
            subscriptions: Subscriptions::new(home.path().join("subscriptions")),
        })
    }

    pub fn join(&self, entry: &Entry) -> Result<Membership> {
        let folder = self.agents.join(entry.agent.name());
        let path = folder.join(format!("{:016x}.json", rand::random::<u64>()));
        let write = || -> Result<File> {
            fs::create_dir_all(&folder)?;
            // Locked and whole before it has its name, or a reader would take it for a dead sidecar's.
            let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
            draft.as_file().lock()?;
            draft.write_all(&serde_json::to_vec(entry)?)?;
            Ok(draft.persist(&path)?)
        };
        let lock = write().with_context(|| format!("cannot join the local mesh in {}", folder.display()))?;
        Ok(Membership { path, _lock: lock })
    }

    /// Every running sidecar.
    pub fn all(&self) -> Vec<Entry> {
        let names = fs::read_dir(&self.agents).into_iter().flatten().flatten();
        let agents = names.filter_map(|name| Agent::new(name.file_name().to_str()?, None).ok());
        agents.flat_map(|agent| self.entries(&agent)).collect()
    }

    /// The running sidecars of the versions that `agent` covers.
    pub fn entries(&self, agent: &Agent) -> Vec<Entry> {
        let files = fs::read_dir(self.agents.join(agent.name())).into_iter().flatten().flatten();
        files.filter_map(|file| read(&file.path())).filter(|entry| agent.covers(&entry.agent)).collect()
    }
}

fn read(path: &Path) -> Option<Entry> {
    let file =
        File::open(path).ok().filter(|_| path.extension().is_some_and(|extension| extension == "json"))?;
    if file.try_lock_shared().is_ok() {
        let _ = fs::remove_file(path);
        return None;
    }
    serde_json::from_reader(BufReader::new(file)).ok()
}

impl Drop for Membership {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
