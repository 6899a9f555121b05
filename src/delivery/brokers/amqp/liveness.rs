//! Asks whether a queue still hears its consumers. lapin's heartbeats take up to 20 s to tell, and a channel stays open
//! when its node is cut off from a quorum queue's leader.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use lapin::Channel;
use lapin::options::QueueDeclareOptions;
use lapin::types::ShortString;
use parking_lot::Mutex;
use tokio::time::Instant;

/// All of a channel's messages share an answer for this long, as the server serves its requests one at a time.
const SHARED_FOR: Duration = Duration::from_secs(1);

type Answer = Shared<BoxFuture<'static, bool>>;

#[derive(Default)]
pub struct Liveness(Mutex<Option<(Instant, Answer)>>);

impl Liveness {
    pub fn check(&self, channel: &Channel, queue: &ShortString) -> Answer {
        let mut last = self.0.lock();
        last.take_if(|(asked, _)| asked.elapsed() > SHARED_FOR);
        let ask = || {
            let (channel, queue) = (channel.clone(), queue.clone());
            let answer = async move {
                let passive = QueueDeclareOptions { passive: true, ..Default::default() };
                // A node that gets no answer from the leader says that there is no consumer.
                let declared = channel.queue_declare(queue, passive, Default::default()).await;
                declared.is_ok_and(|queue| queue.consumer_count() > 0)
            };
            (Instant::now(), answer.boxed().shared())
        };
        last.get_or_insert_with(ask).1.clone()
    }
}
