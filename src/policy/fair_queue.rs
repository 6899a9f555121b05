//! A bounded queue that serves higher priorities first, and within one priority, senders in turn.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use crate::envelope::Priority;

/// Names an item, so that it can leave the queue early.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    level: usize,
    sender: u64,
    number: u64,
}

pub struct FairQueue<T> {
    /// From low priority to high.
    levels: [Level<T>; 3],
    len: usize,
    issued: u64,
}

struct Level<T> {
    /// Each sender's items, oldest first. No line is empty.
    lines: BTreeMap<u64, BTreeMap<u64, T>>,
    last_served: u64,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        let levels = std::array::from_fn(|_| Level { lines: BTreeMap::new(), last_served: 0 });
        Self { levels, len: 0, issued: 0 }
    }
}

impl<T> FairQueue<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Adds an item. Past `capacity` one item is turned away and returned: the newest of the lowest
    /// priority's longest line, which may be the one just added.
    pub fn push(&mut self, priority: Priority, sender: u64, item: T, capacity: usize) -> (Ticket, Option<T>) {
        self.issued += 1;
        let ticket = Ticket { level: priority as usize, sender, number: self.issued };
        self.levels[ticket.level].lines.entry(sender).or_default().insert(ticket.number, item);
        self.len += 1;
        (ticket, if self.len > capacity { self.least_deserving().and_then(|t| self.remove(t)) } else { None })
    }

    pub fn pop(&mut self) -> Option<T> {
        let (level, state) =
            self.levels.iter_mut().enumerate().rfind(|(_, level)| !level.lines.is_empty())?;
        let next = state.lines.range((Excluded(state.last_served), Unbounded)).next();
        let (&sender, line) = next.or(state.lines.first_key_value())?;
        let number = *line.keys().next()?;
        state.last_served = sender;
        self.remove(Ticket { level, sender, number })
    }

    pub fn remove(&mut self, ticket: Ticket) -> Option<T> {
        let lines = &mut self.levels[ticket.level].lines;
        let line = lines.get_mut(&ticket.sender)?;
        let item = line.remove(&ticket.number)?;
        if line.is_empty() {
            lines.remove(&ticket.sender);
        }
        self.len -= 1;
        Some(item)
    }

    fn least_deserving(&self) -> Option<Ticket> {
        let (level, state) = self.levels.iter().enumerate().find(|(_, level)| !level.lines.is_empty())?;
        let newest = state
            .lines
            .iter()
            .filter_map(|(&sender, line)| Some((line.len(), *line.keys().next_back()?, sender)));
        newest.max().map(|(_, number, sender)| Ticket { level, sender, number })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::envelope::Priority::{High, Low, Normal};

    #[test]
    fn serves_by_priority_then_senders_in_turn() {
        let mut queue = FairQueue::default();
        for (priority, sender, item) in
            [(Low, 1, "e"), (Normal, 1, "b"), (Normal, 1, "d"), (Normal, 2, "c"), (High, 1, "a")]
        {
            queue.push(priority, sender, item, 9);
        }
        assert_eq!(std::iter::from_fn(|| queue.pop()).collect::<String>(), "abcde");
    }

    #[test]
    fn when_full_the_greediest_sender_gives_way() {
        let mut queue = FairQueue::default();
        queue.push(Normal, 1, "first", 2);
        queue.push(Normal, 1, "second", 2);
        assert_eq!(queue.push(Normal, 1, "third", 2).1, Some("third"));
        assert_eq!(queue.push(Low, 2, "low", 2).1, Some("low"));
        assert_eq!(queue.push(Normal, 2, "other", 2).1, Some("second"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_item_leaves_exactly_once(steps in prop::collection::vec((0usize..5, 0u64..3), 0..100)) {
            let (mut queue, mut tickets, mut left) = (FairQueue::default(), Vec::new(), Vec::new());
            for (step, sender) in steps {
                left.extend(match step {
                    3 => queue.pop(),
                    4 => tickets.get(sender as usize).and_then(|&ticket| queue.remove(ticket)),
                    _ => {
                        let (ticket, refused) = queue.push([Low, Normal, High][step], sender, tickets.len(), 5);
                        tickets.push(ticket);
                        refused
                    }
                });
                prop_assert!(queue.len() <= 5 && queue.len() + left.len() == tickets.len());
            }
            left.extend(std::iter::from_fn(|| queue.pop()));
            left.sort();
            prop_assert_eq!(left, (0..tickets.len()).collect::<Vec<_>>());
        }
    }
}
