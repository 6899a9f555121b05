//! Names operations, and says which of them the config has chosen.

use foldhash::HashMap;
use sha2::{Digest, Sha256};

/// Below the limit for a skill's name, with room for a suffix.
const MAX_NAME: usize = 200;

/// What an operation can be known by.
pub struct Labels {
    pub id: Option<String>,
    /// Such as `GET /items/{id}`, without a base path.
    pub request: String,
    pub tags: Vec<String>,
}

impl Labels {
    /// Whether an entry of `app.operations.include` or `exclude` stands for the operation called `name`.
    pub fn fit(&self, name: &str, pattern: &str) -> bool {
        match pattern.strip_prefix("tag:") {
            Some(pattern) => self.tags.iter().any(|tag| fits(pattern.trim_start(), tag)),
            None if pattern.contains(" /") => fits(pattern, &self.request),
            None => fits(pattern, name) || self.id.as_ref().is_some_and(|id| fits(pattern, id)),
        }
    }

    /// `get_items_by_id`, for `GET /items/{id}`.
    fn derived_name(&self) -> String {
        let request = self.request.replace('{', " by ").to_lowercase();
        let words = request.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        let mut name = Vec::from_iter(words).join("_");
        name.truncate(name.floor_char_boundary(MAX_NAME));
        name
    }
}

/// A distinct name for each operation. No name depends on their order, so no rule moves to another operation when
/// that changes.
pub fn assign<'a>(operations: impl Iterator<Item = &'a Labels> + Clone) -> Vec<String> {
    let is_name = |id: &&str| !id.is_empty() && id.len() <= MAX_NAME && !id.contains(char::is_control);
    let ids =
        Vec::from_iter(operations.clone().map(|labels| labels.id.as_deref().map(str::trim).filter(is_name)));
    let id_counts = counts(ids.iter().flatten().copied());
    let names = Vec::from_iter(operations.clone().zip(&ids).map(|(labels, id)| {
        id.filter(|id| id_counts[id] == 1)
            .map_or_else(|| (labels.derived_name(), true), |id| (id.into(), false))
    }));
    let name_counts = counts(names.iter().map(|(name, _)| name.as_str()));
    let distinct = operations.zip(&names).map(|(labels, (name, is_derived))| {
        match *is_derived && name_counts[name.as_str()] > 1 {
            true => format!("{name}_{}", hex::encode(&Sha256::digest(&labels.request)[..4])),
            false => name.clone(),
        }
    });
    distinct.collect()
}

fn counts<'a>(names: impl Iterator<Item = &'a str>) -> HashMap<&'a str, usize> {
    let mut counts = HashMap::default();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    counts
}

/// In `pattern`, `*` stands for any text.
fn fits(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(start).and_then(|text| text.strip_suffix(end));
    inner
        .and_then(|inner| {
            middle.split('*').try_fold(inner, |text, part| Some(&text[text.find(part)? + part.len()..]))
        })
        .is_some()
}
