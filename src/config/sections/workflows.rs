//! `workflows`, as they are written. `workflow::plan` checks and compiles them.
//!
//! The store keeps a run's steps as the JSON of these types, and finds them by its hash. So the names and the order
//! of their fields are part of the store's format.

use std::path::PathBuf;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::actions::{Actions, PayloadSchemas, json_schema};
use crate::config::values::{ConfigDuration, Rule};
use crate::config::yaml::{ConfigError, SourceMaps};
use crate::envelope::{Agent, Topic};

#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Workflow {
    // Steps that could start together start in this order, and are compensated in its reverse.
    pub steps: IndexMap<String, Step>,
    /// CEL: the run's output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Value>,
    /// How long the expressions of one step, or the output, may take to evaluate. By default 30s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expression_timeout: Option<ConfigDuration>,
    /// Makes it a skill of this agent, for these senders among those that `inbound.allow` allows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow: Option<Vec<Rule>>,
    /// What the skill does, for the people and models that choose one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// A file with the JSON Schema of the skill's payload, which is the run's input.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<PathBuf>,
    #[serde(skip)]
    pub input: PayloadSchemas,
    /// Those that `schema` was read from.
    #[serde(skip)]
    pub files: Vec<PathBuf>,
}

impl Workflow {
    /// Checks what makes it a skill, and loads its schema.
    pub(super) fn complete(
        &mut self,
        name: &str,
        actions: &Actions,
        source_maps: &SourceMaps,
    ) -> Result<(), ConfigError> {
        if self.allow.is_some() && actions.get(name).is_some() {
            return Err(ConfigError::at(
                &["workflows", name, "allow"],
                "`actions` has this name too; rename one",
            ));
        }
        let Some(file) = &mut self.schema else { return Ok(()) };
        let key = ["workflows", name, "schema"];
        if self.allow.is_none() {
            return Err(ConfigError::at(&key, "it checks the payloads of a skill, so it needs `allow`"));
        }
        *file = source_maps.folder_of(&key).join(&*file);
        self.files.push(file.clone());
        let invalid = |cause| ConfigError::at(&key, format!("{}: {cause:#}", file.display()));
        (self.input.schema, self.input.schema_text) =
            Some(json_schema(file, &mut self.files).map_err(invalid)?).unzip();
        Ok(())
    }
}

#[derive(Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Step {
    /// The steps that come before this one.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub needs: Vec<String>,
    /// CEL: if false, the step is skipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub when: Option<Value>,
    /// CEL: a list, for each `item` of which the step's message is sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub for_each: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<Agent>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub publish: Option<Topic>,
    /// Calls that are made at once. The first success is the output, and the others are compensated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub race: Option<Vec<Racer>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<String>,
    /// CEL: the payload. By default the run's `input`, or the `item`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<Value>,
    /// How long the whole step may take. By default `delivery.max_age`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<ConfigDuration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compensate: Option<Compensation>,
}

/// One branch of a race. What it leaves out is the step's.
#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Racer {
    pub call: Agent,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compensate: Option<Compensation>,
}

/// The message that compensates for a call. By default it has that call's recipient and payload.
#[derive(Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Compensation {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<Agent>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub publish: Option<Topic>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<Value>,
}
