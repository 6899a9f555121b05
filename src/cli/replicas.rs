//! Finds all the sidecars that a command is for, asks each, and says which did not answer.

use std::cell::RefCell;
use std::collections::HashSet;
use std::process::ExitCode;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use futures_util::future::join_all;
use serde_json::Value;

use super::client::{self, SidecarSelector};
use super::terminal::{NOTABLE, cell, print_error, table};
use crate::admin::ReplicaList;
use crate::config::{DEFAULT_ADMIN, Dial};
use crate::discovery::LocalMesh;
use crate::envelope::Agent;
use crate::error::{self, Code};

#[derive(clap::Args)]
pub struct ReplicaSelector {
    #[command(flatten)]
    pub sidecar: SidecarSelector,
    /// Of the sidecars of --agent, use only the one that the output names so
    #[arg(long, global = true, value_name = "ADDR")]
    replica: Option<Dial>,
}

#[derive(Clone)]
pub struct Replica {
    /// Its admin address in the local mesh, and otherwise its peer listener's.
    pub name: String,
    /// Where its admin API is: an address, and a path if another sidecar relays to it.
    pub admin: String,
}

/// The sidecars that answer. There is at least one.
pub struct Replicas {
    pub all: Vec<Replica>,
    /// Whether the command is for more than one, so that its output must name them.
    pub are_several: bool,
    missed: RefCell<HashSet<String>>,
}

/// A sidecar's name, and where its admin API is or why that cannot be reached.
pub type Candidate = (String, Result<String>);

impl ReplicaSelector {
    pub fn is_for_agent(&self) -> bool {
        self.sidecar.agent.is_some()
    }

    /// The local listener of one sidecar. A replica's cannot be reached through a relay.
    pub fn outbound(&self) -> Result<String> {
        ensure!(self.replica.is_none(), "this command takes --admin ADDR in place of --replica");
        self.sidecar.outbound()
    }

    pub fn find(&self) -> Result<Replicas> {
        let Some(agent) = &self.sidecar.agent else {
            ensure!(self.replica.is_none(), "--replica goes with --agent NAME");
            let admin = self.sidecar.admin()?;
            client::check_not_frozen(&admin)?;
            note_other_replicas(&admin);
            return Ok(Replicas::new(vec![Replica { name: admin.clone(), admin }], false));
        };
        client::block_on(async {
            let (candidates, incomplete) = self.candidates(agent).await?;
            if let Some(cause) = incomplete {
                note(format!("{agent} may have more sidecars than are covered here: {cause}"));
            }
            let mut replicas = Replicas::new(Vec::new(), candidates.len() > 1);
            let answers =
                candidates.into_iter().map(async |(name, admin): Candidate| (name, reach(admin).await));
            for (name, answer) in join_all(answers).await {
                match answer {
                    Ok(admin) => replicas.all.push(Replica { name, admin }),
                    Err(error) => replicas.report_missed(&name, error),
                }
            }
            ensure!(!replicas.all.is_empty(), "no sidecar of {agent} answers");
            Ok(replicas)
        })
    }

    /// The sidecars that the flags now name, and why there may be more.
    pub async fn candidates(&self, agent: &Agent) -> Result<(Vec<Candidate>, Option<String>)> {
        let (mut candidates, incomplete) = self.sidecars_of(agent).await?;
        if let Some(wanted) = &self.replica {
            let names = candidates.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
            candidates.retain(|(name, _)| name == wanted.as_str());
            ensure!(!candidates.is_empty(), "{agent} has no sidecar at {wanted}, but at {names}");
        }
        Ok((candidates, incomplete))
    }

    /// Those in the local mesh. Where no sidecar is in that, as in a pod, those that the one at the admin address lists.
    async fn sidecars_of(&self, agent: &Agent) -> Result<(Vec<Candidate>, Option<String>)> {
        if self.sidecar.admin.is_none() && LocalMesh::open().is_ok_and(|mesh| !mesh.all().is_empty()) {
            let admins = self.sidecar.admins()?.into_iter();
            return Ok((admins.map(|admin| (admin.clone(), Ok(admin))).collect(), None));
        }
        let entry = self.sidecar.admin.unwrap_or(DEFAULT_ADMIN).to_string();
        let list = list_replicas(&entry, &format!("?agent={}", client::encode(agent.as_str()))).await;
        let list = match self.sidecar.admin {
            Some(_) => {
                list.with_context(|| format!("the sidecar at {entry} has not listed those of {agent}"))?
            }
            None => list.with_context(|| format!("no sidecar of {agent} runs in the local mesh"))?,
        };
        if list.replicas.is_empty() {
            let cause = list.incomplete.map(|cause| format!(": {cause}")).unwrap_or_default();
            bail!("the sidecar at {entry} knows no sidecar of {agent}{cause}");
        }
        let candidates = list.replicas.into_iter().map(|replica| {
            let admin = match replica.page.as_deref().map(|page| page.trim_end_matches('/')) {
                _ if replica.is_self => Ok(entry.clone()),
                Some(url) => {
                    Ok(url.strip_prefix("http://").map_or_else(|| format!("{entry}/{url}"), String::from))
                }
                None => {
                    Err(anyhow!("only a sidecar of {} may ask it; run the command at one", replica.agent))
                }
            };
            (replica.address.to_string(), admin)
        });
        Ok((candidates.collect(), list.incomplete))
    }
}

/// A candidate's admin API, once that has answered.
pub async fn reach(admin: Result<String>) -> Result<String> {
    let admin = admin?;
    match client::ping(&admin, "/sidecar").await {
        Err(error) if has_code(&error, Code::InvalidRequest) => {
            bail!("it is of an older release, which only `--admin` on its machine reaches")
        }
        answer => answer.map(|_| admin),
    }
}

async fn list_replicas(admin: &str, query: &str) -> Result<ReplicaList> {
    Ok(serde_json::from_str(&client::ping(admin, &format!("/replicas{query}")).await?)?)
}

/// Says so if the one sidecar at `admin` is not all of its agent. The command itself reports one that is not there.
fn note_other_replicas(admin: &str) {
    if let Ok(ReplicaList { agent, replicas, .. }) = client::block_on(list_replicas(admin, ""))
        && let count @ 2.. = replicas.len()
    {
        note(format!(
            "this is one of {count} sidecars of {agent}; add `--agent {}` to cover all",
            agent.name()
        ));
    }
}

pub fn note(text: String) {
    print_error(NOTABLE, "note", &Error::msg(text));
}

pub fn has_code(error: &Error, code: Code) -> bool {
    error.downcast_ref::<error::Error>().is_some_and(|error| error.code == code)
}

impl Replicas {
    fn new(all: Vec<Replica>, are_several: bool) -> Self {
        Self { all, are_several, missed: RefCell::default() }
    }

    pub fn report_missed(&self, name: &str, error: Error) {
        self.missed.borrow_mut().insert(name.to_owned());
        print_error(NOTABLE, "warning", &error.context(format!("the sidecar at {name} did not answer")));
    }

    pub fn has_missed(&self, name: &str) -> bool {
        self.missed.borrow().contains(name)
    }

    /// The result of each that has one. Fails if none has.
    pub fn ask_each<T>(&self, mut ask: impl FnMut(&str) -> Result<T>) -> Result<Vec<(&Replica, T)>> {
        let results: Vec<_> = self.all.iter().map(|replica| (replica, ask(&replica.admin))).collect();
        let has_answer = results.iter().any(|(_, result)| result.is_ok());
        let mut answers = Vec::new();
        for (replica, result) in results {
            match result {
                Ok(answer) => answers.push((replica, answer)),
                Err(error) if has_answer => self.report_missed(&replica.name, error),
                Err(error) => return Err(error),
            }
        }
        Ok(answers)
    }

    /// Like `ask_each`, for what only some have. Fails if none has it.
    pub fn search<T>(&self, mut ask: impl FnMut(&str) -> Result<T>) -> Result<Vec<(&Replica, T)>> {
        let (mut found, mut absence) = (Vec::new(), None);
        for replica in &self.all {
            match ask(&replica.admin) {
                Ok(answer) => found.push((replica, answer)),
                Err(error) if has_code(&error, Code::NotFound) => absence = Some(error),
                // A refusal is an answer, such as that an id is ambiguous.
                Err(error) if !self.are_several || error.is::<error::Error>() => return Err(error),
                Err(error) => self.report_missed(&replica.name, error),
            }
        }
        match absence {
            _ if !found.is_empty() => Ok(found),
            Some(error) if self.are_several => {
                Err(error.context("none of the sidecars that answered has it"))
            }
            absence => Err(absence.unwrap_or_else(|| anyhow!("no sidecar has answered"))),
        }
    }

    /// The one sidecar that has what `look_up` asks for, so that a change is made to only one thing.
    pub fn holder<T>(&self, what: &str, look_up: impl FnMut(&str) -> Result<T>) -> Result<&Replica> {
        if let ([only], false) = (&self.all[..], self.are_several) {
            return Ok(only);
        }
        match &self.search(look_up)?[..] {
            [(only, _)] => Ok(only),
            several => {
                let names: Vec<_> = several.iter().map(|(replica, _)| replica.name.as_str()).collect();
                bail!("several sidecars have {what}: {}; choose one with `--replica ADDR`", names.join(", "))
            }
        }
    }

    /// Adds the member `replica` to an object, if there are several.
    pub fn label(&self, replica: &Replica, mut object: Value) -> Value {
        if let Some(members) = object.as_object_mut().filter(|_| self.are_several) {
            members.insert("replica".into(), replica.name.as_str().into());
        }
        object
    }

    /// Like `label`, for JSON with payloads, whose numbers must stay as they are written.
    pub fn label_json(&self, replica: &Replica, json: &str) -> String {
        match json.trim().strip_suffix('}').filter(|_| self.are_several) {
            Some(members) => format!(r#"{members},"replica":{}}}"#, Value::from(replica.name.as_str())),
            None => json.trim().to_owned(),
        }
    }

    /// A table of objects, with a column for their `label` if there are several.
    pub fn table(&self, titles: &[&str], objects: &[Value], row: impl Fn(&Value) -> Vec<String>) -> String {
        let column = usize::from(self.are_several);
        let labelled = |object: &Value| [&[cell(&object["replica"])][..column], &row(object)].concat();
        table(&[&["REPLICA"][..column], titles].concat(), objects.iter().map(labelled).collect())
    }

    /// A command that is meant to cover all of them fails if it has not.
    pub fn exit_code(&self) -> ExitCode {
        if self.missed.borrow().is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}
