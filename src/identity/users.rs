//! Signs and verifies the statements in which a gateway says who a call's user is.

use super::{Identity, SignatureError};
use crate::envelope::{StatementClaims, User, UserClaims};
use crate::error::{Code, Result};

/// The `typ` of a statement. Any change to its claims needs a new one.
const FORMAT: &str = "a2a-sidecar-user-1";
const MAX_VERIFIED: usize = 16_384;

impl Identity {
    /// Signs a statement. Keep the user for their later calls, until it `needs_renewal`.
    pub fn vouch_for(&self, claims: &UserClaims) -> Result<User> {
        let token = self.current.load().signatures.sign(FORMAT, &StatementClaims::new(&self.agent, claims));
        User::from_own_statement(&token.map_err(|cause| {
            Code::IdentityMismatch.because(format!("this gateway cannot sign: {cause}")).key("identity.key")
        })?)
    }

    /// Checks that the gateway which a statement names has signed it, with a certificate that was valid at its date.
    /// It is for the caller to bound how long ago that may be.
    pub fn verify_statement(&self, user: &User) -> Result<(), String> {
        let (credentials, statement) = (self.current.load(), user.statement());
        if credentials.verified_statements.lock().contains(&statement.digest) {
            return Ok(());
        }
        let token = statement.token.as_bytes();
        let verified =
            credentials.signatures.verify(FORMAT, token, false, |claims: &StatementClaims| claims.iat);
        let (signer, _) = verified.map_err(|error| match error {
            SignatureError::Invalid(cause) => cause,
            _ => format!("it is not a JWS of the type {FORMAT}"),
        })?;
        if signer.agent != statement.gateway {
            return Err(format!("it names {}, but is signed by {}", statement.gateway, signer.agent));
        }
        let mut verified = credentials.verified_statements.lock();
        if verified.len() >= MAX_VERIFIED {
            verified.clear();
        }
        verified.insert(statement.digest);
        Ok(())
    }
}
