//! A site's certificate, as a Secret in its own cluster, and its `GpuSite`, in every cluster.

use clap::{Args, Subcommand};
use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use rustls::pki_types::CertificateDer;
use serde_json::{Value, json};

use super::authority::{Authority, Directory};
use super::output::{Change, date};
use super::{Failure, Target, helm, retire};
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

/// A site's new certificate.
struct Issued {
    authority: Authority,
    /// The manifest of the Secret that holds it.
    secret: Value,
    /// The day on which it ends.
    until: String,
}

pub(super) async fn run(command: Command, target: &Target) -> Result<(), Failure> {
    match command {
        Command::Add {
            address,
            peer,
            arguments,
        } => {
            let mut spec = json!({});
            if !address.is_empty() {
                spec["addresses"] = json!(address);
            }
            let site = site_manifest(&arguments.name, spec);
            if peer {
                add_peer(site, &arguments, target).await
            } else {
                certify(Some(site), &arguments, target).await
            }
        }
        Command::Rotate(arguments) => certify(None, &arguments, target).await,
        Command::Retire(arguments) => retire::run(arguments, target).await,
    }
}

async fn add_peer(site: Value, arguments: &Arguments, target: &Target) -> Result<(), Failure> {
    let mut summary = String::new();
    if !arguments.change.dry_run {
        let client = target.connect().await?;
        summary = apply_site(&client, &arguments.name, &site, &target.namespace).await?;
    }
    arguments.change.report(&[site], &summary)
}

/// Gives this cluster a new certificate. With a `site`, it is being added, and gets that too.
async fn certify(
    site: Option<Value>,
    arguments: &Arguments,
    target: &Target,
) -> Result<(), Failure> {
    let name = &arguments.name;
    let namespace = &target.namespace;
    let issued = issue(arguments, namespace)?;
    let mut summary = String::new();
    if !arguments.change.dry_run {
        let client = target.connect().await?;
        let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
        let old_secret = call(secrets.get_opt(SECRET)).await?.unwrap_or_default();
        let old_chain = certificates(&old_secret, "tls.crt");
        if let Some(chain) = &old_chain {
            check_replacement(&old_secret, chain, &issued.authority, name, namespace)?;
        } else if site.is_none() {
            return Err(Failure::Refused(format!(
                "this cluster has no certificate to rotate: check --context, or use `site add {name}`"
            )));
        }

        if let Some(site) = &site {
            summary += &apply_site(&client, name, site, namespace).await?;
        }
        ensure_namespace(&client, namespace).await?;
        apply(&secrets, SECRET, &issued.secret).await?;
        summary += &format!(
            "secret/{SECRET} applied: the certificate of {name}, valid until {}\n",
            issued.until
        );
        match old_chain {
            Some(chain) => {
                summary += "The one before stays valid. \
                            To revoke it, add this to revokedCertificates at every site:\n";
                summary += &format!("  {}\n", pki::fingerprint(&chain[0]));
            }
            None => {
                summary += "Every other site needs this GpuSite too: \
                            run the same command there, with --peer.\n";
            }
        }
    }
    let mut objects = Vec::from_iter(site);
    objects.push(issued.secret);
    arguments.change.report(&objects, &summary)
}

/// Refuses to replace another site's certificate, or to cut the site off from its fleet.
fn check_replacement(
    old_secret: &Secret,
    old_chain: &[CertificateDer<'static>],
    authority: &Authority,
    name: &str,
    namespace: &str,
) -> Result<(), Failure> {
    if !pki::has_name(&old_chain[0], name) {
        return Err(Failure::Refused(format!(
            "this cluster has the certificate of another site than {name}. \
             To list {name} here, use `site add {name} --peer`; \
             to make this cluster {name}, first delete the Secret {SECRET} in {namespace}"
        )));
    }
    if let Some(trusted) = certificates(old_secret, "ca.crt")
        && let Some(conflict) = authority.conflict_with(old_chain, &trusted)
    {
        return Err(Failure::Refused(format!(
            "{conflict}, so it is another fleet's or an old copy, and would cut {name} off. \
             Check --ca-dir and --context. To move {name} to that CA, \
             delete the Secret {SECRET} in {namespace}, then use `site add {name}`"
        )));
    }
    Ok(())
}

/// Returns a line for the summary.
async fn apply_site(
    client: &Client,
    name: &str,
    site: &Value,
    namespace: &str,
) -> Result<String, Failure> {
    let sites = Api::<GpuSite>::all(client.clone());
    let applied = apply(&sites, name, site).await.map_err(missing_crds)?;
    helm::allow_adoption(&sites, &applied, namespace).await?;
    Ok(format!("gpusite/{name} applied\n"))
}

pub(super) fn site_manifest(name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": "gpupact.internal/v1alpha1",
        "kind": "GpuSite",
        "metadata": {"name": name},
        "spec": spec,
    })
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

/// A site's name is a DNS name in its certificate, so it must not look like an address.
pub(super) fn name(text: &str) -> Result<String, &'static str> {
    let last_part = text.rsplit('.').next().unwrap_or_default();
    if !is_name(text) || last_part.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(
            "a site's name has up to 63 lower-case letters, digits, dashes and dots, \
                    and does not end in a part that is a number",
        );
    }
    Ok(text.to_owned())
}

fn address(text: &str) -> Result<String, &'static str> {
    if let Ok(parsed) = text.parse::<hyper::http::uri::Authority>()
        && !text.contains('@')
        && !parsed.host().is_empty()
        && parsed.port_u16().is_some_and(|port| port > 0)
    {
        return Ok(text.to_owned());
    }
    Err("expected a host and a port, such as desk.example.com:7946")
}

fn issue(arguments: &Arguments, namespace: &str) -> Result<Issued, Failure> {
    let authority = arguments.directory.load()?;
    let pair = authority.issue(&arguments.name, DAY * arguments.days)?;
    let until = pki::parse_certificates(pair.certificate.as_bytes())
        .and_then(|chain| pki::first_expiry(&chain));
    let encoded = |pem: String| k8s_openapi::ByteString(pem.into_bytes());
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": SECRET, "namespace": namespace},
        "type": "kubernetes.io/tls",
        "data": {
            "ca.crt": encoded(authority.bundle.clone()),
            "tls.crt": encoded(pair.certificate),
            "tls.key": encoded(pair.key),
        },
    });
    Ok(Issued {
        authority,
        secret,
        until: date(until.unwrap_or_default()),
    })
}

async fn apply<K: serde::de::DeserializeOwned + Clone + std::fmt::Debug>(
    api: &Api<K>,
    name: &str,
    manifest: &Value,
) -> Result<K, CallError> {
    let params = PatchParams::apply("kubectl-gpupact").force();
    call(api.patch(name, &params, &Patch::Apply(manifest))).await
}

async fn ensure_namespace(client: &Client, name: &str) -> Result<(), CallError> {
    let namespaces = Api::<Namespace>::all(client.clone());
    if call(namespaces.get_opt(name)).await?.is_none() {
        let manifest = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}});
        apply(&namespaces, name, &manifest).await?;
    }
    Ok(())
}
