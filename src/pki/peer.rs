//! Mutual TLS between sites. A certificate stands for a site by having its name as a DNS name.

use std::path::Path;
use std::sync::Arc;

use rustls::client::{Resumption, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::{NoServerSessionStorage, ParsedCertificate};
use rustls::version::TLS13;
use rustls::{ClientConfig, ServerConfig};
use tokio::sync::watch;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::files::{self, KeyPair};
use super::{Expiries, PkiError, provider};
use crate::protocol::SiteName;

#[derive(Clone)]
pub struct PeerTls(watch::Receiver<Configs>);

struct Configs {
    server: Arc<ServerConfig>,
    client: Arc<ClientConfig>,
}

impl PeerTls {
    pub fn load(dir: &Path, site: &SiteName, expiries: Expiries) -> Result<Self, PkiError> {
        let paths = files::paths_in(dir);
        let dir = dir.to_owned();
        let site = site.clone();
        files::reloading(paths, move || load_configs(&dir, &site, &expiries)).map(Self)
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        self.0.borrow().server.clone().into()
    }

    pub fn connector(&self) -> TlsConnector {
        self.0.borrow().client.clone().into()
    }
}

pub fn has_name(certificate: &CertificateDer<'_>, name: &str) -> bool {
    let Ok(parsed) = ParsedCertificate::try_from(certificate) else {
        return false;
    };
    ServerName::try_from(name).is_ok_and(|name| verify_server_name(&parsed, &name).is_ok())
}

/// `sha256:` and 64 lower-case digits.
pub fn fingerprint(certificate: &CertificateDer<'_>) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, certificate);
    format!("sha256:{}", data_encoding::HEXLOWER.encode(digest.as_ref()))
}

/// Fingerprints may be written in either case, with or without colons.
pub fn is_revoked(fingerprint: &str, revoked: &[String]) -> bool {
    let digits = |fingerprint: &str| fingerprint.replace(':', "").to_ascii_lowercase();
    revoked
        .iter()
        .any(|listed| digits(listed) == digits(fingerprint))
}

/// Checks a chain as a peer that trusts `bundle` would now, its name aside.
pub fn verify(
    chain: &[CertificateDer<'static>],
    bundle: &[CertificateDer<'static>],
) -> Result<(), rustls::Error> {
    let verifier = files::client_verifier(bundle)?;
    let (leaf, intermediates) = chain
        .split_first()
        .ok_or(rustls::Error::NoCertificatesPresented)?;
    verifier.verify_client_cert(leaf, intermediates, UnixTime::now())?;
    Ok(())
}

fn load_configs(dir: &Path, site: &SiteName, expiries: &Expiries) -> Result<Configs, PkiError> {
    let bundle = files::certificates(&dir.join("ca.crt"))?;
    let pair = files::key_pair(dir)?;
    if !pair
        .chain
        .first()
        .is_some_and(|leaf| has_name(leaf, site.as_str()))
    {
        let problem = format!("tls.crt does not have this site's name, {site}, as a DNS name");
        return Err(PkiError::unusable(dir, problem));
    }
    let configs = configs(&pair, &bundle).map_err(|error| PkiError::unusable(dir, error))?;
    expiries.record("peer", &pair.chain);
    expiries.record("peer-ca", &bundle);
    Ok(configs)
}

fn configs(pair: &KeyPair, bundle: &[CertificateDer<'static>]) -> Result<Configs, rustls::Error> {
    let mut server = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(files::client_verifier(bundle)?)
        .with_single_cert(pair.chain.clone(), pair.key.clone_key())?;
    let mut client = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(files::roots(bundle)?)
        .with_client_auth_cert(pair.chain.clone(), pair.key.clone_key())?;
    // A resumed session would outlive its certificate's expiry.
    server.session_storage = Arc::new(NoServerSessionStorage {});
    client.resumption = Resumption::disabled();
    Ok(Configs {
        server: Arc::new(server),
        client: Arc::new(client),
    })
}
