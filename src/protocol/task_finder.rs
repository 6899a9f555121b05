//! Looks for an A2A task, in the form of version 1.0 or 0.3, anywhere in JSON that arrives in pieces.

/// The members that give a task away: a key, and how its value starts.
const MEMBERS: [(&str, &str); 4] =
    [(r#""state""#, r#""TASK_STATE_"#), (r#""contextId""#, "\""), (r#""status""#, "{"), (r#""state""#, "\"")];
/// More than one of `MEMBERS` takes, with any usual space around its colon.
const OVERLAP: usize = 256;

#[derive(Default)]
pub struct TaskFinder {
    found: [bool; MEMBERS.len()],
    /// The end of what came before, for a member that is split between two pieces.
    tail: Vec<u8>,
}

impl TaskFinder {
    /// Returns whether the JSON so far has a task.
    pub fn push(&mut self, piece: &[u8]) -> bool {
        self.tail.extend_from_slice(&piece[..piece.len().min(OVERLAP)]);
        for (found, member) in self.found.iter_mut().zip(MEMBERS) {
            *found = *found || has_member(&self.tail, member) || has_member(piece, member);
        }
        match piece.last_chunk::<OVERLAP>() {
            Some(end) => self.tail = end.to_vec(),
            None => drop(self.tail.drain(..self.tail.len().saturating_sub(OVERLAP))),
        }
        matches!(self.found, [true, ..] | [_, true, true, true])
    }
}

fn has_member(json: &[u8], (key, value): (&str, &str)) -> bool {
    memchr::memmem::find_iter(json, key).any(|at| {
        let after = json[at + key.len()..].trim_ascii_start().strip_prefix(b":");
        after.is_some_and(|rest| rest.trim_ascii_start().starts_with(value.as_bytes()))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_task_is_found_however_it_is_split(
            (members, is_task) in prop::sample::select(vec![
                (r#""status": {"state" : "TASK_STATE_WORKING"}"#, true),
                (r#""contextId":"c", "x": "PAD", "status":{"state":"working"}"#, true),
                (r#""status": {"state": "working"}"#, false),
                (r#""contextId": "c", "status": "open", "state": "new""#, false),
            ]),
            padding in 0usize..600,
            size in 1usize..400,
        ) {
            let json = format!(r#"{{"id": "PAD", {members}}}"#).replace("PAD", &"x".repeat(padding));
            let mut finder = TaskFinder::default();
            prop_assert_eq!(json.as_bytes().chunks(size).any(|piece| finder.push(piece)), is_task);
        }
    }
}
