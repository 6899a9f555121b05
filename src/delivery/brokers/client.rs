//! Keeps a connection to one broker, and opens a new one after any failure.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use foldhash::HashMap;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use super::address::{Address, AddressKind};
use super::driver::{Driver, MessageStream, OutgoingMessage, broker_error};
use crate::config::{self, BrokerKind, Seal};
use crate::error::{Class, Code, Delivered, Error, Result};
use crate::timeout;

/// For connecting, and for each answer of the broker. Creating many replicated queues can take seconds.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(20);
/// Past this many addresses, all are declared again.
const MAX_DECLARED: usize = 4096;

pub struct BrokerClient {
    pub name: String,
    pub config: config::Broker,
    current: ArcSwap<BrokerConnection>,
    /// Cancelled once this store needs its reply address, which some brokers would keep for good.
    pub awaits_replies: CancellationToken,
    pub published: AtomicU64,
    pub consumed: AtomicU64,
    pub dead_lettered: AtomicU64,
}

/// One attempt at connecting. All who wait for it share its result.
#[derive(Default)]
pub struct BrokerConnection {
    driver: OnceCell<Result<Box<dyn Driver>>>,
    declared: Mutex<HashMap<String, Arc<OnceCell<Result<()>>>>>,
}

impl BrokerClient {
    pub fn new(name: &str, config: &config::Broker) -> Arc<Self> {
        let (current, published, consumed, dead) = Default::default();
        Arc::new(Self {
            name: name.to_owned(),
            config: config.clone(),
            current,
            awaits_replies: CancellationToken::new(),
            published,
            consumed,
            dead_lettered: dead,
        })
    }

    pub fn is_up(&self) -> bool {
        matches!(self.current.load().driver.get(), Some(Ok(_)))
    }

    /// Without a signature, a message's sender is only what the broker says.
    pub fn min_seal(&self) -> Seal {
        if self.config.trusted { Seal::None } else { Seal::Sign }
    }

    pub async fn connect(&self) -> Result<()> {
        let connection = self.current.load_full();
        self.driver(&connection).await.map(drop).map_err(|error| self.connection_failed(&connection, error))
    }

    /// Refuses a message that the broker would refuse for its size.
    pub fn check_size(&self, bytes: usize) -> Result<()> {
        let (name, limit) = (&self.name, self.config.max_message());
        if bytes > limit.0 {
            return Err(Code::TooLarge
                .because(format!(
                    "the broker {name} takes messages of up to {limit}, and this has {bytes} bytes"
                ))
                .key(format!("brokers.{name}.max_message")));
        }
        Ok(())
    }

    pub async fn publish(&self, to: &Address, message: &OutgoingMessage) -> Result<()> {
        let connection = self.current.load_full();
        let publish = async {
            let published = with_timeout(self.declared(&connection, to).await?.publish(to, message)).await;
            published.map_err(|error| match error.code {
                Code::TooLarge => error,
                _ => error.delivered(Delivered::Maybe),
            })
        };
        publish.await.map_err(|error| self.connection_failed(&connection, error))?;
        self.published.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Tries once to publish to an address that may not exist, or may be forbidden. It declares nothing for that
    /// address, and a failure does not count against the connection.
    pub async fn try_publish(&self, to: &Address, message: &OutgoingMessage) {
        if let Ok(broker) = self.driver(&self.current.load_full()).await
            && with_timeout(broker.try_publish(to, message)).await.is_ok()
        {
            self.published.fetch_add(1, Relaxed);
        }
    }

    /// Makes an address keep its messages for a reader that is not reading yet.
    pub async fn register(&self, address: &Address) -> Result<()> {
        let connection = self.current.load_full();
        let register = async {
            let broker = self.declared(&connection, address).await?;
            if address.kind == AddressKind::Topic {
                with_timeout(broker.register(address)).await
            } else {
                Ok(())
            }
        };
        register.await.map_err(|error| self.connection_failed(&connection, error))
    }

    /// Also returns the connection, for `connection_failed` if the stream ends.
    pub async fn consume(
        &self,
        from: &Address,
        prefetch: u16,
    ) -> Result<(MessageStream, Arc<BrokerConnection>)> {
        let connection = self.current.load_full();
        let consume =
            async { with_timeout(self.declared(&connection, from).await?.consume(from, prefetch)).await };
        let messages = consume.await.map_err(|error| self.connection_failed(&connection, error))?;
        Ok((messages, connection))
    }

    /// Discards the connection that an error came from, unless the message was at fault.
    pub fn connection_failed(&self, connection: &Arc<BrokerConnection>, error: Error) -> Error {
        if error.code.class() != Class::Business {
            self.current.compare_and_swap(connection, Arc::default());
        }
        error.about(format_args!("the broker {}", self.name)).key(format!("brokers.{}", self.name))
    }

    async fn driver<'a>(&self, connection: &'a BrokerConnection) -> Result<&'a dyn Driver> {
        let made = connection.driver.get_or_init(|| self.dial()).await;
        made.as_deref().map_err(Error::clone)
    }

    /// Boxed, as the clients' types would exceed the compiler's recursion limit in every future that awaits this.
    fn dial(&self) -> BoxFuture<'_, Result<Box<dyn Driver>>> {
        Box::pin(with_timeout(dial(&self.config)))
    }

    async fn declared<'a>(
        &self,
        connection: &'a BrokerConnection,
        address: &Address,
    ) -> Result<&'a dyn Driver> {
        let broker = self.driver(connection).await?;
        let once = {
            let mut declared = connection.declared.lock();
            if declared.len() >= MAX_DECLARED {
                declared.clear();
            }
            declared.entry(address.name.clone()).or_default().clone()
        };
        let made = once.get_or_init(|| with_timeout(broker.declare(address))).await.clone();
        made.map(|()| broker).map_err(|error| error.about(format_args!("cannot create {}", address.name)))
    }
}

async fn dial(config: &config::Broker) -> Result<Box<dyn Driver>> {
    let (kind, url) = config.server();
    let broker = match kind {
        #[cfg(feature = "nats")]
        BrokerKind::Nats => super::nats::connect(url, config).await,
        #[cfg(feature = "amqp")]
        BrokerKind::Amqp => super::amqp::connect(url, config).await,
        #[cfg(feature = "kafka")]
        BrokerKind::Kafka => super::kafka::connect(url, config).await,
        #[cfg(feature = "pulsar")]
        BrokerKind::Pulsar => super::pulsar::connect(url, config).await,
        #[cfg(not(all(feature = "amqp", feature = "kafka", feature = "nats", feature = "pulsar")))]
        _ => Err(broker_error("this build lacks its cargo feature")),
    };
    broker.map_err(|error| error.about(format_args!("cannot connect to {url}")))
}

async fn with_timeout<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout::within_or(OPERATION_TIMEOUT, work, || broker_error(timeout::no_answer(OPERATION_TIMEOUT))).await
}
