//! Mutual TLS between sites. A certificate stands for a site by having its name as a DNS name.

use std::fmt::Write;
use std::path::Path;
use std::sync::Arc;

use rustls::client::{Resumption, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::{NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{ClientConfig, ServerConfig};
use tokio::sync::watch;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{Expiries, PkiError, files, provider};
use crate::protocol::SiteName;

#[derive(Clone)]
pub struct PeerTls(watch::Receiver<(TlsAcceptor, TlsConnector)>);

impl PeerTls {
    pub fn load(dir: &Path, site: &SiteName, expiries: Expiries) -> Result<Self, PkiError> {
        let paths = ["ca.crt", "tls.crt", "tls.key"]
            .map(|file| dir.join(file))
            .to_vec();
        let (dir, site) = (dir.to_owned(), site.clone());
        files::reloading(paths, move || configure(&dir, &site, &expiries)).map(Self)
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        self.0.borrow().0.clone()
    }

    pub fn connector(&self) -> TlsConnector {
        self.0.borrow().1.clone()
    }
}

pub fn has_name(certificate: &CertificateDer<'_>, name: &str) -> bool {
    let (Ok(parsed), Ok(name)) = (
        ParsedCertificate::try_from(certificate),
        ServerName::try_from(name),
    ) else {
        return false;
    };
    verify_server_name(&parsed, &name).is_ok()
}

/// `sha256:` and 64 lower-case digits.
pub fn fingerprint(certificate: &CertificateDer<'_>) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, certificate);
    digest
        .as_ref()
        .iter()
        .fold("sha256:".to_owned(), |mut text, byte| {
            _ = write!(text, "{byte:02x}");
            text
        })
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
    let verifier =
        WebPkiClientVerifier::builder_with_provider(files::roots(bundle)?, provider()).build();
    let verifier = verifier.map_err(|error| rustls::Error::General(error.to_string()))?;
    let (leaf, intermediates) = chain
        .split_first()
        .ok_or(rustls::Error::NoCertificatesPresented)?;
    verifier
        .verify_client_cert(leaf, intermediates, UnixTime::now())
        .map(drop)
}

fn configure(
    dir: &Path,
    site: &SiteName,
    expiries: &Expiries,
) -> Result<(TlsAcceptor, TlsConnector), PkiError> {
    let unusable = |problem: &dyn ToString| PkiError::Unusable {
        dir: dir.to_owned(),
        problem: problem.to_string(),
    };
    let bundle = files::certificates(&dir.join("ca.crt"))?;
    let roots = files::roots(&bundle).map_err(|error| unusable(&error))?;
    let (chain, key) = files::key_pair(dir)?;
    if !chain
        .first()
        .is_some_and(|leaf| has_name(leaf, site.as_str()))
    {
        return Err(unusable(&format!(
            "tls.crt does not have this site's name, {site}, as a DNS name"
        )));
    }
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider())
        .build()
        .map_err(|error| unusable(&error))?;
    let server = ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
    let server = server
        .map_err(|error| unusable(&error))?
        .with_client_cert_verifier(verifier);
    let mut server = server
        .with_single_cert(chain.clone(), key.clone_key())
        .map_err(|error| unusable(&error))?;
    let client = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
    let client = client
        .map_err(|error| unusable(&error))?
        .with_root_certificates(roots);
    let mut client = client
        .with_client_auth_cert(chain.clone(), key)
        .map_err(|error| unusable(&error))?;
    // A resumed session would outlive its certificate's expiry.
    server.session_storage = Arc::new(NoServerSessionStorage {});
    client.resumption = Resumption::disabled();
    expiries.record("peer", &chain);
    expiries.record("peer-ca", &bundle);
    Ok((Arc::new(server).into(), Arc::new(client).into()))
}
