//! Ranks skills by how well their names, tags and descriptions, and those of their agents, match some words.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};

use super::SkillSet;

// Close together, so that matching one more word counts for more than where a word is.
const NAME_WEIGHT: f32 = 2.0;
const TAG_WEIGHT: f32 = 1.7;
const AGENT_NAME_WEIGHT: f32 = 1.4;
const DESCRIPTION_WEIGHT: f32 = 1.0;
const AGENT_DESCRIPTION_WEIGHT: f32 = 0.7;
/// For a word of the query that is only the start of a term.
const PREFIX_FACTOR: f32 = 0.5;
const MIN_PREFIX: usize = 3;
/// Of one text. The start of a long description says what it is about.
const MAX_TERMS: usize = 200;
const MAX_QUERY_WORDS: usize = 16;

pub struct Searchable<'a> {
    pub name: &'a str,
    pub description: &'a str,
    pub skills: &'a SkillSet,
}

/// Positions in what the index was made from. `skill` is `None` for an agent that has no skills.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hit {
    pub agent: usize,
    pub skill: Option<usize>,
}

/// An inverted index.
#[derive(Default)]
pub struct SearchIndex {
    documents: Vec<Hit>,
    postings: BTreeMap<Box<str>, Vec<Posting>>,
}

/// A range, because an agent's terms count for each of its skills.
struct Posting {
    documents: Range<u32>,
    weight: f32,
}

impl SearchIndex {
    pub fn new<'a>(agents: impl Iterator<Item = Searchable<'a>>) -> Self {
        let mut index = Self::default();
        for (agent, Searchable { name, description, skills }) in agents.enumerate() {
            let start = index.documents.len() as u32;
            for (at, skill) in skills.iter().enumerate() {
                index.documents.push(Hit { agent, skill: Some(at) });
                let own = start + at as u32..start + at as u32 + 1;
                // Of two names with a word, the shorter is the more about it.
                index.add(&skill.name, NAME_WEIGHT + 0.5 / terms(&skill.name).len().max(1) as f32, &own);
                skill.tags.iter().for_each(|tag| index.add(tag, TAG_WEIGHT, &own));
                index.add(&skill.description, DESCRIPTION_WEIGHT, &own);
            }
            index.documents.extend(skills.is_empty().then_some(Hit { agent, skill: None }));
            let all = start..index.documents.len() as u32;
            index.add(name, AGENT_NAME_WEIGHT, &all);
            index.add(description, AGENT_DESCRIPTION_WEIGHT, &all);
        }
        index
    }

    fn add(&mut self, text: &str, weight: f32, documents: &Range<u32>) {
        for term in terms(text) {
            let postings = self.postings.entry(term.into()).or_default();
            match postings.last_mut().filter(|last| last.documents == *documents) {
                Some(last) => last.weight = last.weight.max(weight),
                None => postings.push(Posting { documents: documents.clone(), weight }),
            }
        }
    }

    /// The best `limit` of the documents that match any word, the best first, and how many match in all.
    pub fn search(&self, query: &str, limit: usize) -> (Vec<Hit>, usize) {
        let count = self.documents.len();
        let (mut scores, mut weights) = (vec![0.0f32; count], vec![0.0f32; count]);
        let (mut ranked, mut with_word) = (Vec::new(), Vec::new());
        for word in terms(query).iter().take(MAX_QUERY_WORDS) {
            for (document, weight) in self.occurrences(word) {
                if weights[document] == 0.0 {
                    with_word.push(document);
                }
                weights[document] = weights[document].max(weight);
            }
            // The inverse document frequency: a rare word says more.
            let rarity = (1.0 + count as f32 / with_word.len().max(1) as f32).ln();
            for document in with_word.drain(..) {
                if scores[document] == 0.0 {
                    ranked.push(document);
                }
                scores[document] += rarity * std::mem::take(&mut weights[document]);
            }
        }
        let best_first = |a: &usize, b: &usize| scores[*b].total_cmp(&scores[*a]).then(a.cmp(b));
        let total = ranked.len();
        if total > limit {
            ranked.select_nth_unstable_by(limit, best_first);
            ranked.truncate(limit);
        }
        ranked.sort_unstable_by(best_first);
        (ranked.into_iter().map(|document| self.documents[document]).collect(), total)
    }

    fn occurrences<'a>(&'a self, word: &'a str) -> impl Iterator<Item = (usize, f32)> {
        let matches = move |term: &str| term == word || word.len() >= MIN_PREFIX && term.starts_with(word);
        let from_word = self.postings.range::<str, _>((Bound::Included(word), Bound::Unbounded));
        from_word.take_while(move |(term, _)| matches(term)).flat_map(move |(term, postings)| {
            let factor = if **term == *word { 1.0 } else { PREFIX_FACTOR };
            postings.iter().flat_map(move |Posting { documents, weight }| {
                documents.clone().map(move |document| (document as usize, weight * factor))
            })
        })
    }
}

/// The words of `text`, in lower case and singular. `listPets` and `list_pets` have the same. In a script without
/// spaces, each character is one.
fn terms(text: &str) -> Vec<String> {
    let is_unspaced = |c: char| matches!(c, '\u{3040}'..='\u{9fff}');
    let (mut terms, mut previous) = (Vec::<String>::new(), ' ');
    for c in text.chars() {
        let starts_word = !previous.is_alphanumeric()
            || previous.is_lowercase() && c.is_uppercase()
            || is_unspaced(previous)
            || is_unspaced(c);
        previous = c;
        if !c.is_alphanumeric() {
            continue;
        }
        if starts_word {
            if terms.len() == MAX_TERMS {
                break;
            }
            terms.push(String::new());
        }
        terms.last_mut().into_iter().for_each(|term| term.extend(c.to_lowercase()));
    }
    terms.into_iter().map(singular).collect()
}

fn singular(mut word: String) -> String {
    if word.len() > 4 && word.ends_with("ies") {
        word.replace_range(word.len() - 3.., "y");
    } else if ["sses", "ches", "shes", "xes"].iter().any(|ending| word.ends_with(ending)) {
        word.truncate(word.len() - 2);
    } else if word.len() > 3 && word.ends_with('s') && !word.ends_with("ss") {
        word.pop();
    }
    word
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::skills::Skill;

    fn index(names: &[String]) -> (SkillSet, SearchIndex) {
        let skill = |name: &String| Skill { name: name.clone(), ..Skill::default() };
        let skills = SkillSet::from(names.iter().map(skill).collect::<Vec<_>>());
        let index = SearchIndex::new([Searchable { name: "", description: "", skills: &skills }].into_iter());
        (skills, index)
    }

    #[test]
    fn spellings_of_a_name_have_the_same_terms() {
        for name in ["listQueries", "list_query", "List queries!", "LIST-QUERIES"] {
            assert_eq!(terms(name), ["list", "query"]);
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_skill_is_found_by_its_name(names in proptest::collection::vec("[a-cé库][a-cAsİ_ ]{0,6}", 1..20)) {
            let (skills, index) = index(&names);
            for (at, skill) in skills.iter().enumerate() {
                let (hits, total) = index.search(&skill.name, usize::MAX);
                assert!(hits.contains(&Hit { agent: 0, skill: Some(at) }));
                assert_eq!(hits.len(), total);
                assert_eq!(index.search(&skill.name, 2).0, hits[..total.min(2)]);
            }
        }
    }
}
