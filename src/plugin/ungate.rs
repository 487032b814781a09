//! `ungate`: takes our scheduling gate off pods, for when no controller is left to do it.

use clap::Args;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::output::Change;
use super::{Failure, Target};
use crate::cluster::{CALL_TIMEOUT, call, call_within};
use crate::view;
use crate::workload::{GATE, gate_removal};

#[derive(Args)]
pub(super) struct Arguments {
    /// Only pods in these namespaces [default: all]
    #[arg(value_name = "NAMESPACE")]
    namespaces: Vec<String>,
    #[command(flatten)]
    change: Change,
}

pub(super) async fn run(Arguments { namespaces, change }: Arguments, target: &Target) -> Result<(), Failure> {
    let client = target.connect().await?;
    let (mut params, mut gated) = (ListParams::default().fields("spec.nodeName=").limit(500), Vec::new());
    loop {
        let page = call_within(CALL_TIMEOUT * 6, Api::<Pod>::all(client.clone()).list(&params)).await?;
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        let has_gate = |pod: &Pod| {
            pod.spec.iter().flat_map(|spec| spec.scheduling_gates.iter().flatten()).any(|gate| gate.name == GATE)
        };
        let names = page
            .items
            .into_iter()
            .filter(has_gate)
            .map(|pod| (pod.namespace().unwrap_or_default(), pod.name_any(), pod.uid()));
        gated.extend(names.filter(|(namespace, ..)| namespaces.is_empty() || namespaces.contains(namespace)));
        if params.continue_token.is_none() {
            break;
        }
    }
    let (mut patches, mut refusals) = (Vec::new(), Vec::new());
    for (namespace, name, uid) in gated {
        let mut patch = gate_removal(&uid.unwrap_or_default());
        if !change.dry_run {
            let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
            match call(pods.patch_metadata(&name, &PatchParams::default(), &Patch::Strategic(&patch))).await {
                Ok(_) => {}
                Err(error) if error.has_code(404) => continue,
                Err(error) => {
                    refusals.push(format!("{namespace}/{name}: {error}"));
                    continue;
                }
            }
        }
        (patch["apiVersion"], patch["kind"]) = (json!("v1"), json!("Pod"));
        (patch["metadata"]["namespace"], patch["metadata"]["name"]) = (json!(namespace), json!(name));
        patches.push(patch);
    }
    change.report(&patches, &format!("Removed the gate from {}.\n", view::pods(patches.len() as i64)))?;
    let Some(first) = refusals.first() else { return Ok(()) };
    Err(Failure::Refused(format!(
        "the gate stays on {}. While the webhook is installed, it judges each removal: uninstall first, or label the \
         namespace gpupact.internal/bypass. The first was {first}",
        view::pods(refusals.len() as i64)
    )))
}
