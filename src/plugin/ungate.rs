//! `ungate`: takes our scheduling gate off pods, for when no controller is left to do it.

use clap::Args;
use kube::api::ListParams;
use serde_json::json;

use super::output::Change;
use super::{Failure, Target};
use crate::cluster::{CALL_TIMEOUT, list_with, patch_pod};
use crate::view;
use crate::workload::{Metadata, Pod, gate_removal};

#[derive(Args)]
pub(super) struct Arguments {
    /// Only pods in these namespaces [default: all]
    #[arg(value_name = "NAMESPACE")]
    namespaces: Vec<String>,
    #[command(flatten)]
    change: Change,
}

pub(super) async fn run(
    Arguments { namespaces, change }: Arguments,
    target: &Target,
) -> Result<(), Failure> {
    let client = target.connect().await?;
    let is_wanted = |pod: &Pod| {
        pod.gates().ours && (namespaces.is_empty() || namespaces.contains(&pod.metadata.namespace))
    };
    let keep = |pod: Pod| is_wanted(&pod).then_some(pod.metadata);
    let (gated, _) = list_with(
        &client,
        "/api/v1/pods",
        ListParams::default().fields("spec.nodeName="),
        keep,
    )
    .await?;
    let (mut patches, mut refusals) = (Vec::new(), Vec::new());
    for Metadata {
        namespace,
        name,
        uid,
        ..
    } in gated
    {
        let mut patch = gate_removal(&uid);
        if !change.dry_run {
            match patch_pod(&client, &namespace, &name, &patch, CALL_TIMEOUT).await {
                Ok(()) => {}
                Err(error) if error.has_code(404) => continue,
                Err(error) => {
                    refusals.push(format!("{namespace}/{name}: {error}"));
                    continue;
                }
            }
        }
        (patch["apiVersion"], patch["kind"]) = (json!("v1"), json!("Pod"));
        (patch["metadata"]["namespace"], patch["metadata"]["name"]) =
            (json!(namespace), json!(name));
        patches.push(patch);
    }
    change.report(
        &patches,
        &format!(
            "Removed the gate from {}.\n",
            view::pods(patches.len() as i64)
        ),
    )?;
    let Some(first) = refusals.first() else {
        return Ok(());
    };
    Err(Failure::Refused(format!(
        "the gate stays on {}. While the webhook is installed, it judges each removal: uninstall first, or label the \
         namespace gpupact.internal/bypass. The first was {first}",
        view::pods(refusals.len() as i64)
    )))
}
