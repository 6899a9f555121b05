//! Looks for an A2A task, in the form of version 1.0 or 0.3, anywhere in JSON that arrives in pieces.

/// The members that give a task away: a key, and how its value starts.
const MEMBERS: [(&str, &str); 4] =
    [(r#""state""#, r#""TASK_STATE_"#), (r#""contextId""#, "\""), (r#""status""#, "{"), (r#""state""#, "\"")];
/// More than one of `MEMBERS` takes, with any usual space around its colon.
const OVERLAP: usize = 256;

/// A task's members that may have lists in them, and may come before those that give it away.
const CONTENT: [&[u8]; 4] = [b"artifacts", b"history", b"metadata", b"status"];
/// Longer than any of `CONTENT`.
const MAX_KEY: usize = 16;

#[derive(Default)]
pub struct TaskFinder {
    found: [bool; MEMBERS.len()],
    /// The end of what came before, for a member that is split between two pieces.
    tail: Vec<u8>,
    nesting: Nesting,
}

impl TaskFinder {
    /// Returns `None` once there is a task. Otherwise, how much of `piece` is known to be no part of one, with all
    /// that came before it. With 0, nothing more is known.
    pub fn push(&mut self, piece: &[u8]) -> Option<usize> {
        self.tail.extend_from_slice(&piece[..piece.len().min(OVERLAP)]);
        for (found, member) in self.found.iter_mut().zip(MEMBERS) {
            *found = *found || has_member(&self.tail, member) || has_member(piece, member);
        }
        match piece.last_chunk::<OVERLAP>() {
            Some(end) => self.tail = end.to_vec(),
            None => drop(self.tail.drain(..self.tail.len().saturating_sub(OVERLAP))),
        }
        if matches!(self.found, [true, ..] | [_, true, true, true]) {
            return None;
        }
        Some(
            (1..)
                .zip(piece)
                .fold(0, |clear, (end, &byte)| if self.nesting.ends_item(byte) { end } else { clear }),
        )
    }
}

/// Finds the ends of items: whole values, and the elements of a list that is not in another list or in `CONTENT`.
/// No task reaches past the end of an item.
#[derive(Default)]
struct Nesting {
    depth: usize,
    /// The outermost list or `CONTENT` that is open, and the depth inside it.
    outer: Option<(Container, usize)>,
    is_in_string: bool,
    is_escaped: bool,
    /// The start of the last string, which before a bracket is its key.
    key: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Container {
    List,
    Content,
}

impl Nesting {
    fn ends_item(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' if self.is_in_string => self.is_escaped = true,
            b'"' if self.is_in_string => self.is_in_string = false,
            _ if self.is_in_string => self.key.extend((self.key.len() < MAX_KEY).then_some(byte)),
            b'"' if self.depth > 0 => {
                self.is_in_string = true;
                self.key.clear();
            }
            b'{' | b'[' => {
                self.depth += 1;
                let content = (self.depth > 1 && CONTENT.contains(&&*self.key)).then_some(Container::Content);
                let container = content.or((byte == b'[').then_some(Container::List));
                self.outer = self.outer.or(container.map(|container| (container, self.depth)));
            }
            b'}' | b']' => {
                self.outer.take_if(|(_, depth)| *depth == self.depth);
                self.depth = self.depth.saturating_sub(1);
            }
            _ => {}
        }
        let is_in_list = self.outer == Some((Container::List, self.depth)) && !self.is_in_string;
        self.depth == 0 || is_in_list && matches!(byte, b'}' | b']' | b',')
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

    /// How many bytes have passed, and whether a task has stopped the rest.
    fn pass(json: &str, size: usize) -> (usize, bool) {
        let (mut finder, mut passed) = (TaskFinder::default(), 0);
        for (index, piece) in json.as_bytes().chunks(size).enumerate() {
            match finder.push(piece) {
                None => return (passed, true),
                Some(0) => {}
                Some(clear) => passed = index * size + clear,
            }
        }
        (passed, false)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_part_of_a_task_passes_however_it_is_split(
            around in prop::sample::select(vec!["TASK", r#"{"result": TASK}"#, r#"{"tasks": [{"n": [1]}, TASK]}"#, "{}\nTASK"]),
            content in prop::sample::subsequence(vec!["artifacts", "history", "metadata"], 0..=3),
            state in r#""state" ?: "TASK_STATE_WORKING"\}|"state":"working"\}, "contextId": "c""#,
            text in r#"([\]\[{},x]|\\"|\\\\){0,300}"#,
            size in 1usize..400,
        ) {
            let parts = format!(r#"[{{"parts": ["{text}", 1]}}, {{}}]"#);
            let content = String::from_iter(content.iter().map(|key| format!(r#""{key}": {parts}, "#)));
            let task = format!(r#"{{"id": "{text}", {content}"status": {{"message": {parts}, {state}}}"#);
            let (passed, is_found) = pass(&around.replace("TASK", &task), size);
            prop_assert!(is_found && Some(passed) <= around.find("TASK"));
        }

        #[test]
        fn other_items_pass_as_they_end(
            start in r#"\[|\{"metadata": \{"a": \[1\]\}, "items": \[|"#,
            item in r#"\{"status": \{"state": "working"\}\}|\{"contextId": "c", "state": "[{\[]"\}"#,
            size in 1usize..40,
        ) {
            let json = start + &item;
            prop_assert_eq!(pass(&json, size), (json.len(), false));
        }
    }
}
