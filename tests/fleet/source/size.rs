//! A large fleet's configuration, on real API servers.

use std::time::Instant;

use harness::wait_until;

use super::{Sourced, apply, limits, set_limit, sourced, wait_for_status};
use crate::{QUOTA, QUOTA_PATH, json};

/// Three of the sites are real. The others are never heard, so every list of missing sites is at its longest.
#[tokio::test]
#[ignore = "it takes minutes"]
async fn no_object_passes_256_kib_with_200_sites_and_500_quotas() {
    let Sourced { fleet, link: _link } = sourced().await;
    let (shelf, edge) = (&fleet["shelf"], &fleet["edge"]);
    for number in 3..200 {
        let name = format!("{number}-{}", "site".repeat(14));
        shelf.create("GpuSite", &name, json!({})).await.unwrap();
    }
    apply(shelf, QUOTA, 1).await;
    for count in 2..=500 {
        apply(shelf, &format!("team-{}", count - 1), 8).await;
        // Three sites take longer to found them all than one wait allows.
        if count % 25 == 0 {
            wait_until("the quotas at edge", count, async || {
                limits(edge).await.as_object().unwrap().len()
            })
            .await;
        }
    }
    wait_for_status(shelf, "sitesUpToDate", json!("3/200")).await;

    let began = Instant::now();
    set_limit(shelf, 2).await;
    wait_until("the edit", 2, async || {
        edge.get(QUOTA_PATH).await["spec"]["limit"].take()
    })
    .await;
    println!("an edit reached edge after {:?}", began.elapsed());
    edge.wait_for_reason("gpuquotas/team-499", "Agreed", "SameEverywhere")
        .await;

    for kind in [
        "gpumanifests",
        "gpusites",
        "gpuquotas",
        "gpuledgers",
        "gpuusages",
    ] {
        let mut sizes = Vec::new();
        for site in &fleet.sites {
            let objects = site.list(kind).await;
            sizes.extend(objects.iter().map(|object| object.to_string().len()));
        }
        let largest = sizes.into_iter().max().unwrap();
        println!("the largest of the {kind} has {largest} bytes");
        assert!(largest <= 256 * 1024);
    }
}
