//! The skills of a config, found without running a sidecar.

use std::sync::Arc;

use super::actions;
use super::openapi::{self, Problem};
use crate::config::{Config, Speaks};
use crate::error::Result;
use crate::inbound::app::AppClient;
use crate::openapi::LeftOut;
use crate::skills::SkillSet;

#[derive(Default)]
pub struct Survey {
    pub skills: SkillSet,
    /// Each operation that cannot be used, with the reason.
    pub left_out: Vec<String>,
    /// Each key that names no operation, with what follows from that.
    pub errors: Vec<String>,
}

/// Asks the agent only for a description that is on it. An MCP or A2A agent's skills are not in its config.
pub async fn survey(config: &Arc<Config>) -> Result<Survey> {
    let Some((app, source)) = config.app.as_ref().zip(config.openapi()) else {
        let has_skills = matches!(config.speaks(), Speaks::Http | Speaks::Envelope);
        let skills = if has_skills { actions::skills(config) } else { Vec::new() };
        return Ok(Survey { skills: skills.into(), ..Survey::default() });
    };
    let app = AppClient::new(app, (&config.limits).into(), None);
    let reading = openapi::read(&app, config, source, None);
    let offer = if source.file().is_some() { reading.await? } else { app.with_timeout(reading).await? };
    let mut survey = Survey { skills: offer.skills.clone(), ..Survey::default() };
    for problem in offer.api().iter().flat_map(|api| &api.problems) {
        match problem {
            Problem::LeftOut(LeftOut { operation, cause }) => {
                survey.left_out.push(format!("{operation}: {cause}"))
            }
            Problem::Config(key, cause) => survey.errors.push(format!("{key}: {cause}")),
        }
    }
    Ok(survey)
}
