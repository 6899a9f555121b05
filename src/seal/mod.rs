//! Signs a message with this sidecar's certificate, and encrypts it to its readers. See docs/guides/sealing.md.

mod chain;
mod cipher;
mod claims;
mod cover;
mod format;
mod hop;
mod keys;
mod level;
mod refusal;
mod sealer;
mod sign;
mod verify;

pub use self::chain::BatchVerifier;
pub use self::claims::SealKind;
pub use self::hop::{is_stream, needs_opening};
pub use self::level::{is_sealed, level_for, require_level, topic_level};
pub use self::refusal::log_refusal;
pub use self::sealer::{OpenedMessage, SealOptions, Sealer};
pub use self::verify::{MAX_CLOCK_SKEW_SECS, SignedClaims};
