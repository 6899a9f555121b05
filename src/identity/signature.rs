//! JSON Web Signatures that are made with the certificate's key, and carry the certificate.
//!
//! A JWT library would parse the key, and the signer's certificate, for each signature. That costs as much as the
//! signature itself, so both are kept parsed here.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self as aws, EcdsaKeyPair, Ed25519KeyPair, ParsedPublicKey, RsaKeyPair};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use foldhash::HashMap;
use jsonwebtoken::{Algorithm, Header};
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::certificate::{Naming, Subject};

const MAX_KNOWN_SIGNERS: usize = 1024;
/// A longer header is parsed each time, so that the table of signers stays small.
const MAX_KNOWN_HEADER: usize = 16 << 10;
const MAX_CHAIN: usize = 8;
const WRONG_SIGNATURE: &str = "its signature is wrong";

pub struct Signatures {
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    /// Made on first use, as most sidecars never sign.
    signing_key: OnceLock<Option<SigningKey>>,
    /// The encoded header for each `typ`.
    own_headers: Mutex<HashMap<&'static str, String>>,
    verifier: Arc<dyn ClientCertVerifier>,
    naming: Naming,
    /// By the encoded header of a signature that was valid.
    known_signers: Mutex<HashMap<Box<[u8]>, Arc<Signer>>>,
}

pub enum SignatureError {
    NotJws,
    /// Its `typ`, which is not the expected one.
    OtherType(String),
    Invalid(String),
}

impl From<&str> for SignatureError {
    fn from(cause: &str) -> Self {
        Self::Invalid(cause.to_owned())
    }
}

/// What a signature's header says.
struct Signer {
    kind: &'static str,
    subject: Subject,
    key: ParsedPublicKey,
    leaf: CertificateDer<'static>,
    intermediates: Vec<CertificateDer<'static>>,
    /// The last second at which its chain was found valid, so that a busy signer's is verified once a second.
    valid_at: AtomicU64,
}

impl Signatures {
    pub(super) fn new(
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
        verifier: Arc<dyn ClientCertVerifier>,
        naming: Naming,
    ) -> Self {
        let (signing_key, own_headers, known_signers) = Default::default();
        Self { chain, key, signing_key, own_headers, verifier, naming, known_signers }
    }

    /// A compact JWS whose `typ` is `kind`.
    pub fn sign(&self, kind: &'static str, claims: &impl Serialize) -> Result<String, String> {
        let key = self.signing_key.get_or_init(|| SigningKey::parse(&self.key)).as_ref();
        let key = key.ok_or("the certificate's key is not P-256, P-384, Ed25519 or RSA")?;
        let header = || {
            let x5c = Vec::from_iter(self.chain.iter().map(|der| BASE64_STANDARD.encode(der)));
            let header = serde_json::json!({"typ": kind, "alg": key.algorithm(), "x5c": x5c});
            BASE64_URL_SAFE_NO_PAD.encode(header.to_string())
        };
        let claims = serde_json::to_vec(claims).map_err(|error| error.to_string())?;
        let mut token = self.own_headers.lock().entry(kind).or_insert_with(header).clone();
        token.reserve(2 * claims.len());
        token.push('.');
        BASE64_URL_SAFE_NO_PAD.encode_string(claims, &mut token);
        let signature = key.sign(token.as_bytes()).ok_or("the certificate's key has failed to sign")?;
        token.push('.');
        BASE64_URL_SAFE_NO_PAD.encode_string(signature, &mut token);
        Ok(token)
    }

    /// The signer and the claims of a JWS whose `typ` is `kind`. The certificate must have been valid at the second
    /// that `signed_at` reads from them, so it is for the caller to bound how long ago that may be.
    ///
    /// `is_vouched_for` says that the same certificate's key has signed a digest of `token`, which is then as good as
    /// its own signature.
    pub fn verify<C: DeserializeOwned>(
        &self,
        kind: &'static str,
        token: &[u8],
        is_vouched_for: bool,
        signed_at: fn(&C) -> u64,
    ) -> Result<(Subject, C), SignatureError> {
        let mut dots = memchr::memchr_iter(b'.', token);
        let (Some(first), Some(second), None) = (dots.next(), dots.next(), dots.next()) else {
            return Err(SignatureError::NotJws);
        };
        let (header, claims, signature) = (&token[..first], &token[first + 1..second], &token[second + 1..]);
        let known = self.known_signers.lock().get(header).filter(|signer| signer.kind == kind).cloned();
        let is_known = known.is_some();
        let signer = known.map_or_else(|| self.read_signer(kind, token).map(Arc::new), Ok)?;

        if !is_vouched_for {
            let signature = BASE64_URL_SAFE_NO_PAD.decode(signature).map_err(|_| WRONG_SIGNATURE)?;
            signer.key.verify_sig(&token[..second], &signature).map_err(|_| WRONG_SIGNATURE)?;
        }
        // The parser's own text could quote the claims.
        let claims =
            BASE64_URL_SAFE_NO_PAD.decode(claims).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let claims = claims.ok_or("its claims are not those of a seal")?;

        let time = signed_at(&claims);
        if !is_known || signer.valid_at.load(Relaxed) != time {
            let then = UnixTime::since_unix_epoch(Duration::from_secs(time));
            self.verifier
                .verify_client_cert(&signer.leaf, &signer.intermediates, then)
                .map_err(refuse_certificate)?;
            signer.valid_at.store(time, Relaxed);
        }
        let subject = signer.subject.clone();
        if !is_known && header.len() <= MAX_KNOWN_HEADER {
            let mut known = self.known_signers.lock();
            if known.len() >= MAX_KNOWN_SIGNERS {
                known.clear();
            }
            known.insert(header.into(), signer);
        }
        Ok((subject, claims))
    }

    fn read_signer(&self, kind: &'static str, token: &[u8]) -> Result<Signer, SignatureError> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| SignatureError::NotJws)?;
        if header.typ.as_deref() != Some(kind) {
            return Err(SignatureError::OtherType(header.typ.unwrap_or_default()));
        }
        let chain = header.x5c_der().ok().flatten().filter(|chain| chain.len() <= MAX_CHAIN);
        let mut chain = chain.into_iter().flatten().map(CertificateDer::from);
        let leaf = chain.next().ok_or("its `x5c` holds no certificate chain")?;
        let subject = Subject::from_der(&leaf, &self.naming).map_err(refuse_certificate)?;
        let key = public_key(&leaf, &header)?;
        Ok(Signer { kind, subject, key, leaf, intermediates: chain.collect(), valid_at: 0.into() })
    }
}

fn refuse_certificate(cause: impl std::fmt::Display) -> SignatureError {
    SignatureError::Invalid(format!("its certificate is refused: {cause}"))
}

fn public_key(certificate: &[u8], header: &Header) -> Result<ParsedPublicKey, SignatureError> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).map_err(refuse_certificate)?;
    let algorithm: &'static dyn aws::VerificationAlgorithm = match header.alg {
        _ if header.crit.is_some() => {
            return Err("it has a `crit` header, and no extension is known here".into());
        }
        Algorithm::ES256 => &aws::ECDSA_P256_SHA256_FIXED,
        Algorithm::ES384 => &aws::ECDSA_P384_SHA384_FIXED,
        Algorithm::EdDSA => &aws::ED25519,
        Algorithm::RS256 => &aws::RSA_PKCS1_2048_8192_SHA256,
        _ => return Err("its `alg` is not ES256, ES384, EdDSA or RS256".into()),
    };
    ParsedPublicKey::new(algorithm, &parsed.public_key().subject_public_key.data)
        .map_err(|_| WRONG_SIGNATURE.into())
}

enum SigningKey {
    Ecdsa(Algorithm, EcdsaKeyPair),
    Ed25519(Ed25519KeyPair),
    Rsa(RsaKeyPair),
}

impl SigningKey {
    fn parse(key: &PrivateKeyDer) -> Option<Self> {
        let der = key.secret_der();
        let ecdsa =
            |name, curve| Some(Self::Ecdsa(name, EcdsaKeyPair::from_private_key_der(curve, der).ok()?));
        ecdsa(Algorithm::ES256, &aws::ECDSA_P256_SHA256_FIXED_SIGNING)
            .or_else(|| ecdsa(Algorithm::ES384, &aws::ECDSA_P384_SHA384_FIXED_SIGNING))
            .or_else(|| Ed25519KeyPair::from_pkcs8(der).ok().map(Self::Ed25519))
            .or_else(|| {
                RsaKeyPair::from_pkcs8(der).or_else(|_| RsaKeyPair::from_der(der)).ok().map(Self::Rsa)
            })
    }

    fn algorithm(&self) -> Algorithm {
        match self {
            Self::Ecdsa(algorithm, _) => *algorithm,
            Self::Ed25519(_) => Algorithm::EdDSA,
            Self::Rsa(_) => Algorithm::RS256,
        }
    }

    fn sign(&self, message: &[u8]) -> Option<Vec<u8>> {
        match self {
            Self::Ecdsa(_, key) => Some(key.sign(&SystemRandom::new(), message).ok()?.as_ref().to_vec()),
            Self::Ed25519(key) => Some(key.try_sign(message).ok()?.as_ref().to_vec()),
            Self::Rsa(key) => {
                let mut signature = vec![0; key.public_modulus_len()];
                key.sign(&aws::RSA_PKCS1_SHA256, &SystemRandom::new(), message, &mut signature).ok()?;
                Some(signature)
            }
        }
    }
}
