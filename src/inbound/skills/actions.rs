//! The config's `actions` as skills.

use serde_json::{Map, Value, json};

use crate::config::{Action, Config, Speaks, Template};
use crate::skills::{Schema, Skill};

/// An action with a wildcard stands for many requests, so no envelope can run it.
pub fn skills(config: &Config) -> Vec<Skill> {
    let runnable =
        config.actions.iter().filter(|action| !action.http.as_ref().is_some_and(Template::has_wildcard));
    runnable.map(|action| skill(action, config.speaks())).collect()
}

fn skill(action: &Action, speaks: Speaks) -> Skill {
    let http = action.http.as_ref().filter(|_| speaks == Speaks::Http);
    let of_request = Skill {
        name: action.name.clone(),
        input_schema: http.and_then(schema_of_fields).unwrap_or_default(),
        read_only: http.is_some_and(|http| http.method.is_safe()),
        idempotent: http.is_some_and(|http| http.method.is_idempotent()),
        ..Skill::default()
    };
    merge(action, of_request)
}

/// What `action` declares replaces what `skill` has.
pub fn merge(action: &Action, skill: Skill) -> Skill {
    Skill {
        description: action.description.clone().unwrap_or(skill.description),
        input_schema: action.payload.schema_text.clone().map_or(skill.input_schema, Schema::from),
        output_schema: action.reply.schema_text.clone().map(Schema::from).or(skill.output_schema),
        idempotent: action.idempotent || skill.idempotent,
        ..skill
    }
}

/// What the `{field}`s of a template need of a payload.
fn schema_of_fields(template: &Template) -> Option<Schema> {
    let fields = template.target.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    let properties: Map<_, Value> =
        fields.map(|name| (name.to_owned(), json!({"type": ["string", "number", "boolean"]}))).collect();
    let required = Vec::from_iter(properties.keys());
    (!required.is_empty())
        .then(|| Schema::from(&json!({"type": "object", "properties": properties, "required": required})))
}
