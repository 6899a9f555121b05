//! Remembers the admin ports of an agent's sidecars in the local mesh, so that an open page resumes after a restart.
//!
//! Each port is an empty file in the home folder, whose time is that of its last use. A port that cannot be
//! remembered is no reason to fail.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::SystemTime;

use crate::config::Config;
use crate::identity::Home;

/// The most ports that are remembered for one version of an agent.
const MAX_PORTS: usize = 64;

/// `None` if the config fixes the port, or the sidecar is in no local mesh.
fn folder(config: &Config) -> Option<PathBuf> {
    if config.identity.is_some() || config.listen.admin.is_some_and(|admin| admin.0.port() != 0) {
        return None;
    }
    let agent = &config.agent;
    Some(Home::open().ok()?.path().join("admin-ports").join(agent.name()).join(agent.version()?))
}

/// The most recently used first. Those of running replicas are among them.
pub fn former(config: &Config) -> Vec<u16> {
    let files = folder(config).and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
    let used = |file: fs::DirEntry| {
        Some((file.metadata().ok()?.modified().ok()?, file.file_name().to_str()?.parse::<u16>().ok()?))
    };
    let mut ports: Vec<_> = files.filter_map(used).collect();
    ports.sort_unstable();
    ports.into_iter().rev().map(|(_, port)| port).collect()
}

/// Called at the start and at the exit, so that of several free ports, the one that was left last is taken.
pub fn remember(config: &Config, port: u16) {
    let Some(folder) = folder(config) else { return };
    let _ = fs::create_dir_all(&folder)
        .and_then(|()| File::create(folder.join(port.to_string()))?.set_modified(SystemTime::now()));
    for old in former(config).into_iter().skip(MAX_PORTS) {
        let _ = fs::remove_file(folder.join(old.to_string()));
    }
}
