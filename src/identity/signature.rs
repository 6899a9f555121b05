//! JSON Web Signatures that are made with the certificate's key, and carry the certificate.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED_SIGNING, ECDSA_P384_SHA384_FIXED_SIGNING, EcdsaKeyPair, Ed25519KeyPair,
    RsaKeyPair,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use foldhash::HashMap;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::certificate::{Naming, Subject};

const MAX_VERIFIED_CHAINS: usize = 1024;
const MAX_CHAIN: usize = 8;

pub struct Signatures {
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    /// Made on first use, as most sidecars never sign.
    signer: OnceLock<Option<(Algorithm, EncodingKey)>>,
    verifier: Arc<dyn ClientCertVerifier>,
    naming: Naming,
    /// For each chain, the last second at which it was found valid, so that a busy signer's is verified once a
    /// second.
    verified_chains: Mutex<HashMap<Vec<CertificateDer<'static>>, u64>>,
}

impl Signatures {
    pub(super) fn new(
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
        verifier: Arc<dyn ClientCertVerifier>,
        naming: Naming,
    ) -> Self {
        Self { chain, key, signer: OnceLock::new(), verifier, naming, verified_chains: Mutex::default() }
    }

    /// A compact JWS whose `typ` is `kind`.
    pub fn sign(&self, kind: &str, claims: &impl Serialize) -> Result<String, String> {
        let signer = self.signer.get_or_init(|| signer(&self.key)).as_ref();
        let (algorithm, key) = signer.ok_or("the certificate's key is not P-256, P-384, Ed25519 or RSA")?;
        let mut header = Header::new(*algorithm);
        header.typ = Some(kind.to_owned());
        header.x5c = Some(self.chain.iter().map(|der| BASE64_STANDARD.encode(der)).collect());
        jsonwebtoken::encode(&header, claims, key).map_err(|error| error.to_string())
    }

    /// The signer and its claims. The certificate must have been valid at the second that `signed_at` reads
    /// from them, so it is for the caller to bound how long ago that may be.
    pub fn verify<C: DeserializeOwned>(
        &self,
        token: &[u8],
        header: &Header,
        signed_at: fn(&C) -> u64,
    ) -> Result<(Subject, C), String> {
        let chain = header.x5c_der().ok().flatten().filter(|chain| chain.len() <= MAX_CHAIN);
        let chain: Vec<_> = chain.into_iter().flatten().map(CertificateDer::from).collect();
        let (leaf, intermediates) = chain.split_first().ok_or("its `x5c` holds no certificate chain")?;
        let about_leaf = |cause: String| format!("its certificate is refused: {cause}");
        let subject = Subject::from_der(leaf, &self.naming).map_err(about_leaf)?;

        let mut validation = Validation::new(header.alg);
        validation.validate_exp = false;
        let claims = jsonwebtoken::decode::<C>(token, &public_key(leaf, header)?, &validation);
        let claims = claims.map_err(|error| match error.kind() {
            jsonwebtoken::errors::ErrorKind::InvalidSignature => "its signature is wrong",
            // The library's own text could quote the claims.
            _ => "its claims are not those of a seal",
        })?;

        let second = signed_at(&claims.claims);
        if self.verified_chains.lock().get(&chain) != Some(&second) {
            let then = UnixTime::since_unix_epoch(Duration::from_secs(second));
            let trusted = self.verifier.verify_client_cert(leaf, intermediates, then);
            trusted.map_err(|error| about_leaf(error.to_string()))?;
            let mut checked = self.verified_chains.lock();
            if checked.len() >= MAX_VERIFIED_CHAINS {
                checked.clear();
            }
            checked.insert(chain, second);
        }
        Ok((subject, claims.claims))
    }
}

/// The library takes each kind of key in one encoding only, and issuers write several.
fn signer(key: &PrivateKeyDer) -> Option<(Algorithm, EncodingKey)> {
    let der = key.secret_der();
    let curves = [
        (Algorithm::ES256, &ECDSA_P256_SHA256_FIXED_SIGNING),
        (Algorithm::ES384, &ECDSA_P384_SHA384_FIXED_SIGNING),
    ];
    for (algorithm, curve) in curves {
        if let Ok(pair) = EcdsaKeyPair::from_private_key_der(curve, der) {
            return Some((algorithm, EncodingKey::from_ec_der(pair.to_pkcs8v1().ok()?.as_ref())));
        }
    }
    if Ed25519KeyPair::from_pkcs8(der).is_ok() {
        return Some((Algorithm::EdDSA, EncodingKey::from_ed_der(der)));
    }
    let pkcs1 = match key {
        PrivateKeyDer::Pkcs8(_) => {
            let (_, wrapped) = x509_parser::der_parser::parse_der(der).ok()?;
            wrapped.as_sequence().ok()?.get(2)?.as_slice().ok()?.to_vec()
        }
        _ => der.to_vec(),
    };
    RsaKeyPair::from_der(&pkcs1).is_ok().then(|| (Algorithm::RS256, EncodingKey::from_rsa_der(&pkcs1)))
}

fn public_key(certificate: &[u8], header: &Header) -> Result<DecodingKey, String> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).map_err(|error| error.to_string())?;
    let bits = &parsed.public_key().subject_public_key.data;
    match header.alg {
        _ if header.crit.is_some() => Err("it has a `crit` header, and no extension is known here".into()),
        Algorithm::ES256 | Algorithm::ES384 => Ok(DecodingKey::from_ec_der(bits)),
        Algorithm::EdDSA => Ok(DecodingKey::from_ed_der(bits)),
        Algorithm::RS256 => Ok(DecodingKey::from_rsa_der(bits)),
        _ => Err("its `alg` is not ES256, ES384, EdDSA or RS256".into()),
    }
}
