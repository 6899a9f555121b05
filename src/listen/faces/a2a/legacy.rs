//! Converts between A2A 1.0 and the two forms of 0.3.

use serde_json::{Map, Value, json};

use super::error::A2aResult;
use super::params::Params;
use super::reply::{Answer, Form};
use crate::config::a2a;

/// In a part's metadata: its data is no object, which 0.3 does not allow, and so is under `value`. The official SDKs
/// know this mark.
const WRAPPED: &str = "data_part_compat";

/// A message's parts are left to `upgrade_part`.
pub fn upgrade_params(form: Form, method: &str, params: &mut Params) -> A2aResult<()> {
    let is_rest = form == Form::LegacyRest;
    match method {
        a2a::SEND | a2a::STREAM => {
            params.rename("request", "message");
            if params.get("configuration").is_none() {
                return Ok(());
            }
            let mut configuration = params.object("configuration")?;
            // Protobuf's JSON leaves out a `false`.
            let is_blocking =
                configuration.flag("blocking")? || !is_rest && configuration.get("blocking").is_none();
            configuration.set("returnImmediately", !is_blocking);
            let name = if is_rest { "pushNotification" } else { "pushNotificationConfig" };
            if configuration.get(name).is_some() {
                let push = upgrade_push(configuration.object(name)?)?;
                configuration.set("taskPushNotificationConfig", push.into_value());
            }
            params.set("configuration", configuration.into_value());
        }
        a2a::CREATE_PUSH => {
            let outer =
                if params.get("config").is_some() { params.object("config")? } else { params.clone() };
            let mut push = upgrade_push(outer.object("pushNotificationConfig")?)?;
            push.set("taskId", params.required("taskId")?);
            if let (None, Some(id)) = (push.text("id")?, params.text("configId")?) {
                push.set("id", id);
            }
            *params = push;
        }
        a2a::GET_PUSH | a2a::LIST_PUSH | a2a::DELETE_PUSH if !is_rest => {
            params.rename("id", "taskId");
            params.rename("pushNotificationConfigId", "id");
        }
        _ => {}
    }
    Ok(())
}

fn upgrade_push(mut push: Params) -> A2aResult<Params> {
    let mut authentication = push.object("authentication")?;
    if let Some(schemes) = authentication.take("schemes") {
        authentication.set("scheme", schemes[0].clone());
        push.set("authentication", authentication.into_value());
    }
    Ok(push)
}

pub fn upgrade_part(form: Form, part: &mut Params) -> A2aResult<()> {
    part.take("kind");
    if part.get("file").is_some() {
        let mut file = part.object("file")?;
        part.take("file");
        let names = [("bytes", "raw"), ("fileWithBytes", "raw"), ("uri", "url"), ("fileWithUri", "url")];
        for (old, new) in names.into_iter().chain([("name", "filename"), ("mimeType", "mediaType")]) {
            file.take(old).into_iter().for_each(|value| part.set(new, value));
        }
    }
    if let Some(mut data) = part.take("data") {
        let is_wrapped = part.get("metadata").is_some_and(|metadata| metadata[WRAPPED] == true);
        for (applies, name) in [(form == Form::LegacyRest, "data"), (is_wrapped, "value")] {
            if applies {
                data = data.get_mut(name).map_or_else(|| json!({}), Value::take);
            }
        }
        part.set("data", data);
    }
    Ok(())
}

pub fn downgrade(form: Form, answer: Answer) -> Value {
    let legacy = Legacy { is_rest: form == Form::LegacyRest };
    match answer {
        Answer::Task(task) => legacy.task(task),
        Answer::Event(name, event) => legacy.event(name, event),
        Answer::Tasks(mut page) => {
            convert_each(&mut page, "tasks", |task| legacy.task(task));
            if legacy.is_rest { page } else { page["tasks"].take() }
        }
        Answer::PushConfig(config) => legacy.push_config(config),
        Answer::PushConfigs(configs) => {
            let configs = Value::from_iter(configs.into_iter().map(|config| legacy.push_config(config)));
            if legacy.is_rest { json!({"configs": configs}) } else { configs }
        }
        Answer::Empty if legacy.is_rest => json!({}),
        Answer::Empty => Value::Null,
    }
}

/// Each method takes an object that `view` or `push` has made.
struct Legacy {
    is_rest: bool,
}

impl Legacy {
    fn event(&self, name: &str, mut event: Value) -> Value {
        match name {
            "task" => event = self.task(event),
            "message" => event = self.message(event),
            "statusUpdate" => {
                event["final"] = (event["status"]["state"] != "TASK_STATE_WORKING").into();
                convert(&mut event, "status", |status| self.status(status));
                self.set_kind(&mut event, "status-update");
            }
            _ => {
                convert(&mut event, "artifact", |artifact| self.with_parts(artifact));
                self.set_kind(&mut event, "artifact-update");
            }
        }
        if self.is_rest { Value::from_iter([(name, event)]) } else { event }
    }

    fn task(&self, mut task: Value) -> Value {
        convert(&mut task, "status", |status| self.status(status));
        convert_each(&mut task, "artifacts", |artifact| self.with_parts(artifact));
        convert_each(&mut task, "history", |message| self.message(message));
        self.set_kind(&mut task, "task");
        task
    }

    fn status(&self, mut status: Value) -> Value {
        let state = status["state"].as_str().unwrap_or_default();
        status["state"] = match self.is_rest {
            true => state.replace("CANCELED", "CANCELLED").into(),
            false => state.trim_start_matches("TASK_STATE_").to_ascii_lowercase().replace('_', "-").into(),
        };
        convert(&mut status, "message", |message| self.message(message));
        status
    }

    fn message(&self, message: Value) -> Value {
        let mut message = self.with_parts(message);
        if let Some(members) = message.as_object_mut().filter(|_| self.is_rest) {
            members.remove("referenceTaskIds");
            let parts = members.remove("parts").unwrap_or_default();
            members.insert("content".into(), parts);
        } else {
            message["role"] = if message["role"] == "ROLE_AGENT" { "agent" } else { "user" }.into();
        }
        self.set_kind(&mut message, "message");
        message
    }

    fn with_parts(&self, mut holder: Value) -> Value {
        convert_each(&mut holder, "parts", |part| self.part(part));
        holder
    }

    fn part(&self, part: Value) -> Value {
        let Value::Object(mut part) = part else { return part };
        let mut metadata = part.remove("metadata").filter(Value::is_object);
        let (kind, content) = if let Some(text) = part.remove("text") {
            ("text", text)
        } else if let Some(mut data) = part.remove("data") {
            if !data.is_object() {
                data = Value::from_iter([("value", data)]);
                metadata.get_or_insert_default()[WRAPPED] = true.into();
            }
            ("data", if self.is_rest { Value::from_iter([("data", data)]) } else { data })
        } else {
            let (bytes, uri) = if self.is_rest { ("fileWithBytes", "fileWithUri") } else { ("bytes", "uri") };
            let names = [("raw", bytes), ("url", uri), ("filename", "name"), ("mediaType", "mimeType")];
            ("file", names.into_iter().filter_map(|(new, old)| Some((old, part.remove(new)?))).collect())
        };
        let mut part =
            Value::from_iter([(kind, content)].into_iter().chain(metadata.map(|value| ("metadata", value))));
        self.set_kind(&mut part, kind);
        part
    }

    fn push_config(&self, config: Value) -> Value {
        let mut config: Map<_, _> = config.as_object().cloned().unwrap_or_default();
        let task = config.remove("taskId").unwrap_or_default();
        if let Some(Value::Object(authentication)) = config.get_mut("authentication") {
            let schemes = Value::from_iter(authentication.remove("scheme"));
            authentication.insert("schemes".into(), schemes);
        }
        if !self.is_rest {
            return json!({"taskId": task, "pushNotificationConfig": config});
        }
        let [task, id] =
            [Some(&task), config.get("id")].map(|id| id.and_then(Value::as_str).unwrap_or_default());
        json!({"name": format!("tasks/{task}/pushNotificationConfigs/{id}"), "pushNotificationConfig": config})
    }

    fn set_kind(&self, object: &mut Value, kind: &str) {
        if !self.is_rest {
            object["kind"] = kind.into();
        }
    }
}

fn convert(object: &mut Value, name: &str, change: impl FnOnce(Value) -> Value) {
    if let Some(member) = object.get_mut(name) {
        *member = change(member.take());
    }
}

fn convert_each(object: &mut Value, name: &str, change: impl Fn(Value) -> Value) {
    for item in object.get_mut(name).and_then(Value::as_array_mut).into_iter().flatten() {
        *item = change(item.take());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_part_survives_both_forms(text in ".{0,5}", choice in 0usize..6, is_rest: bool) {
            let part = [
                json!({"text": text}),
                json!({"data": {"data": text, "value": 1}}),
                json!({"data": [text], "metadata": {WRAPPED: true}}),
                json!({"data": {}}),
                json!({"raw": text, "filename": "a", "mediaType": "b/c"}),
                json!({"url": text, "metadata": {"a": 1}}),
            ][choice].clone();
            let Ok(mut read) = Params::new("part", Legacy { is_rest }.part(part.clone())) else { panic!() };
            let form = if is_rest { Form::LegacyRest } else { Form::LegacyRpc };
            prop_assert!(upgrade_part(form, &mut read).is_ok());
            prop_assert_eq!(read.into_value(), part);
        }
    }
}
