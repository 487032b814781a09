//! Verdicts while the controller's own picture is behind, partial or of an earlier release than the cluster's.

use harness::{Action, wait_for};

use crate::*;

fn quota(limit: u64, team: &str) -> Value {
    json!({"limit": limit, "home": "shelf", "namespaceSelector": {"matchLabels": {"team": team}}})
}

#[tokio::test]
async fn a_quota_that_a_stalled_watch_hides_or_that_has_a_later_value_is_still_enforced() {
    let fleet = fleet()
        .without_peers()
        .api_proxy()
        .install(&["shelf"])
        .await;
    let site = &fleet["shelf"];
    site.api_proxy().set_rule(|call| {
        match call.contains("/gpuquotas?") && call.contains("watch=true") {
            true => Action::Stall,
            false => Action::Pass,
        }
    });
    site.start().await;
    // The first quota of all, and then one beside it. Each is tried the moment that it exists.
    for team in [QUOTA, "speech"] {
        site.create_namespace(team, json!({"team": team})).await;
        site.dry_run(team, &gpu_pod("probe-", 2)).await.unwrap();
        site.create("GpuQuota", team, quota(1, team)).await.unwrap();
        let refusal = site
            .create_pod(team, &gpu_pod("train-", 2))
            .await
            .unwrap_err();
        assert_says(&refusal.message, &format!("exceeded quota: {team}"));
    }

    site.api_proxy().set_rule(|_| Action::Pass);
    let modes =
        "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/enforcement/enum/-";
    let crd = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/gpuquotas.gpupact.internal";
    site.patch(crd, json!([{"op": "add", "path": modes, "value": "Evict"}]))
        .await;
    wait_for("the later CRD", async || {
        site.try_patch(QUOTA_PATH, &json!({"spec": {"enforcement": "Evict"}}))
            .await
    })
    .await;
    site.kill();
    site.start().await;
    assert_says(
        &site
            .wait_for_reason(QUOTA_PATH, "Enforced", "SpecNotUnderstood")
            .await,
        "spec.enforcement",
    );
    fleet.wait_until_in_effect(QUOTA).await;
    run(site, 1).await.unwrap();
    refused(run(site, 1).await, "LimitReached");
    holds(site, "1").await;
}

#[tokio::test]
async fn a_namespace_that_cannot_be_read_stops_a_pod_only_if_some_quota_could_refuse_it() {
    let fleet = alone(fleet().api_proxy(), 4).await;
    let site = &fleet["shelf"];

    // A StatefulSet sets a prefix too, but its names are not generated.
    let mut member = gpu_pod("web-0", 1);
    member["metadata"]["generateName"] = json!("web-");
    site.create_pod(QUOTA, &member).await.unwrap();
    holds(site, "1").await;
    member["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] = json!("3");
    let again = site.create_pod(QUOTA, &member).await.unwrap_err();
    assert!(
        again.reason == "AlreadyExists" && again.message.contains("quota.gpupact.internal"),
        "{again:?}"
    );
    run(site, 3).await.unwrap();

    site.api_proxy().set_rule(
        |call| match call.starts_with("GET /api/v1/namespaces/vision") {
            true => Action::Fail,
            false => Action::Pass,
        },
    );
    assert_eq!(run(site, 1).await.unwrap_err().code, 503);
    site.patch(QUOTA_PATH, json!({"spec": {"enforcement": "Warn"}}))
        .await;
    site.wait_for_reason(QUOTA_PATH, "Ready", "Enrolled").await;
    let created = site
        .kubectl("create -f examples/demo/1-gpu-pod.yaml")
        .await
        .ok();
    assert_says(
        &created,
        "Warning: cannot tell which GPU quotas apply to namespace vision",
    );
}
