//! The user of an event on a broker. The event is for whoever subscribes, but its statement only for sidecars. So that
//! travels as a sealed document of its own, which is encrypted to the subscribers that its publisher knows.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName};

use crate::config::{Config, Seal};
use crate::delivery::services::Services;
use crate::delivery::topics;
use crate::envelope::document::{self, DocumentParts};
use crate::envelope::{HeaderText, Topic, User, names};
use crate::error::{Code, Result};
use crate::seal::{SealKind, SealOptions, Sealer};
use crate::transport::Call;

/// A release that does not know it removes it, like every header with this prefix.
const SEALED_USER: HeaderName = HeaderName::from_static("sidecar-sealed-user");

/// Moves the user out of the event's envelope, into a header.
pub async fn seal(
    services: &Services,
    config: &Config,
    topic: &Topic,
    event: &mut Call,
    lifetime: Duration,
) -> Result<()> {
    let (sealer, Some(user)) = (&services.outbound.sealer, event.envelope.user.take()) else { return Ok(()) };
    let mut readers = Vec::new();
    for subscriber in topics::subscribers(&services.discovery, config, topic).await? {
        match sealer.missing_key(config, &subscriber, true).await {
            None => readers.push(subscriber),
            Some(error) => {
                tracing::warn!(%topic, %subscriber, cause = error.detail, "an event goes without its user");
            }
        }
    }
    if readers.is_empty() {
        return Ok(());
    }
    let headers = HeaderMap::from_iter([
        (names::MESSAGE_ID, event.envelope.message_id.header()),
        (names::RECIPIENT, event.envelope.recipient.header().clone()),
    ]);
    let options = SealOptions {
        level: Seal::Encrypt,
        kind: SealKind::User,
        readers: &readers,
        lifetime,
        address: None,
    };
    let sealed = sealer.seal(DocumentParts { headers, body: user.to_stored().into() }, options).await?;
    let sealed = document::write(&sealed.headers, &sealed.body);
    event.head.headers.insert(SEALED_USER, HeaderText::new(&String::from_utf8_lossy(&sealed)).into());
    Ok(())
}

/// The reverse of `seal`. An event whose user is not encrypted to this agent goes on without one.
pub async fn open(sealer: &Sealer, config: &Config, event: &mut Call) -> Result<()> {
    let Some(sealed) = event.head.headers.remove(SEALED_USER) else { return Ok(()) };
    let sealed = Bytes::from(HeaderText::from(sealed).decode().into_owned());
    let opened = match sealer.open(document::parse(&sealed, config.limits.json_depth)?, SealKind::User).await
    {
        // The sealer has logged it.
        Err(error) if error.code == Code::Forbidden => return Ok(()),
        opened => opened?,
    };
    let has = |name: HeaderName, value: &[u8]| opened.parts.headers.get(name).is_some_and(|own| own == value);
    let envelope = &mut event.envelope;
    if opened.sender != envelope.sender
        || !has(names::MESSAGE_ID, envelope.message_id.encoded())
        || !has(names::RECIPIENT, envelope.recipient.header().as_bytes())
    {
        return Err(Code::Forbidden.because("the event's user was sealed for another event"));
    }
    envelope.user = Some(User::read(&opened.parts.body)?);
    Ok(())
}
