//! A member of a consumer group, on a thread of its own, as librdkafka blocks.
//!
//! Messages end in any order, so a partition's offset moves only up to the oldest that is not acknowledged.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use futures_util::future::BoxFuture;
use parking_lot::{Condvar, Mutex};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaResult, RDKafkaErrorCode as Kafka};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{ClientContext, Message, Offset, TopicPartitionList};
use tokio::sync::mpsc;

use super::TIMEOUT;
use crate::delivery::brokers::driver::{HANDOVER_TIMEOUT, IncomingMessage, Lease, broker_error};
use crate::delivery::brokers::fingerprint::Fingerprint;
use crate::envelope::unix_time;
use crate::error::Result;

const POLL_TIMEOUT: Duration = Duration::from_millis(50);
/// Pausing drops what was fetched, so a reader at its prefetch limit waits this long first.
const PAUSE_AFTER: Duration = Duration::from_secs(1);

/// A new subscriber gets the events from now on, and not all that the topic retains.
pub fn start_at_the_end(consumer: &BaseConsumer<GroupMember>, topic: &str) -> KafkaResult<()> {
    let (metadata, mut all) = (consumer.fetch_metadata(Some(topic), TIMEOUT)?, TopicPartitionList::new());
    for partition in metadata.topics().iter().flat_map(|topic| topic.partitions()) {
        all.add_partition(topic, partition.id());
    }
    let mut ends = consumer.committed_offsets(all, TIMEOUT)?;
    if ends.elements().iter().all(|partition| partition.offset() == Offset::Invalid) {
        ends.set_all_offsets(Offset::End)?;
        consumer.commit(&consumer.offsets_for_times(ends, TIMEOUT)?, CommitMode::Sync)?;
    }
    Ok(())
}

/// What a subscription's thread shares with its leases.
pub struct GroupMember {
    topic: String,
    state: Mutex<MemberState>,
    settled: Condvar,
}

#[derive(Default)]
struct MemberState {
    partitions: HashMap<i32, Partition>,
    leases: usize,
    /// Partitions were taken away while their messages were being worked on.
    has_lost_partitions: bool,
    is_paused: bool,
    /// During a rebalance, the library does not notice that its session has timed out.
    is_revoking: bool,
    /// Since when, from the Unix epoch, this member has had all partitions.
    alone_since: Option<Duration>,
}

#[derive(Default)]
struct Partition {
    /// Its end when it was assigned. Kafka does not say which messages before that a reader has had.
    fresh_from: Option<i64>,
    unacknowledged: BTreeSet<i64>,
    next: i64,
}

impl GroupMember {
    pub fn new(topic: &str) -> Self {
        Self { topic: topic.to_owned(), state: Mutex::default(), settled: Condvar::new() }
    }

    fn set_paused(&self, consumer: &BaseConsumer<Self>, pause: bool) -> KafkaResult<()> {
        if std::mem::replace(&mut self.state.lock().is_paused, pause) == pause {
            return Ok(());
        }
        let all = consumer.assignment()?;
        if pause { consumer.pause(&all) } else { consumer.resume(&all) }
    }

    fn assign(&self, consumer: &BaseConsumer<Self>, assigned: &TopicPartitionList) {
        let mut ends = assigned.clone();
        let ends = ends.set_all_offsets(Offset::End).and_then(|()| consumer.offsets_for_times(ends, TIMEOUT));
        let metadata = consumer.fetch_metadata(Some(&self.topic), TIMEOUT);
        let count = metadata.ok().and_then(|metadata| Some(metadata.topics().first()?.partitions().len()));
        let mut state = self.state.lock();
        for end in ends.iter().flat_map(TopicPartitionList::elements) {
            let fresh_from = end.offset().to_raw().filter(|offset| *offset >= 0);
            state.partitions.insert(end.partition(), Partition { fresh_from, ..Default::default() });
        }
        state.alone_since = (count == Some(state.partitions.len())).then(unix_time);
    }

    fn revoke(&self, revoked: &TopicPartitionList) {
        let mut state = self.state.lock();
        (state.alone_since, state.is_revoking) = (None, true);
        // If it has lost its partitions already, it is only leaving the group.
        self.settled.wait_while_for(
            &mut state,
            |state| state.leases > 0 && !state.has_lost_partitions,
            HANDOVER_TIMEOUT,
        );
        state.has_lost_partitions |= state.leases > 0;
        state.is_revoking = false;
        for partition in revoked.elements() {
            state.partitions.remove(&partition.partition());
        }
    }
}

impl ClientContext for GroupMember {}

impl ConsumerContext for GroupMember {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        // librdkafka keeps a partition paused when it is revoked, and would assign it so again.
        let is_stuck = self.set_paused(consumer, false).is_err();
        // After a session's timeout, other members may have the partitions already.
        if is_stuck || consumer.assignment_lost() {
            self.state.lock().has_lost_partitions = true;
        }
        match rebalance {
            Rebalance::Assign(assigned) => self.assign(consumer, assigned),
            Rebalance::Revoke(revoked) => self.revoke(revoked),
            Rebalance::Error(_) => self.state.lock().has_lost_partitions = true,
        }
    }
}

/// Runs until the stream is dropped or the subscription fails, and then waits for the leases.
pub fn read(
    consumer: Arc<BaseConsumer<GroupMember>>,
    prefetch: usize,
    messages: mpsc::UnboundedSender<Result<IncomingMessage>>,
) {
    let (group, mut has_warned) = (consumer.context().clone(), false);
    while !messages.is_closed() && !group.state.lock().has_lost_partitions {
        let is_at_limit = |state: &mut MemberState| state.leases >= prefetch;
        let is_full =
            group.settled.wait_while_for(&mut group.state.lock(), is_at_limit, PAUSE_AFTER).timed_out();
        // It must go on polling, or the group would take it for dead.
        if group.set_paused(&consumer, is_full).is_err() {
            break;
        }
        match consumer.poll(POLL_TIMEOUT) {
            Some(Ok(message)) => drop(messages.send(Ok(incoming(&consumer, &message)))),
            Some(Err(error)) => match error.rdkafka_error_code() {
                // One of the cluster's servers is unreachable, which the library deals with.
                Some(Kafka::BrokerTransportFailure) => {}
                // A damaged batch, which a server checks for when it is published. The other partitions go on.
                Some(Kafka::BadCompression | Kafka::BadMessage | Kafka::NotImplemented) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(address = group.topic, cause = %error, "a partition has an unreadable batch");
                    }
                }
                _ => drop(messages.send(Err(broker_error(error)))),
            },
            None => {}
        }
    }
    drop(messages);
    // Until it leaves the group, no other replica gets its partitions.
    let mut state = group.state.lock();
    group.settled.wait_while_for(
        &mut state,
        |state| state.leases > 0 && !state.has_lost_partitions,
        HANDOVER_TIMEOUT,
    );
    state.has_lost_partitions = true;
}

fn incoming(consumer: &Arc<BaseConsumer<GroupMember>>, message: &BorrowedMessage) -> IncomingMessage {
    let (mut state, offset) = (consumer.context().state.lock(), message.offset());
    state.leases += 1;
    let partition = state.partitions.entry(message.partition()).or_default();
    partition.unacknowledged.insert(offset);
    partition.next = offset + 1;
    // Any header may be `CAUSE_HEADER`. The library panics on reading a name that is not UTF-8.
    let was_dead = message.headers().is_some_and(|headers| headers.count() > 0);
    IncomingMessage {
        document: Bytes::copy_from_slice(message.payload().unwrap_or_default()),
        unreadable: None,
        redelivered: Some(was_dead || partition.fresh_from.is_none_or(|fresh| offset < fresh)),
        lease: Box::new(KafkaLease {
            consumer: Arc::downgrade(consumer),
            group: consumer.context().clone(),
            position: (message.partition(), offset),
        }),
    }
}

struct KafkaLease {
    /// Weak, so that it is the thread that closes it, which blocks.
    consumer: std::sync::Weak<BaseConsumer<GroupMember>>,
    group: Arc<GroupMember>,
    position: (i32, i64),
}

impl Lease for KafkaLease {
    /// The library's heartbeats extend it, and the stream ends when they go unanswered.
    fn extend(&self) -> BoxFuture<'_, bool> {
        Box::pin(async { !self.group.state.lock().is_revoking })
    }

    fn is_first<'a>(&'a self, message: &'a Fingerprint) -> BoxFuture<'a, Result<bool>> {
        let alone_since = self.group.state.lock().alone_since;
        Box::pin(async move { Ok(alone_since.is_some_and(|since| since <= message.published)) })
    }

    fn acknowledge(self: Box<Self>) -> BoxFuture<'static, ()> {
        let (topic, (number, offset)) = (&self.group.topic, &self.position);
        if let Some(consumer) = self.consumer.upgrade()
            && let Some(partition) = self.group.state.lock().partitions.get_mut(number)
            && partition.unacknowledged.remove(offset)
        {
            let (mut offsets, resume_at) =
                (TopicPartitionList::new(), *partition.unacknowledged.first().unwrap_or(&partition.next));
            let _ = offsets.add_partition_offset(topic, *number, Offset::Offset(resume_at));
            let _ = consumer.store_offsets(&offsets);
        }
        Box::pin(async {})
    }
}

impl Drop for KafkaLease {
    fn drop(&mut self) {
        self.group.state.lock().leases -= 1;
        self.group.settled.notify_all();
    }
}
