//! The webhook at one site.

use futures::future::join_all;
use harness::{Action, gpu_pod, wait_for, wait_until};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::*;

#[tokio::test]
async fn a_name_that_is_taken_gets_already_exists_and_holds_no_share() {
    let fleet = alone(fleet(), 4).await;
    let site = &fleet["shelf"];
    site.create_pod(QUOTA, &gpu_pod("a", 1)).await.unwrap();
    for _ in 0..10 {
        let refusal = site.create_pod(QUOTA, &gpu_pod("a", 1)).await.unwrap_err();
        assert_eq!(
            (refusal.code, refusal.reason.as_str()),
            (409, "AlreadyExists")
        );
    }
    run(site, 3).await.unwrap();
    assert_says(&refused(run(site, 1).await, "LimitReached"), "4 of 4");
}

#[tokio::test]
async fn twenty_creates_at_once_over_two_namespaces_admit_exactly_the_limit() {
    let fleet = alone(fleet(), 4).await;
    let site = &fleet["shelf"];
    site.create_namespace("vision-dev", json!({"team": QUOTA}))
        .await;
    let pod = gpu_pod("train-", 1);
    let results =
        join_all((0..20).map(|turn| site.create_pod([QUOTA, "vision-dev"][turn % 2], &pod))).await;
    let (allowed, rest): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    assert_eq!(allowed.len(), 4);
    rest.into_iter()
        .for_each(|result| _ = refused(result, "LimitReached"));
}

#[tokio::test]
async fn share_returns_after_the_reservation_time_when_a_later_step_refuses() {
    let fleet = alone(fleet().flag("--reservation-ttl=5s"), 4).await;
    let site = &fleet["shelf"];
    let quotas = "/api/v1/namespaces/vision/resourcequotas";
    site.post(
        quotas,
        &json!({"metadata": {"name": "none"}, "spec": {"hard": {"pods": "0"}}}),
    )
    .await
    .unwrap();
    site.patch(
        &format!("{quotas}/none/status"),
        json!({"status": {"hard": {"pods": "0"}, "used": {"pods": "0"}}}),
    )
    .await;
    wait_for("the ResourceQuota", async || {
        site.dry_run(QUOTA, &gpu_pod("probe", 0))
            .await
            .err()
            .ok_or("allowed")
    })
    .await;

    assert_says(
        &run(site, 3).await.unwrap_err().message,
        "exceeded quota: none",
    );
    site.wait_for_row(QUOTA, json!({"reserved": "3"})).await;
    site.wait_for_row(
        QUOTA,
        json!({"reserved": "0", "share": "4", "started": "0", "gpuSeconds": 0}),
    )
    .await;
}

#[tokio::test]
async fn the_quota_applies_from_a_namespaces_first_pod_and_pods_move_with_it() {
    let fleet = alone(fleet().api_proxy(), 2).await;
    let site = &fleet["shelf"];
    fleet.add_quota("speech", json!({"limit": 1})).await;

    // With its watch stalled, the controller cannot have heard of the namespace.
    site.api_proxy().set_rule(|call| {
        if call.contains("/namespaces?") && call.contains("watch=true") {
            Action::Stall
        } else {
            Action::Pass
        }
    });
    site.kill();
    site.start().await;
    site.create_namespace("new", json!({})).await;
    site.patch(
        "/api/v1/namespaces/new",
        json!({"metadata": {"labels": {"team": QUOTA}}}),
    )
    .await;
    refused(
        site.create_pod("new", &gpu_pod("large", 3)).await,
        "LimitReached",
    );
    site.create_pod("new", &gpu_pod("small", 2)).await.unwrap();
    site.api_proxy().set_rule(|_| Action::Pass);
    holds(site, "2").await;

    site.patch(
        "/api/v1/namespaces/new",
        json!({"metadata": {"labels": {"team": "speech"}}}),
    )
    .await;
    site.wait_for_row(QUOTA, json!({"inUse": "0"})).await;
    site.wait_for_row("speech", json!({"inUse": "2", "overdraft": "1"}))
        .await;
    refused(
        site.create_pod("speech", &gpu_pod("more", 1)).await,
        "Overdraft",
    );
    run(site, 2).await.unwrap();
}

#[tokio::test]
async fn a_ledger_write_that_hangs_is_refused_in_time_and_cleaned_up_if_it_lands() {
    // The reservation time is too long to be what cleans up.
    let fleet = alone(
        fleet()
            .api_proxy()
            .flag("--borrow-timeout=1s")
            .flag("--reservation-ttl=1h"),
        4,
    )
    .await;
    let site = &fleet["shelf"];
    let gate = CancellationToken::new();
    let held = gate.clone();
    site.api_proxy().set_rule(move |call| {
        if call.starts_with("PUT") && call.contains("gpuledgers") {
            Action::Hold(held.clone(), None)
        } else {
            Action::Pass
        }
    });
    let version =
        async || site.get("gpuledgers/vision").await["metadata"]["resourceVersion"].take();
    let before = version().await;

    // Had the API server's deadline passed, it would have answered 500 itself.
    assert_says(
        &refused(run(site, 3).await, "LedgerUnavailable"),
        "GpuLedger",
    );
    assert_eq!(version().await, before);

    gate.cancel();
    wait_until("the late write to land", true, async || {
        version().await != before
    })
    .await;
    let state = async || {
        site.get("gpuledgers/vision").await["spec"]["state"]
            .take()
            .to_string()
    };
    wait_until("a reservation to be left", false, async || {
        state().await.contains("reservations")
    })
    .await;
    run(site, 4).await.unwrap();
}

#[tokio::test]
async fn with_the_controller_down_only_gpu_pods_under_the_webhook_are_refused() {
    let fleet = alone(fleet(), 1).await;
    let site = &fleet["shelf"];
    site.create_namespace(
        "urgent",
        json!({"team": QUOTA, "gpupact.internal/bypass": ""}),
    )
    .await;
    site.kill();
    assert_eq!(run(site, 1).await.unwrap_err().code, 500);

    let containers = [
        json!({}),
        json!({"resources": {"requests": {"cpu": "1"}}}),
        json!({"resources": {"limits": {"memory": "1Gi", "nvidia.com/gpu": "0", "example.com/nic": "1"}}}),
    ];
    for mut container in containers {
        (container["name"], container["image"]) = (json!("main"), json!("web"));
        let mut init = container.clone();
        init["name"] = json!("init");
        for spec in [
            json!({"containers": [container]}),
            json!({"containers": [container], "initContainers": [init]}),
        ] {
            site.create_pod(
                QUOTA,
                &json!({"metadata": {"generateName": "web-"}, "spec": spec}),
            )
            .await
            .unwrap();
        }
    }
    let deployment = site
        .get("/apis/apps/v1/namespaces/gpupact-system/deployments/gpupact")
        .await;
    let own =
        json!({"metadata": {"name": "gpupact-0"}, "spec": deployment["spec"]["template"]["spec"]});
    site.create_pod("gpupact-system", &own).await.unwrap();
    site.create_pod("kube-system", &gpu_pod("validator", 1))
        .await
        .unwrap();

    site.create_pod("urgent", &gpu_pod("bypassed", 3))
        .await
        .unwrap();
    site.start().await;
    site.wait_for_row(QUOTA, json!({"inUse": "3", "overdraft": "2"}))
        .await;
}

#[tokio::test]
async fn the_tenant_of_these_tests_has_rights_only_in_its_namespace() {
    let fleet = alone(fleet(), 1).await;
    let (site, pod) = (&fleet["shelf"], gpu_pod("train", 1));
    let tenant = site.tenant(QUOTA).await;
    let path = tenant.create_pod(QUOTA, &pod).await.unwrap();
    let bypass = json!({"metadata": {"labels": {"gpupact.internal/bypass": "true"}}});
    for refusal in [
        tenant.create_pod("default", &pod).await.unwrap_err(),
        tenant
            .try_patch("/api/v1/namespaces/vision", &bypass)
            .await
            .unwrap_err(),
        tenant
            .try_patch(QUOTA_PATH, &json!({"spec": {"limit": 9}}))
            .await
            .unwrap_err(),
        tenant
            .try_patch(
                &format!("{path}/status"),
                &json!({"status": {"phase": "Failed"}}),
            )
            .await
            .unwrap_err(),
    ] {
        assert_says(
            &refusal.message,
            r#"User "system:serviceaccount:vision:tenant" cannot"#,
        );
    }
}

#[tokio::test]
async fn warn_lets_a_pod_in_says_so_and_counts_it_as_an_overdraft() {
    let fleet = fleet().without_peers().start(&["shelf"]).await;
    fleet
        .add_quota(QUOTA, json!({"limit": 2, "enforcement": "Warn"}))
        .await;
    let site = &fleet["shelf"];
    let quiet = site
        .kubectl(&format!(
            "{AS_TENANT} create -f examples/demo/2-gpu-pod.yaml"
        ))
        .await
        .ok();
    assert!(!quiet.contains("Warning"), "{quiet}");
    let warned = site
        .kubectl(&format!(
            "{AS_TENANT} create -f examples/demo/1-gpu-pod.yaml"
        ))
        .await
        .ok();
    assert_says(&warned, "Warning: exceeded quota: vision");
    site.wait_for_row(QUOTA, json!({"inUse": "3", "overdraft": "1"}))
        .await;
    site.wait_for_reason(QUOTA_PATH, "LimitInEffect", "Overdrawn")
        .await;

    let events = async || site.kubectl("describe gpuquota vision").await.text;
    wait_until("the event", true, async || {
        events().await.contains("was warned: exceeded quota")
    })
    .await;
    let labels = r#"quota="vision",verdict="warned",cause="LimitReached""#;
    assert_eq!(
        site.replicas[0]
            .metric("gpupact_verdicts_total", labels)
            .await,
        Some(1.0)
    );
}

#[tokio::test]
async fn a_pod_must_pass_every_quota_and_a_refusal_frees_the_others() {
    let fleet = alone(fleet().flag("--reservation-ttl=1h"), 2).await;
    let site = &fleet["shelf"];
    let teams = json!({"matchExpressions": [{"key": "team", "operator": "In", "values": [QUOTA, "speech"]}]});
    fleet
        .add_quota(
            "speech",
            json!({"limit": 3, "sites": [{"name": "shelf", "max": 2}]}),
        )
        .await;
    fleet
        .add_quota(
            "department",
            json!({"limit": 3, "namespaceSelector": teams}),
        )
        .await;

    // The department's quota comes first by name, and has room.
    assert_says(
        &refused(run(site, 3).await, "LimitReached"),
        "exceeded quota: vision",
    );
    refused(
        site.create_pod("speech", &gpu_pod("large", 3)).await,
        "SiteMax",
    );
    run(site, 2).await.unwrap();
    assert_says(
        &refused(
            site.create_pod("speech", &gpu_pod("two", 2)).await,
            "LimitReached",
        ),
        "exceeded quota: department",
    );
    site.create_pod("speech", &gpu_pod("one", 1)).await.unwrap();
    site.create_pod("default", &gpu_pod("unselected", 100))
        .await
        .unwrap();
    site.wait_for_row("department", json!({"inUse": "3", "reserved": "0"}))
        .await;
}

#[tokio::test]
async fn deleting_a_quota_ends_enforcement_and_a_new_one_carries_on_its_history() {
    let fleet = alone(fleet(), 2).await;
    let site = &fleet["shelf"];
    let pod = run(site, 2).await.unwrap();
    site.remove_pod(&pod).await;
    site.wait_for_row(QUOTA, json!({"started": "2", "ended": "2"}))
        .await;
    let (spec, epoch) = (
        site.get(QUOTA_PATH).await["spec"].take(),
        site.row(QUOTA, "shelf").await["epoch"].take(),
    );

    site.delete(QUOTA_PATH).await;
    wait_for("enforcement to end", async || {
        site.dry_run(QUOTA, &gpu_pod("large", 9)).await
    })
    .await;
    assert_ne!(site.usage(QUOTA).await, Value::Null);

    site.create("GpuQuota", QUOTA, spec).await.unwrap();
    fleet.wait_until_in_effect(QUOTA).await;
    run(site, 1).await.unwrap();
    site.wait_for_row(
        QUOTA,
        json!({"epoch": epoch, "started": "3", "ended": "2", "share": "2"}),
    )
    .await;
}
