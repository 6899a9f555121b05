//! Follows one agent's listing, by a long poll of one of its instances.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::Entry;
use super::roster::Target;
use crate::config::{Dial, Limits, SharedConfig, Size};
use crate::discovery::{Discovery, Endpoint};
use crate::error::{Class, Code, Error, Result};
use crate::identity::Identity;
use crate::listen::inspection::client::{InspectionClient, MAX_CONCURRENT_QUERIES};
use crate::skills::{CONTROL, Listing, ListingRequest, ListingResponse, MAX_LISTING};
use crate::timeout;
use crate::transport::BodyBuffer;

/// For the JSON of all listings together.
const MAX_TOTAL: usize = 256 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Longer than a long poll and a load of the agent's skills together.
const POLL_TIMEOUT: Duration = Duration::from_secs(45);
/// The pause doubles from the first to the second while an agent fails.
const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(3);

/// `None` until the first answer. An error means that the agent is not for this caller to see.
pub type Answer = Option<Result<Arc<Entry>>>;

/// What all watchers share.
pub struct Sources {
    pub config: SharedConfig,
    pub discovery: Arc<Discovery>,
    pub changes: watch::Sender<u64>,
    identity: Arc<Identity>,
    /// Its own, so that listings neither starve calls nor depend on their limits.
    buffer: BodyBuffer,
    /// A permit for each byte.
    memory: Arc<Semaphore>,
    handshakes: Semaphore,
}

impl Sources {
    pub fn new(config: SharedConfig, identity: Arc<Identity>, discovery: Arc<Discovery>) -> Self {
        let limits =
            Limits { held_body: Size(MAX_LISTING), held_total: Size(4 * MAX_LISTING), ..Limits::default() };
        Self {
            config,
            discovery,
            changes: watch::Sender::default(),
            identity,
            buffer: BodyBuffer::new(&limits),
            memory: Arc::new(Semaphore::new(MAX_TOTAL)),
            handshakes: Semaphore::new(MAX_CONCURRENT_QUERIES),
        }
    }

    pub fn count_change(&self) {
        self.changes.send_modify(|count| *count += 1);
    }
}

pub struct Watcher {
    answers: watch::Receiver<Answer>,
    started: Instant,
    /// When it was last asked for, or listed.
    pub used: Instant,
    _task: AbortOnDropHandle<()>,
}

impl Watcher {
    pub fn start(sources: Arc<Sources>, target: Target, first: Dial) -> Self {
        let (answer, answers) = watch::channel(None);
        let task =
            WatchTask { sources, target, answer, version: None, memory: None, refusing: HashMap::default() };
        Self {
            answers,
            started: Instant::now(),
            used: Instant::now(),
            _task: AbortOnDropHandle::new(tokio::spawn(task.run(first))),
        }
    }

    pub fn answers(&self) -> watch::Receiver<Answer> {
        self.answers.clone()
    }

    pub fn entry(&self) -> Option<Arc<Entry>> {
        self.answers.borrow().clone()?.ok()
    }

    /// Whether it has no answer yet, and has run for less than `age`.
    pub fn is_new(&self, age: Duration) -> bool {
        self.answers.borrow().is_none() && self.started.elapsed() < age
    }
}

struct WatchTask {
    sources: Arc<Sources>,
    target: Target,
    answer: watch::Sender<Answer>,
    /// Of the listing in `answer`, if that is as an instance gave it.
    version: Option<String>,
    memory: Option<OwnedSemaphorePermit>,
    /// Instances that refuse are asked again and again, so their connections are kept.
    refusing: HashMap<Dial, InspectionClient>,
}

/// An instance's answer, with its size.
struct Polled(ListingResponse, usize);

impl WatchTask {
    async fn run(mut self, first: Dial) {
        let (mut addresses, mut pause) = (vec![first], MIN_PAUSE);
        // The first address is only a hint, so its failure is not yet the agent's.
        if let Ok((client, polled)) = self.ask_any(&addresses).await
            && polled.is_up()
        {
            self.follow(&client, polled, false).await;
        }
        loop {
            addresses = self.addresses().await.unwrap_or(addresses);
            let began = Instant::now();
            match self.ask_any(&addresses).await {
                Ok((client, polled)) => self.follow(&client, polled, addresses.len() == 1).await,
                Err(error) => self.fail(error),
            }
            pause = if began.elapsed() > MAX_PAUSE { MIN_PAUSE } else { (pause * 2).min(MAX_PAUSE) };
            tokio::time::sleep(pause).await;
        }
    }

    /// `None` if discovery fails.
    async fn addresses(&self) -> Option<Vec<Dial>> {
        if let Some(address) = &self.target.address {
            return Some(vec![address.clone()]);
        }
        let found = self
            .sources
            .discovery
            .resolve(&self.sources.config.load_full(), &self.target.agent)
            .await
            .ok()?;
        Some(found.endpoints.into_iter().map(|endpoint| endpoint.address).collect())
    }

    /// The answer of the first instance that is up, or else of one that is down, or else a refusal.
    async fn ask_any(&mut self, addresses: &[Dial]) -> Result<(InspectionClient, Polled)> {
        self.refusing.retain(|address, _| addresses.contains(address));
        let mut best = Err(Code::UnknownAgent.because("it has no instance"));
        for address in addresses {
            match self.ask(address).await {
                Ok((client, polled)) if polled.is_up() => return Ok((client, polled)),
                outcome if outcome.is_ok() || best.as_ref().is_err_and(|error| !is_refusal(error)) => {
                    best = outcome
                }
                _ => {}
            }
        }
        best
    }

    async fn ask(&mut self, address: &Dial) -> Result<(InspectionClient, Polled)> {
        let client = match self.refusing.remove(address) {
            Some(client) => client,
            None => self.dial(address).await?,
        };
        match self.poll(&client, None).await {
            Err(error) if is_refusal(&error) => {
                self.refusing.insert(address.clone(), client);
                Err(error)
            }
            polled => Ok((client, polled?)),
        }
    }

    async fn dial(&self, address: &Dial) -> Result<InspectionClient> {
        let endpoint = Endpoint { agent: self.target.agent.clone(), address: address.clone() };
        let _permit = self.sources.handshakes.acquire().await;
        let limits = (&self.sources.config.load().limits).into();
        timeout::within(CONNECT_TIMEOUT, InspectionClient::dial(&self.sources.identity, limits, &endpoint))
            .await
    }

    async fn poll(&self, client: &InspectionClient, known: Option<String>) -> Result<Polled> {
        let request = serde_json::to_vec(&ListingRequest { known }).unwrap_or_default();
        let asked = client.post(&self.sources.buffer, CONTROL, request.into(), MAX_LISTING);
        let (response, size) = timeout::within(POLL_TIMEOUT, asked).await?;
        Ok(Polled(response, size))
    }

    /// Publishes the instance's listings until it fails, or is down while another may be up.
    async fn follow(&mut self, client: &InspectionClient, mut polled: Polled, is_only_instance: bool) {
        let mut is_first = true;
        loop {
            let gives_way = !polled.is_up() && !is_only_instance;
            if is_first || !gives_way {
                self.publish(client, polled);
            }
            if gives_way || self.version.is_none() {
                return;
            }
            is_first = false;
            tokio::time::sleep(MIN_PAUSE).await;
            let Ok(next) = self.poll(client, self.version.clone()).await else { return };
            polled = next;
        }
    }

    fn publish(
        &mut self,
        client: &InspectionClient,
        Polled(ListingResponse { version, listing }, size): Polled,
    ) {
        let Some(listing) = listing.filter(|_| self.version.as_ref() != Some(&version)) else { return };
        self.memory = None;
        self.memory = self.sources.memory.clone().try_acquire_many_owned(size as u32).ok();
        if self.memory.is_none() {
            let cause = format!("the catalog is full, with {} MiB of skills", MAX_TOTAL >> 20);
            return self.fail(Code::TooLarge.because(cause));
        }
        self.version = Some(version);
        self.set(Ok(Arc::new(Entry { agent: client.agent.clone(), listing })));
    }

    fn fail(&mut self, error: Error) {
        self.version = None;
        let last = self.answer.borrow().clone();
        if is_refusal(&error) {
            self.memory = None;
            if !last.is_some_and(|last| last.is_err_and(|last| last.code == error.code)) {
                self.set(Err(error));
            }
            return;
        }
        // A sidecar that does not understand the question is running.
        let (up, cause) = (error.code.class() == Class::Business, Some(error.detail.clone()));
        let last = match last {
            // An agent that is not for this caller does not become so by going down.
            Some(Err(_)) if !up => return,
            last => last.and_then(Result::ok),
        };
        if last.as_ref().is_none_or(|last| (last.up, &last.error) != (up, &cause)) {
            let agent = last.as_ref().map_or(&self.target.agent, |last| &last.agent).clone();
            let listing = last.map(|last| last.listing.clone()).unwrap_or_default();
            self.set(Ok(Arc::new(Entry { agent, listing: Listing { up, error: cause, ..listing } })));
        }
    }

    fn set(&self, answer: Result<Arc<Entry>>) {
        self.answer.send_replace(Some(answer));
        self.sources.count_change();
    }
}

/// Whether the agent is not for this caller to see.
fn is_refusal(error: &Error) -> bool {
    matches!(error.code, Code::Forbidden | Code::NotFound)
}

impl Polled {
    /// An answer with no listing says that nothing has changed.
    fn is_up(&self) -> bool {
        self.0.listing.as_ref().is_none_or(|listing| listing.up)
    }
}
