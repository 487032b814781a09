//! TLS: dialling a controller as a peer or a caller of the webhook would, and the harness's own servers.

use std::net::SocketAddr;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::client::TlsStream;

use crate::Credentials;

/// A TLS connection to `name`, trusting `ca`.
#[expect(deprecated, reason = "the product uses ring too")]
pub async fn connect_tls(
    address: SocketAddr,
    name: &str,
    ca: &str,
    own: Option<&Credentials>,
) -> std::io::Result<TlsStream<TcpStream>> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca.as_bytes()).flatten());
    let config = rustls::ClientConfig::builder().with_root_certificates(roots);
    let config = match own {
        None => config.with_no_client_auth(),
        Some(own) => {
            let chain = vec![
                CertificateDer::from_pem_slice(own.certificate.as_bytes())
                    .expect("valid credentials"),
            ];
            config
                .with_client_auth_cert(
                    chain,
                    PrivateKeyDer::from_pem_slice(own.key.as_bytes()).expect("valid credentials"),
                )
                .expect("valid credentials")
        }
    };
    let stream = TcpStream::connect(address).await?;
    tokio_rustls::TlsConnector::from(Arc::new(config))
        .connect(name.to_owned().try_into().expect("a host name"), stream)
        .await
}

#[expect(deprecated, reason = "the product uses ring too")]
pub(crate) fn acceptor(identity: &Credentials) -> TlsAcceptor {
    let chain = vec![
        CertificateDer::from_pem_slice(identity.certificate.as_bytes()).expect("a certificate"),
    ];
    let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes()).expect("a key");
    let config = rustls::ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(chain, key);
    TlsAcceptor::from(Arc::new(config.expect("valid credentials")))
}
