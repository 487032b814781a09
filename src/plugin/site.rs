//! A site's certificate, as a Secret in its own cluster, and its `GpuSite`, in every cluster.

use std::fmt::Write;

use clap::{Args, Subcommand};
use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use rustls::pki_types::CertificateDer;
use serde_json::{Value, json};

use super::authority::{Authority, Directory};
use super::output::{Change, date};
use super::{Failure, Target, retire};
use crate::api::GpuSite;
use crate::cluster::{CallError, call};
use crate::format::is_name;
use crate::pki::{self, DAY};

pub(super) const SECRET: &str = "gpupact-peer-tls";

#[derive(Subcommand)]
pub(super) enum Command {
    /// Make this cluster the site NAME: give it a certificate, and its GpuSite
    Add {
        /// Where other sites dial it. May be repeated. Without one, it only dials out
        #[arg(long, value_name = "HOST:PORT", value_parser = address)]
        address: Vec<String>,
        /// NAME is another cluster: write only its GpuSite here
        #[arg(long)]
        peer: bool,
        #[command(flatten)]
        arguments: Arguments,
    },
    /// Give this cluster, the site NAME, a new certificate and the current CA bundle
    Rotate(Arguments),
    /// Declare a site gone for good, so that its share is reclaimed. Asks first
    Retire(retire::Arguments),
}

#[derive(Args)]
pub(super) struct Arguments {
    /// The site's name
    #[arg(value_parser = name)]
    name: String,
    #[command(flatten)]
    directory: Directory,
    /// How long the certificate lasts
    #[arg(long, default_value_t = 730, value_parser = clap::value_parser!(u32).range(1..=36_500))]
    days: u32,
    #[command(flatten)]
    change: Change,
}

pub(super) async fn run(command: Command, target: &Target) -> Result<(), Failure> {
    let (arguments, addresses, needs_certificate) = match command {
        Command::Retire(arguments) => return retire::run(arguments, target).await,
        Command::Add {
            address,
            peer,
            arguments,
        } => (arguments, Some(address), !peer),
        Command::Rotate(arguments) => (arguments, None, true),
    };
    let name = &arguments.name;
    let authority = needs_certificate
        .then(|| arguments.directory.load())
        .transpose()?;
    let secret = authority
        .as_ref()
        .map(|authority| issue(authority, &arguments, &target.namespace))
        .transpose()?;
    let site = addresses.map(|addresses| {
        site_manifest(
            name,
            if addresses.is_empty() {
                json!({})
            } else {
                json!({"addresses": addresses})
            },
        )
    });
    let mut summary = String::new();
    if !arguments.change.dry_run {
        let client = target.connect().await?;
        let secrets = Api::<Secret>::namespaced(client.clone(), &target.namespace);
        let before = if needs_certificate {
            call(secrets.get_opt(SECRET)).await?
        } else {
            None
        };
        let trusted = before
            .as_ref()
            .and_then(|secret| certificates(secret, "ca.crt"));
        let before = before
            .as_ref()
            .and_then(|secret| certificates(secret, "tls.crt"));
        match &before {
            Some(chain) if !pki::has_name(&chain[0], name) => {
                return Err(Failure::Refused(format!(
                    "this cluster has the certificate of another site than {name}. To list {name} here, use `site add {name} --peer`; \
                     to make this cluster {name}, first delete the Secret {SECRET} in {}",
                    target.namespace
                )));
            }
            None if site.is_none() => {
                return Err(Failure::Refused(format!(
                    "this cluster has no certificate to rotate: check --context, or use `site add {name}`"
                )));
            }
            _ => {}
        }
        if let (Some(authority), Some(chain), Some(trusted)) = (&authority, &before, &trusted)
            && let Some(conflict) = authority.conflict_with(chain, trusted)
        {
            return Err(Failure::Refused(format!(
                "{conflict}, so it is another fleet's or an old copy, and would cut {name} off. Check --ca-dir and --context. \
                 To move {name} to that CA, delete the Secret {SECRET} in {}, then use `site add {name}`",
                target.namespace
            )));
        }
        if let Some(site) = &site {
            let sites = Api::<GpuSite>::all(client.clone());
            let applied = apply(&sites, name, site).await.map_err(missing_crds)?;
            super::helm::offer(&sites, &applied, &target.namespace).await?;
            _ = writeln!(summary, "gpusite/{name} applied");
        }
        if let Some((manifest, until)) = &secret {
            ensure_namespace(&client, &target.namespace).await?;
            apply(&secrets, SECRET, manifest).await?;
            _ = writeln!(
                summary,
                "secret/{SECRET} applied: the certificate of {name}, valid until {until}"
            );
        }
        if let Some(chain) = before {
            _ = writeln!(
                summary,
                "The one before stays valid. To revoke it, add this to revokedCertificates at every site:\n  {}",
                pki::fingerprint(&chain[0])
            );
        } else if needs_certificate {
            _ = writeln!(
                summary,
                "Every other site needs this GpuSite too: run the same command there, with --peer."
            );
        }
    }
    let objects: Vec<Value> = site
        .into_iter()
        .chain(secret.map(|(manifest, _)| manifest))
        .collect();
    arguments.change.report(&objects, &summary)
}

pub(super) fn site_manifest(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "gpupact.internal/v1alpha1", "kind": "GpuSite", "metadata": {"name": name}, "spec": spec})
}

/// The certificates in one field of a Secret: at least one.
pub(super) fn certificates(secret: &Secret, field: &str) -> Option<Vec<CertificateDer<'static>>> {
    pki::parse_certificates(&secret.data.as_ref()?.get(field)?.0)
}

pub(super) fn missing_crds(error: CallError) -> Failure {
    if error.has_code(404) {
        Failure::Refused(
            "the CRDs are not installed: run `kubectl apply -f crds/` first".to_owned(),
        )
    } else {
        error.into()
    }
}

pub(super) fn name(text: &str) -> Result<String, &'static str> {
    let numeric = text
        .rsplit('.')
        .next()
        .is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit()));
    (is_name(text) && !numeric).then(|| text.to_owned()).ok_or("a site's name has up to 63 lower-case letters, digits, dashes and dots, and does not end in a part that is a number")
}

fn address(text: &str) -> Result<String, &'static str> {
    let parsed = text
        .parse::<hyper::http::uri::Authority>()
        .ok()
        .filter(|authority| !text.contains('@') && !authority.host().is_empty());
    parsed
        .and_then(|authority| authority.port_u16())
        .filter(|port| *port > 0)
        .map(|_| text.to_owned())
        .ok_or("expected a host and a port, such as desk.example.com:7946")
}

/// The Secret, and the day on which its certificate ends.
fn issue(
    authority: &Authority,
    arguments: &Arguments,
    namespace: &str,
) -> Result<(Value, String), Failure> {
    let pair = authority.issue(&arguments.name, DAY * arguments.days)?;
    let until = pki::parse_certificates(pair.certificate.as_bytes())
        .and_then(|chain| pki::first_expiry(&chain));
    let encoded = |pem: String| k8s_openapi::ByteString(pem.into_bytes());
    let manifest = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": SECRET, "namespace": namespace},
        "type": "kubernetes.io/tls",
        "data": {"ca.crt": encoded(authority.bundle.clone()), "tls.crt": encoded(pair.certificate), "tls.key": encoded(pair.key)},
    });
    Ok((manifest, date(until.unwrap_or_default())))
}

async fn apply<K: serde::de::DeserializeOwned + Clone + std::fmt::Debug>(
    api: &Api<K>,
    name: &str,
    manifest: &Value,
) -> Result<K, CallError> {
    call(api.patch(
        name,
        &PatchParams::apply("kubectl-gpupact").force(),
        &Patch::Apply(manifest),
    ))
    .await
}

async fn ensure_namespace(client: &Client, name: &str) -> Result<(), CallError> {
    let namespaces = Api::<Namespace>::all(client.clone());
    if call(namespaces.get_opt(name)).await?.is_none() {
        apply(
            &namespaces,
            name,
            &json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}),
        )
        .await?;
    }
    Ok(())
}
