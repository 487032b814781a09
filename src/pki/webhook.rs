//! The webhook's side of TLS, and the check that its caller is the API server.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::{Expiries, PkiError, files, has_name, provider};

/// Which callers to accept.
pub struct CallerCheck {
    /// The CAs of their certificates. Without it, anyone may call.
    pub ca: Option<PathBuf>,
    /// A common name or DNS name that they must have. If there is none, any will do.
    pub names: Vec<String>,
}

#[derive(Clone)]
pub struct WebhookTls {
    identity: watch::Receiver<Arc<CertifiedKey>>,
    verifier: watch::Receiver<Arc<dyn ClientCertVerifier>>,
    names: Arc<[String]>,
}

impl WebhookTls {
    pub fn new(
        identity: watch::Receiver<Arc<CertifiedKey>>,
        callers: CallerCheck,
    ) -> Result<Self, PkiError> {
        let verifier = files::reloading(callers.ca.iter().cloned().collect(), move || {
            let Some(path) = &callers.ca else {
                return Ok(WebPkiClientVerifier::no_client_auth());
            };
            let unusable = |problem: &dyn ToString| PkiError::Unusable {
                dir: path.clone(),
                problem: problem.to_string(),
            };
            let roots =
                files::roots(&files::certificates(path)?).map_err(|error| unusable(&error))?;
            WebPkiClientVerifier::builder_with_provider(roots, provider())
                .build()
                .map_err(|error| unusable(&error))
        })?;
        Ok(Self {
            identity,
            verifier,
            names: callers.names.into(),
        })
    }

    /// The key pair in `dir`, kept current. A `ca.crt` beside it, as cert-manager writes, is read for its expiry.
    pub fn identity_in(
        dir: &Path,
        expiries: Expiries,
    ) -> Result<watch::Receiver<Arc<CertifiedKey>>, PkiError> {
        let dir = dir.to_owned();
        files::reloading(
            ["ca.crt", "tls.crt", "tls.key"]
                .map(|file| dir.join(file))
                .to_vec(),
            move || {
                let (chain, key) = files::key_pair(&dir)?;
                let identity = CertifiedKey::from_der(chain, key, &provider());
                let identity = identity.map_err(|error| PkiError::Unusable {
                    dir: dir.clone(),
                    problem: error.to_string(),
                })?;
                expiries.record("webhook", &identity.cert);
                expiries.record(
                    "webhook-ca",
                    &files::certificates(&dir.join("ca.crt")).unwrap_or_default(),
                );
                Ok(Arc::new(identity))
            },
        )
    }

    pub async fn accept(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let identity = SingleCertAndKey::from(self.identity.borrow().clone());
        let config =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let config = config
            .map_err(io::Error::other)?
            .with_client_cert_verifier(self.verifier.borrow().clone());
        let stream = TlsAcceptor::from(Arc::new(config.with_cert_resolver(Arc::new(identity))))
            .accept(stream)
            .await?;
        let leaf = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(<[_]>::first);
        if self.names.is_empty()
            || leaf.is_some_and(|leaf| self.names.iter().any(|name| is_named(leaf, name)))
        {
            return Ok(stream);
        }
        Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "its certificate has no name given by --webhook-client-name",
        ))
    }
}

fn is_named(certificate: &CertificateDer<'_>, name: &str) -> bool {
    let parsed = x509_parser::parse_x509_certificate(certificate);
    has_name(certificate, name)
        || parsed.is_ok_and(|(_, parsed)| {
            parsed
                .subject()
                .iter_common_name()
                .any(|cn| cn.as_str() == Ok(name))
        })
}
