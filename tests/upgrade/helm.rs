//! Helm upgrades the release's chart and rolls it back, while the webhooks' paths change hands.

use std::cell::Cell;
use std::time::Duration;

use harness::{Builder, Fleet, Site, VALIDATING, gpu_pod, tool, wait_for, wait_until};
use serde_json::json;

use crate::{pods, release, today};

const PACE: Duration = Duration::from_millis(50);
const WEBHOOKS: usize = 6;

#[tokio::test]
async fn helm_upgrades_and_rolls_back_with_no_conflict_and_no_failed_call() {
    let builder = Builder::new(release().controller)
        .manifests_in(release().source)
        .through_service();
    let fleet = builder
        .replicas(2)
        .without_peers()
        .install(&["shelf"])
        .await;
    let site = &fleet["shelf"];
    // Helm must be the only owner of what changes. The account stays, as the replicas have its token.
    let kinds = "deploy,clusterrole,role,validatingadmissionpolicy,validatingwebhookconfiguration,mutatingwebhookconfiguration";
    site.kubectl(&format!(
        "delete {kinds} --namespace gpupact-system --selector app.kubernetes.io/name=gpupact"
    ))
    .await
    .ok();
    let chart = release().source.join("deploy/chart");
    helm(
        &fleet,
        &format!(
            "install gpupact {} --set=site=shelf --take-ownership --force-conflicts",
            chart.display()
        ),
    )
    .await;
    pods::create_all(site, &release()).await;
    site.start().await;
    fleet.add_quota("vision", json!({"limit": 1})).await;
    fleet
        .add_quota("queue", json!({"limit": 1, "enforcement": "Queue"}))
        .await;
    wait_for("pods to get their gate", async || {
        site.dry_run("queue", &gpu_pod("probe-", 2)).await
    })
    .await;

    let done = Cell::new(false);
    let calls = async {
        while !done.get() {
            site.dry_run("queue", &gpu_pod("probe-", 2))
                .await
                .expect("a pod did not get its gate");
            let refusal = site
                .dry_run("vision", &gpu_pod("probe-", 2))
                .await
                .expect_err("a pod was not judged");
            assert!(refusal.message.contains("exceeded quota"), "{refusal:?}");
            tokio::time::sleep(PACE).await;
        }
    };
    tokio::join!(calls, async {
        upgrade_and_roll_back(&fleet, site).await;
        done.set(true);
    });
}

async fn upgrade_and_roll_back(fleet: &Fleet, site: &Site) {
    let upgrade = "upgrade gpupact deploy/chart --reuse-values";
    let secrets = async || {
        site.webhook_paths()
            .await
            .iter()
            .filter(|path| path.len() > 32)
            .count()
    };
    let spares = async || {
        site.get(VALIDATING).await["webhooks"]
            .to_string()
            .contains("is-not-spared")
    };
    let (first, second) = (&site.replicas[0], &site.replicas[1]);

    helm(fleet, upgrade).await;
    pods::replace(site, first, &today()).await;
    assert_eq!(
        secrets().await,
        0,
        "a replica of the release is still serving"
    );
    let mut doctor = fleet.sandbox.command(today().plugin);
    doctor
        .arg("--kubeconfig")
        .arg(fleet.kubeconfig())
        .arg("doctor");
    let report = fleet.sandbox.run(doctor).await.text;
    assert!(
        report.contains("note  guard: any pod can call the webhook"),
        "{report}"
    );
    pods::replace(site, second, &today()).await;
    wait_until("the secret paths", WEBHOOKS, secrets).await;
    wait_until(
        "whether runtime classes are spared, under the release's values",
        true,
        spares,
    )
    .await;

    helm(fleet, upgrade).await;
    assert_eq!(
        secrets().await,
        WEBHOOKS,
        "a later upgrade opened the paths"
    );
    // As when the plain manifests are applied.
    helm(fleet, &format!("{upgrade} --set=webhook.renderPaths=true")).await;
    wait_until("the secret paths", WEBHOOKS, secrets).await;

    // `kubectl rollout undo`, and forward again.
    pods::replace(site, first, &release()).await;
    pods::replace(site, first, &today()).await;
    wait_until("the secret paths", WEBHOOKS, secrets).await;

    helm(fleet, "rollback gpupact 1").await;
    assert_eq!(
        secrets().await,
        0,
        "the rollback left paths that the release does not serve"
    );
    for replica in &site.replicas {
        pods::replace(site, replica, &release()).await;
    }
    assert!(
        !spares().await,
        "the release would never take that condition off"
    );
}

/// `arguments` are split at spaces.
async fn helm(fleet: &Fleet, arguments: &str) {
    let mut helm = fleet.sandbox.command(tool("helm"));
    helm.env("KUBECONFIG", fleet.kubeconfig())
        .args(arguments.split(' '))
        .arg("--namespace=gpupact-system");
    fleet.sandbox.run(helm).await.ok();
}
