//! The webhook configurations, and another party's webhook beside ours.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use k8s_openapi::ByteString;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use crate::{Api, Authority};

pub const VALIDATING: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/gpupact";
pub const MUTATING: &str =
    "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/gpupact";

impl Api {
    /// Where the API server calls each of our webhooks. The one that validates pods comes first.
    pub async fn webhook_paths(&self) -> Vec<String> {
        let mut paths = Vec::new();
        for configuration in [VALIDATING, MUTATING] {
            for webhook in self.get(configuration).await["webhooks"]
                .as_array()
                .into_iter()
                .flatten()
            {
                let target = &webhook["clientConfig"];
                let url = target["url"]
                    .as_str()
                    .map(|url| url.parse::<hyper::Uri>().expect("a URL"));
                let in_url = url.as_ref().map(hyper::Uri::path);
                paths.push(
                    target["service"]["path"]
                        .as_str()
                        .or(in_url)
                        .unwrap_or("/")
                        .to_owned(),
                );
            }
        }
        paths
    }
}

/// Serves a mutating webhook that answers each review with the JSON patch that `mutate` makes of its
/// object, for as long as the handle is kept. Also returns its `clientConfig`.
#[expect(deprecated, reason = "the product uses ring too")]
pub fn serve_mutations(
    listener: TcpListener,
    mutate: fn(&Value) -> Value,
) -> (AbortOnDropHandle<()>, Value) {
    let own = Authority::new("another webhook").issue("127.0.0.1");
    let chain =
        vec![CertificateDer::from_pem_slice(own.certificate.as_bytes()).expect("a certificate")];
    let key = PrivateKeyDer::from_pem_slice(own.key.as_bytes()).expect("a key");
    let config = rustls::ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(chain, key);
    let acceptor = TlsAcceptor::from(Arc::new(config.expect("a key pair")));
    let url = format!(
        "https://{}/",
        listener.local_addr().expect("a bound socket")
    );

    let answer = move |request: Request<Incoming>| async move {
        let review: Value =
            serde_json::from_slice(&request.into_body().collect().await?.to_bytes())?;
        let patch = ByteString(
            mutate(&review["request"]["object"])
                .to_string()
                .into_bytes(),
        );
        let response = json!({"uid": review["request"]["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
        let body = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
        let response = Response::builder().header("content-type", "application/json");
        anyhow::Ok(response.body(Full::<Bytes>::from(body.to_string()))?)
    };
    let task = tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            if let Ok(stream) = acceptor.accept(stream).await {
                tokio::spawn(
                    http1::Builder::new()
                        .serve_connection(TokioIo::new(stream), service_fn(answer)),
                );
            }
        }
    });
    (
        AbortOnDropHandle::new(task),
        json!({"url": url, "caBundle": ByteString(own.ca.into_bytes())}),
    )
}
