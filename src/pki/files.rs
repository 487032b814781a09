//! Key material in a directory, read again whenever it changes.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::sync::watch;

use super::PkiError;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) type KeyPair = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

pub(super) fn key_pair(dir: &Path) -> Result<KeyPair, PkiError> {
    let path = dir.join("tls.key");
    let chain = certificates(&dir.join("tls.crt"))?;
    let key = PrivateKeyDer::from_pem_slice(&read(&path)?).map_err(|_| PkiError::Pem {
        path,
        what: "private key",
    })?;
    Ok((chain, key))
}

pub(super) fn roots(
    certificates: &[CertificateDer<'static>],
) -> Result<Arc<RootCertStore>, rustls::Error> {
    let mut roots = RootCertStore::empty();
    certificates
        .iter()
        .try_for_each(|certificate| roots.add(certificate.clone()))?;
    Ok(Arc::new(roots))
}

/// Loads now, and again whenever one of `paths` changes. A load that fails keeps the last good value.
pub(super) fn reloading<T: Send + Sync + 'static>(
    paths: Vec<PathBuf>,
    load: impl Fn() -> Result<T, PkiError> + Send + 'static,
) -> Result<watch::Receiver<T>, PkiError> {
    let contents = move || {
        paths
            .iter()
            .map(|path| std::fs::read(path).ok())
            .collect::<Vec<_>>()
    };
    let mut seen = contents();
    let (sender, receiver) = watch::channel(load()?);
    tokio::spawn(async move {
        while !sender.is_closed() {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let current = contents();
            if current != seen {
                seen = current;
                match load() {
                    Ok(value) => {
                        sender.send_replace(value);
                        tracing::info!("loaded changed certificates");
                    }
                    Err(error) => tracing::error!(%error, "keeping the last good certificates"),
                }
            }
        }
    });
    Ok(receiver)
}

pub(super) fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, PkiError> {
    parse_certificates(&read(path)?).ok_or_else(|| PkiError::Pem {
        path: path.to_owned(),
        what: "certificate",
    })
}

/// One or more, or nothing if any is not valid PEM.
pub fn parse_certificates(pem: &[u8]) -> Option<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(pem)
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|all| !all.is_empty())
}

fn read(path: &Path) -> Result<Vec<u8>, PkiError> {
    std::fs::read(path).map_err(|source| PkiError::Read {
        path: path.to_owned(),
        source,
    })
}
