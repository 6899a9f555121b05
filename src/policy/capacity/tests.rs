//! A simulated agent under endless demand.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

/// It has `workers`, and queues the calls beyond them. Times are in microseconds.
#[derive(Clone, Copy, Debug)]
struct Agent {
    workers: usize,
    mean: u64,
    /// From 0, where all calls take the same time, to 1, where times are exponential.
    spread: f64,
}

/// What a stretch of calls came to.
#[derive(Debug)]
struct Stretch {
    /// As a part of what the agent can do.
    throughput: f64,
    /// The mean time at the agent, as a multiple of an unhindered call's.
    slowdown: f64,
}

fn run(capacity: &mut Capacity, agent: Agent, calls: usize, seed: u64) -> Stretch {
    let mut random = StdRng::seed_from_u64(seed);
    let mut free_at: BinaryHeap<_> = (0..agent.workers).map(|_| Reverse(0)).collect();
    let (mut open, mut now, mut worked, mut waited) = (BinaryHeap::new(), 0u64, 0, 0);
    for _ in 0..calls {
        while open.len() < capacity.limit() {
            let luck = 1.0 - agent.spread - agent.spread * (1.0 - random.random::<f64>()).ln();
            let work = (agent.mean as f64 * luck) as u64;
            let end = free_at.pop().unwrap().0.max(now) + work;
            free_at.push(Reverse(end));
            open.push(Reverse((end, now, work, open.len() + 1)));
        }
        let Reverse((end, start, work, load)) = open.pop().unwrap();
        (now, worked, waited) = (end, worked + work, waited + end - start);
        capacity.ended(Ending::Answered, Duration::from_micros(end - start), load, open.len());
    }
    let throughput = worked as f64 / (now * agent.workers as u64) as f64;
    Stretch { throughput, slowdown: waited as f64 / worked as f64 }
}

/// A thousand calls of a second each, at most `callers` at once.
fn steady(capacity: &mut Capacity, ending: Ending, callers: usize) {
    for _ in 0..1000 {
        let load = capacity.limit().min(callers);
        capacity.ended(ending, Duration::from_secs(1), load, load - 1);
    }
}

fn agents() -> impl Strategy<Value = Agent> {
    let workers = prop_oneof![1usize..10, 10usize..200];
    (workers, 1_000u64..10_000_000, 0.0..=1.0).prop_map(|(workers, mean, spread)| Agent {
        workers,
        mean,
        spread,
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded() })]

    #[test]
    fn it_keeps_any_agent_busy_and_its_queue_short(earlier in agents(), agent in agents(), seed: u64) {
        let mut capacity = Capacity::default();
        for agent in [earlier, agent] {
            run(&mut capacity, agent, 10_000, seed);
            let settled = run(&mut capacity, agent, 20_000, !seed);
            prop_assert!(settled.throughput > 0.9 && settled.slowdown < 2.5, "{settled:?}");
        }
    }

    #[test]
    fn no_history_shuts_the_agent_off(calls in prop::collection::vec((0usize..3, 0u64..9, 1usize..99), 0..2000)) {
        let mut capacity = Capacity::default();
        for (ending, digits, load) in calls {
            let (before, ending) = (capacity.limit(), [Ending::Answered, Ending::Refused, Ending::Unanswered][ending]);
            capacity.ended(ending, Duration::from_nanos(20u64.pow(digits as u32) - 1), load.min(before), load - 1);
            prop_assert!(capacity.limit() >= 1);
        }
    }
}

#[test]
fn an_agent_with_room_is_not_held_back_for_long() {
    let has_climbed = |&seed: &u64| {
        let mut capacity = Capacity::default();
        run(&mut capacity, Agent { workers: 5000, mean: 1_000_000, spread: 1.0 }, 2000, seed);
        capacity.limit() > 4 * FIRST_LIMIT
    };
    assert!((0..20).filter(has_climbed).count() >= 18);
}

#[test]
fn a_sudden_overload_is_seen_within_a_few_rounds() {
    let has_shrunk = |&seed: &u64| {
        let mut capacity = Capacity::default();
        run(&mut capacity, Agent { workers: 8, mean: 100_000, spread: 0.3 }, 400, seed);
        capacity.limit() <= 16
    };
    assert!((0..20).filter(has_shrunk).count() >= 18);
}

#[test]
fn it_retreats_from_an_agent_that_refuses_or_never_answers() {
    for ending in [Ending::Refused, Ending::Unanswered] {
        let mut capacity = Capacity::default();
        steady(&mut capacity, ending, usize::MAX);
        assert_eq!(capacity.limit(), 1);
        run(&mut capacity, Agent { workers: 20, mean: 1000, spread: 0.0 }, 400, 0);
        assert!(capacity.limit() >= 20);
    }
}

#[test]
fn light_load_and_impatient_callers_leave_it_alone() {
    let mut capacity = Capacity::default();
    steady(&mut capacity, Ending::Answered, 6);
    assert_eq!(capacity.limit(), FIRST_LIMIT);
    steady(&mut capacity, Ending::Unanswered, FIRST_LIMIT);
    assert_eq!(capacity.limit(), FIRST_LIMIT);
}
