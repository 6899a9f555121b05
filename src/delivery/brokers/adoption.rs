//! Reads the reply addresses of the stores that this one has taken over, while a task that they granted is open. Its
//! replica knows no other address, and no other replica could answer in its place.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio_util::task::AbortOnDropHandle;

use super::address::Address;
use super::consumer::Consumer;
use super::publisher::Publisher;
use crate::delivery::outbox::Outbox;
use crate::delivery::services::{Lifecycle, Services};

/// How long an address is still read after its last task has ended.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub async fn read_replies(
    services: Arc<Services>,
    lifecycle: Lifecycle,
    publisher: Arc<Publisher>,
    consumer: Arc<Consumer>,
    outbox: Arc<Outbox>,
) {
    let mut readers = HashMap::default();
    loop {
        let stores = outbox.granting_stores().await;
        readers.retain(|store, _| stores.contains(store));
        for store in stores {
            let address = Address::replies(&services.config.load().agent, store);
            let read = |client| consumer.clone().run(client, address.clone(), lifecycle.recovered.clone());
            readers.entry(store).or_insert_with(|| {
                let reads = publisher.clients.values().cloned().map(read);
                Vec::from_iter(reads.map(|read| AbortOnDropHandle::new(tokio::spawn(read))))
            });
        }
        tokio::select! {
            () = outbox.took_over.notified() => {}
            () = tokio::time::sleep(CHECK_INTERVAL), if !readers.is_empty() => {}
        }
    }
}
