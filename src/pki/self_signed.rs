//! The webhook's certificate when the operator brings none.
//!
//! The replicas share a CA in a Secret. Each signs a certificate for itself, in memory, for the
//! hosts that the webhook configuration calls, and keeps that CA in the configuration's bundle.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration, WebhookClientConfig,
};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::CertifiedKey;
use tokio::sync::watch;

use super::{DAY, Expiries, Pair, parse_certificates, provider};
use crate::cluster::{CallError, call};
use crate::workload::CONFIGURATION;

const SECRET: &str = "gpupact-webhook-ca";
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// The CA never leaves the cluster, and deleting its Secret replaces it.
const CA_LIFE: Duration = DAY.saturating_mul(30 * 365);
const LEAF_LIFE: Duration = DAY.saturating_mul(90);
const RENEW_AFTER: Duration = DAY.saturating_mul(30);

pub struct SelfSigned {
    secrets: Api<Secret>,
    validating: Api<ValidatingWebhookConfiguration>,
    mutating: Api<MutatingWebhookConfiguration>,
    /// The host that the Service has, for while there is no configuration to name one.
    service_host: String,
    issued: Option<Issued>,
    expiries: Expiries,
}

struct Issued {
    ca: String,
    hosts: BTreeSet<String>,
    at: SystemTime,
    identity: Arc<CertifiedKey>,
}

#[derive(Debug, thiserror::Error)]
pub enum SelfSignedError {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("the Secret {SECRET} cannot be used; delete it, and a new one is made: {0}")]
    Certificate(#[from] rcgen::Error),
    #[error(transparent)]
    Key(#[from] rustls::Error),
}

impl SelfSigned {
    pub fn new(client: Client, namespace: &str, expiries: Expiries) -> Self {
        Self {
            secrets: Api::namespaced(client.clone(), namespace),
            validating: Api::all(client.clone()),
            mutating: Api::all(client),
            service_host: format!("gpupact-webhook.{namespace}.svc"),
            issued: None,
            expiries,
        }
    }

    /// Waits for the first certificate, and keeps it current from then on.
    pub async fn start(mut self) -> watch::Receiver<Arc<CertifiedKey>> {
        let (sender, receiver) = watch::channel(self.until_current().await);
        tokio::spawn(async move {
            while !sender.is_closed() {
                tokio::time::sleep(CHECK_INTERVAL).await;
                sender.send_replace(self.until_current().await);
            }
        });
        receiver
    }

    async fn until_current(&mut self) -> Arc<CertifiedKey> {
        loop {
            match self.make_current().await {
                Ok(identity) => return identity,
                // Another replica was first.
                Err(SelfSignedError::Call(error)) if error.has_code(409) => {}
                Err(error) => tracing::warn!(%error, "cannot look after the webhook's certificate"),
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn make_current(&mut self) -> Result<Arc<CertifiedKey>, SelfSignedError> {
        let secret = match call(self.secrets.get_opt(SECRET)).await? {
            Some(secret) => secret,
            None => call(self.secrets.create(&PostParams::default(), &new_ca()?)).await?,
        };
        let field = |name: &str| {
            secret
                .data
                .as_ref()
                .and_then(|data| data.get(name))
                .map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned())
        };
        let (ca, ca_key) = (
            field("tls.crt").unwrap_or_default(),
            field("tls.key").unwrap_or_default(),
        );

        let mut validating = call(self.validating.get_opt(CONFIGURATION))
            .await?
            .unwrap_or_default();
        let mut mutating = call(self.mutating.get_opt(CONFIGURATION))
            .await?
            .unwrap_or_default();
        let validators: Vec<_> = validating
            .webhooks
            .iter_mut()
            .flatten()
            .map(|hook| &mut hook.client_config)
            .collect();
        let mutators: Vec<_> = mutating
            .webhooks
            .iter_mut()
            .flatten()
            .map(|hook| &mut hook.client_config)
            .collect();
        let hosts = validators
            .iter()
            .chain(&mutators)
            .filter_map(|config| host(config));
        let hosts: BTreeSet<String> = hosts.chain([self.service_host.clone()]).collect();
        let issued = match self.issued.take() {
            Some(issued)
                if issued.ca == ca
                    && issued.hosts == hosts
                    && issued.at.elapsed().is_ok_and(|age| age < RENEW_AFTER) =>
            {
                issued
            }
            _ => Issued {
                identity: sign(&ca, &ca_key, &hosts)?,
                ca: ca.clone(),
                hosts,
                at: SystemTime::now(),
            },
        };
        let identity = self.issued.insert(issued).identity.clone();
        self.expiries.record("webhook", &identity.cert);
        self.expiries.record(
            "webhook-ca",
            &parse_certificates(ca.as_bytes()).unwrap_or_default(),
        );

        // The mutating one first: once a GPU pod can be created at all, it must get its gate.
        if trust(&ca, mutators) {
            call(
                self.mutating
                    .replace(CONFIGURATION, &PostParams::default(), &mutating),
            )
            .await?;
        }
        if trust(&ca, validators) {
            call(
                self.validating
                    .replace(CONFIGURATION, &PostParams::default(), &validating),
            )
            .await?;
            tracing::info!("put the webhook's CA into its configuration");
        }
        Ok(identity)
    }
}

/// Puts `ca` in each bundle. Returns whether any lacked it.
fn trust(ca: &str, configs: Vec<&mut WebhookClientConfig>) -> bool {
    let mut changed = false;
    for config in configs {
        let bundle = config.ca_bundle.get_or_insert_default();
        let before = String::from_utf8_lossy(&bundle.0).into_owned();
        if !before.contains(ca) {
            // A sibling may serve a certificate of the CA before for a few seconds more.
            let last = before
                .split_inclusive("-----END CERTIFICATE-----\n")
                .next()
                .unwrap_or_default();
            bundle.0 = format!("{ca}{last}").into_bytes();
            changed = true;
        }
    }
    changed
}

fn host(config: &WebhookClientConfig) -> Option<String> {
    let by_url = || {
        Some(
            config
                .url
                .as_ref()?
                .parse::<hyper::Uri>()
                .ok()?
                .host()?
                .trim_matches(['[', ']'])
                .to_owned(),
        )
    };
    config
        .service
        .as_ref()
        .map(|service| format!("{}.{}.svc", service.name, service.namespace))
        .or_else(by_url)
}

fn new_ca() -> Result<Secret, rcgen::Error> {
    let ca = Pair::new_ca("gpupact webhook CA", CA_LIFE)?;
    let data = [("tls.crt", ca.certificate), ("tls.key", ca.key)];
    Ok(Secret {
        metadata: ObjectMeta {
            name: Some(SECRET.to_owned()),
            ..ObjectMeta::default()
        },
        type_: Some("kubernetes.io/tls".to_owned()),
        data: Some(
            data.into_iter()
                .map(|(name, pem)| (name.to_owned(), ByteString(pem.into_bytes())))
                .collect(),
        ),
        ..Secret::default()
    })
}

fn sign(
    ca: &str,
    ca_key: &str,
    hosts: &BTreeSet<String>,
) -> Result<Arc<CertifiedKey>, SelfSignedError> {
    let ca = Pair {
        certificate: ca.to_owned(),
        key: ca_key.to_owned(),
    };
    let leaf = ca.issue(
        "gpupact webhook",
        hosts.iter().cloned().collect(),
        LEAF_LIFE,
    )?;
    let key = PrivateKeyDer::from_pem_slice(leaf.key.as_bytes())
        .map_err(|_| rcgen::Error::CouldNotParseKeyPair)?;
    let chain = parse_certificates(leaf.certificate.as_bytes()).unwrap_or_default();
    Ok(Arc::new(CertifiedKey::from_der(chain, key, &provider())?))
}
