//! Looks for an A2A task anywhere in JSON that arrives in pieces.
//!
//! In version 1.0, a `state` that starts with `TASK_STATE_` gives one away. In 0.3, it is an object with a
//! `contextId`, and a `status` that has a `state`.

/// A task's members that may have lists in them, and may come before those that give it away.
const CONTENT: [&[u8]; 4] = [b"artifacts", b"history", b"metadata", b"status"];
const STATE_PREFIX: &[u8] = b"TASK_STATE_";
/// Longer than any key or prefix that is looked for.
const MAX_STRING: usize = 16;

#[derive(Default)]
pub struct TaskFinder {
    is_found: bool,
    depth: usize,
    /// The outermost list or `CONTENT` that is open, and the depth inside it.
    outer: Option<(Container, usize)>,
    is_in_string: bool,
    is_escaped: bool,
    /// The start of the last string.
    string: Vec<u8>,
    /// The start of the key whose value is being read. It is empty anywhere else.
    key: Vec<u8>,
    /// Which of the open objects are a `status`, have a `contextId`, and have a `status` with a `state`.
    is_status: Depths,
    has_context: Depths,
    has_state: Depths,
}

#[derive(Clone, Copy, PartialEq)]
enum Container {
    List,
    Content,
}

/// A bit for each depth. No protocol wraps a task in more objects than that.
#[derive(Default)]
struct Depths(u128);

impl Depths {
    fn set(&mut self, depth: usize, is_set: bool) {
        self.0 = if is_set { self.0 | Self::bit(depth) } else { self.0 & !Self::bit(depth) };
    }

    fn has(&self, depth: usize) -> bool {
        self.0 & Self::bit(depth) != 0
    }

    fn bit(depth: usize) -> u128 {
        1 << depth.min(127)
    }
}

impl TaskFinder {
    /// Returns `None` once there is a task. Otherwise, how much of `piece` is known to be no part of one, with all
    /// that came before it. With 0, nothing more is known.
    pub fn push(&mut self, piece: &[u8]) -> Option<usize> {
        let mut clear = 0;
        for (end, &byte) in (1..).zip(piece) {
            self.read(byte);
            if self.is_at_item_end(byte) {
                clear = end;
            }
        }
        (!self.is_found).then_some(clear)
    }

    /// An item is a whole value, or an element of a list that is not in another list or in `CONTENT`. No task
    /// reaches past the end of one.
    fn is_at_item_end(&self, last: u8) -> bool {
        let is_in_list = self.outer == Some((Container::List, self.depth)) && !self.is_in_string;
        self.depth == 0 || is_in_list && matches!(last, b'}' | b']' | b',')
    }

    fn read(&mut self, byte: u8) {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' if self.is_in_string => self.is_escaped = true,
            b'"' if self.is_in_string => self.end_string(),
            _ if self.is_in_string => self.string.extend((self.string.len() < MAX_STRING).then_some(byte)),
            b'"' if self.depth > 0 => {
                self.is_in_string = true;
                self.string.clear();
            }
            b':' if self.depth > 0 => self.key.clone_from(&self.string),
            b',' => self.key.clear(),
            b'{' | b'[' => self.open(byte == b'['),
            b'}' | b']' => {
                self.outer.take_if(|(_, depth)| *depth == self.depth);
                self.depth = self.depth.saturating_sub(1);
                self.key.clear();
            }
            _ => {}
        }
    }

    fn open(&mut self, is_list: bool) {
        self.depth += 1;
        let content = CONTENT.contains(&&*self.key).then_some(Container::Content);
        let container = content.or(is_list.then_some(Container::List));
        self.outer = self.outer.or(container.map(|container| (container, self.depth)));
        self.is_status.set(self.depth, self.key == b"status");
        self.has_context.set(self.depth, false);
        self.has_state.set(self.depth, false);
        self.key.clear();
    }

    fn end_string(&mut self) {
        self.is_in_string = false;
        match &*self.key {
            b"state" if self.string.starts_with(STATE_PREFIX) => self.is_found = true,
            b"state" if self.is_status.has(self.depth) => self.has_state.set(self.depth - 1, true),
            b"contextId" => self.has_context.set(self.depth, true),
            _ => {}
        }
        self.is_found |= self.has_context.0 & self.has_state.0 != 0;
    }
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

        #[test]
        fn members_of_different_objects_make_no_task(
            json in prop::sample::select(vec![
                r#"[{"contextId": "c"}, {"status": {"state": "open"}}]"#,
                r#"{"status": {"state": "open"}} {"contextId": "c"}"#,
                r#"{"contextId": "c", "status": {"code": 1}, "address": {"state": "CA"}}"#,
                r#"{"contextId": "c", "items": [{"status": {"state": "open"}}]}"#,
                r#"{"a": {"contextId": "c"}, "b": {"status": {"state": "open"}}}"#,
                r#"{"state": 1, "names": ["state", "TASK_STATE_WORKING"]}"#,
            ]),
            size in 1usize..80,
        ) {
            prop_assert_eq!(pass(json, size), (json.len(), false));
        }

        #[test]
        fn a_task_is_found_whatever_is_between_its_members(
            members in Just(vec![r#""contextId": "c""#, r#""more": [{"a": 1}, {}]"#, r#""status": {"state": "working"}"#])
                .prop_shuffle(),
            size in 1usize..80,
        ) {
            let task = format!("{{{}}}", members.join(", "));
            prop_assert!(pass(&task, size).1);
        }
    }
}
