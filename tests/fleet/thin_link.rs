//! Real controllers on a thin link. `tests/protocol/links` has the same in a model, at no cost.

use futures::{StreamExt, stream};
use harness::{LinkState, gpu_pod};
use serde_json::json;

use crate::*;

/// A pod is charged to every quota of its namespace, which spares the test most of its creates.
const QUOTAS_A_NAMESPACE: usize = 10;

#[tokio::test]
#[ignore = "it takes minutes; QUOTAS sets its size"]
async fn borrows_pass_while_a_link_of_5_kb_a_second_repairs_200_quotas() {
    let quotas = std::env::var("QUOTAS").map_or(200, |count| count.parse().unwrap());
    let builder = fleet().dial_out_only("desk");
    let fleet = sharing(builder, &[("shelf", 8), ("desk", 0)]).await;
    let shelf = &fleet["shelf"];
    let desk = &fleet["desk"];
    let quota = |number: usize| format!("team-{number:03}");
    let namespace = |number: usize| format!("group-{}", number / QUOTAS_A_NAMESPACE);
    for site in &fleet.sites {
        let create = async |number| {
            let selector = json!({"matchLabels": {"team": namespace(number)}});
            let spec = json!({"limit": 16, "home": "shelf", "namespaceSelector": selector});
            site.create("GpuQuota", &quota(number), spec).await.unwrap();
        };
        stream::iter(0..quotas).for_each_concurrent(8, create).await;
    }
    for number in 0..quotas {
        desk.wait_for_row(&quota(number), json!({"share": "8"}))
            .await;
    }

    fleet.set_links("*", "*", LinkState::Cut);
    desk.wait_for_reason("gpusites/shelf", "Connected", "Silent")
        .await;
    for name in (0..quotas).step_by(QUOTAS_A_NAMESPACE).map(namespace) {
        shelf.create_namespace(&name, json!({"team": name})).await;
        let pod = shelf.create_pod(&name, &gpu_pod("train-", 2)).await;
        shelf.bind(&pod.unwrap()).await;
    }

    fleet.set_links("*", "*", LinkState::Throttled(5000));
    fleet.wait_for_contact().await;
    // One borrow at once, and one after each eighth of the repair.
    for number in (0..quotas).step_by(quotas.div_ceil(8)) {
        run(desk, 1).await.unwrap();
        wait_for_pod_of_shelf(desk, &quota(number)).await;
    }
    for number in 0..quotas {
        wait_for_pod_of_shelf(desk, &quota(number)).await;
    }
}

async fn wait_for_pod_of_shelf(desk: &Site, quota: &str) {
    let in_use = async || desk.row(quota, "shelf").await["inUse"].take();
    harness::wait_until(quota, json!("2"), in_use).await;
}
