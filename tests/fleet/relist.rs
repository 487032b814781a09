//! A list that one quota asks for leaves the others counting.

use harness::{Action, wait_until};
use tokio_util::sync::CancellationToken;

use crate::*;

/// Holds back each list that begins with `call`, and sends it on to `uri` if given. Returns once a new
/// quota has asked for one, with the token that lets it go.
async fn hold_relist(
    site: &Site,
    quota: &str,
    call: &'static str,
    mut uri: Option<String>,
) -> CancellationToken {
    let gate = CancellationToken::new();
    let held = CancellationToken::new();
    let opens = gate.clone();
    let caught = held.clone();
    site.api_proxy().set_rule(move |made| {
        if !made.starts_with(call) || made.contains("watch=true") {
            return Action::Pass;
        }
        caught.cancel();
        Action::Hold(opens.clone(), uri.take())
    });
    let selector = json!({"matchLabels": {"team": "none"}});
    let spec = json!({"limit": 1, "home": "shelf", "namespaceSelector": selector});
    site.create("GpuQuota", quota, spec).await.unwrap();
    held.cancelled().await;
    gate
}

async fn wait_until_ready(site: &Site, quota: &str) {
    let path = format!("gpuquotas/{quota}");
    let is_ready = async || site.condition(&path, "Ready").await["status"].take();
    wait_until("the new quota", "True", is_ready).await;
}

async fn has_counted(site: &Site, started: u64, ended: u64) {
    let row = json!({"started": started.to_string(), "ended": ended.to_string(), "reserved": "0"});
    site.wait_for_row(QUOTA, row).await;
}

#[tokio::test]
async fn pods_are_counted_and_freed_during_a_relist_and_the_list_takes_nothing_back() {
    let fleet = alone(fleet().api_proxy().flag("--reservation-ttl=1h"), 2).await;
    let site = &fleet["shelf"];

    // The namespaces are slow, and the pods' own list has long arrived.
    let gate = hold_relist(site, "first", "GET /api/v1/namespaces?", None).await;
    let brief = run(site, 1).await.unwrap();
    site.remove_pod(&brief).await;
    has_counted(site, 1, 1).await;
    gate.cancel();
    wait_until_ready(site, "first").await;

    // The pods are slow, and their list shows a pod that has gone since and lacks one that has come.
    let goes = run(site, 1).await.unwrap();
    has_counted(site, 2, 1).await;
    let version = site.get("/api/v1/pods").await["metadata"]["resourceVersion"].take();
    let as_it_was = format!(
        "/api/v1/pods?resourceVersion={}&resourceVersionMatch=Exact",
        version.as_str().unwrap()
    );
    let gate = hold_relist(site, "second", "GET /api/v1/pods?", Some(as_it_was)).await;
    site.remove_pod(&goes).await;
    has_counted(site, 2, 2).await;
    let comes = run(site, 2).await.unwrap();
    has_counted(site, 4, 2).await;
    gate.cancel();
    wait_until_ready(site, "second").await;

    // The new watch has taken over. Had the list been believed, both pods would have started twice.
    site.remove_pod(&comes).await;
    has_counted(site, 4, 4).await;
}
