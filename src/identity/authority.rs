//! A certificate authority kept as `ca.crt` and `ca.key` in a folder.

use std::fs::{DirBuilder, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, PublicKeyData, SanType,
};

use super::Pem;
use super::certificate::spiffe_id;
use crate::envelope::Agent;

const CA_LIFETIME: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// Certificates start this long ago, for peers whose clocks are a little behind.
const SKEW: Duration = Duration::from_secs(5 * 60);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pem: String,
}

impl Authority {
    /// Makes a new authority in `folder`. It never replaces one.
    pub fn init(folder: &Path) -> Result<()> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
        made.with_context(|| format!("cannot make the folder {}", folder.display()))?;
        if folder.join("ca.crt").exists() || folder.join("ca.key").exists() {
            bail!(
                "{} has a CA already; choose another folder, or remove its ca.crt and ca.key",
                folder.display()
            );
        }
        // A name of its own, so that a bundle of two authorities is never ambiguous.
        let mut params = params(&format!("a2a-sidecar CA {:08x}", rand::random::<u32>()), CA_LIFETIME);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate()?;
        write_new(&folder.join("ca.key"), key.serialize_pem().as_bytes(), 0o600)?;
        write_new(&folder.join("ca.crt"), params.self_signed(&key)?.pem().as_bytes(), 0o644)
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let read = |name: &str| {
            std::fs::read_to_string(folder.join(name)).with_context(|| {
                format!("cannot read {name} in {0}; `a2a-sidecar cert init {0}` makes a CA", folder.display())
            })
        };
        let pem = read("ca.crt")?;
        let key = KeyPair::from_pem(&read("ca.key")?);
        let key = key.with_context(|| format!("ca.key in {} is not a PEM private key", folder.display()))?;
        let issuer = Issuer::from_ca_cert_pem(&pem, key);
        Ok(Self {
            issuer: issuer
                .with_context(|| format!("ca.crt in {} is not a PEM certificate", folder.display()))?,
            pem,
        })
    }

    /// A new key and its certificate.
    pub fn issue(&self, agent: &Agent, trust_domain: &str, lifetime: Duration) -> Result<Pem> {
        let key = KeyPair::generate()?;
        let cert = self.sign(&key, agent, trust_domain, lifetime)?;
        Ok(Pem { ca: self.pem.clone().into(), cert: cert.into(), key: key.serialize_pem().into() })
    }

    fn sign(
        &self,
        key: &impl PublicKeyData,
        agent: &Agent,
        trust_domain: &str,
        lifetime: Duration,
    ) -> Result<String> {
        let mut params = params(agent.name(), lifetime);
        params.subject_alt_names = vec![
            SanType::URI(spiffe_id(agent, trust_domain).try_into()?),
            // For peers without a sidecar, whose TLS libraries check only host names.
            SanType::DnsName(format!("{}.agent", agent.name()).try_into()?),
        ];
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }
}

fn params(common_name: &str, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    let now = time::OffsetDateTime::now_utc();
    (params.not_before, params.not_after) = (now - SKEW, now + lifetime);
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}

/// Writes a file whole or not at all, so that no reader sees half of it.
pub fn write_new(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let draft = path.with_added_extension(format!("{:08x}.tmp", rand::random::<u32>()));
    let write = || {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(&draft)?;
        file.write_all(content)?;
        file.sync_all()?;
        std::fs::rename(&draft, path)
    };
    write()
        .inspect_err(|_| drop(std::fs::remove_file(&draft)))
        .with_context(|| format!("cannot write {}", path.display()))
}
