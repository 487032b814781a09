//! The story that `make demo` plays and a test checks: one script, with real kubectl.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use crate::{Fleet, LinkState, wait_until};

pub const SITES: [&str; 3] = ["shelf", "desk", "bench"];

/// Panics if anything goes otherwise than told.
pub async fn play(fleet: &Fleet) {
    heading("One quota of 6 GPUs. Its share rests at shelf (4), desk (2) and bench (0).");
    for site in SITES {
        succeed(
            fleet,
            &format!("--context {site} apply -f examples/demo/quota.yaml"),
        )
        .await;
    }
    waiting(
        "the shares to settle",
        fleet.wait_for_shares("vision", &[4, 2, 0], 0),
    )
    .await;
    show_shares(fleet, "bench").await;

    heading("Shelf runs 3 GPUs, and desk 1.");
    start(fleet, "shelf", 3).await;
    start(fleet, "desk", 1).await;
    waiting(
        "every site to hear of them",
        fleet.wait_for_shares("vision", &[4, 2, 0], 4),
    )
    .await;
    succeed(fleet, "--context shelf get gpuusage").await;

    heading("The links fail.");
    fleet.set_links("*", "*", LinkState::Cut);
    waiting("the sites to notice", wait_for_contact(fleet, "1/3")).await;
    succeed(fleet, "--context shelf get gpuusage").await;

    heading("Both read 4 of 6. If each took 2 more, that would be 8. But each has only 1 left.");
    for (site, other) in [("shelf", "desk"), ("desk", "shelf")] {
        let refusal = run(fleet, &create(site, 2)).await;
        assert!(
            !refusal.success,
            "{site} admitted a pod that it has no share for"
        );
        let facts = [
            "(Forbidden)",
            "exceeded quota: vision",
            "requested: 2 GPUs",
            "4 of 6",
            "ShareStranded",
        ]
        .map(String::from);
        for fact in facts.into_iter().chain([
            format!("free at {site}: 1"),
            format!("1 GPU idle at {other} (silent for "),
        ]) {
            assert!(
                refusal.text.contains(&fact),
                "the refusal does not say {fact:?}"
            );
        }
    }

    succeed(fleet, "gpupact status --context shelf").await;

    heading("Contact returns. Shelf asks again, and desk's idle GPU moves while kubectl waits.");
    fleet.heal();
    waiting("the sites to reconnect", wait_for_contact(fleet, "3/3")).await;
    start(fleet, "shelf", 2).await;
    waiting(
        "every site to hear of it",
        fleet.wait_for_shares("vision", &[5, 1, 0], 6),
    )
    .await;

    heading("Shares are 5, 1 and 0, and every site reads 6 of 6.");
    for site in SITES {
        let table = succeed(fleet, &format!("--context {site} get gpuusage")).await;
        let row: Vec<&str> = table
            .lines()
            .last()
            .unwrap_or_default()
            .split_whitespace()
            .collect();
        assert_eq!(row[..3], ["vision", "6", "6"]);
    }

    heading("Any site can show who holds what, and the bill. Bench has run nothing.");
    let is_billed = async |site: &str| {
        fleet["bench"].row("vision", site).await["gpuSeconds"].as_i64() > Some(0)
    };
    waiting(
        "a checkpoint",
        wait_until("the bill", true, async || {
            is_billed("shelf").await && is_billed("desk").await
        }),
    )
    .await;
    assert!(
        succeed(fleet, "gpupact status --context bench")
            .await
            .contains("vision: 6 of 6 GPUs in use")
    );
    assert_eq!(
        succeed(fleet, "gpupact report --context bench")
            .await
            .matches(" vision ")
            .count(),
        3
    );
}

pub fn heading(text: &str) {
    println!("\n{}", bold(&format!("# {text}")));
}

/// Prints a dot every half second until `work` is done.
pub async fn waiting<T>(what: &str, work: impl Future<Output = T>) -> T {
    print!("  waiting for {what} ");
    let dots = async {
        loop {
            print!(".");
            _ = std::io::stdout().flush();
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let result = tokio::select! { result = work => result, never = dots => never };
    println!();
    result
}

/// Creates a pod, and marks it as running, as a kubelet would.
async fn start(fleet: &Fleet, site: &str, gpus: u32) {
    succeed(fleet, &create(site, gpus)).await;
    let pods = "/api/v1/namespaces/vision/pods";
    for pod in fleet[site].list(pods).await {
        if pod["status"]["phase"] == "Pending" {
            let name = pod["metadata"]["name"].as_str().expect("a name");
            fleet[site]
                .set_phase(&format!("{pods}/{name}"), "Running")
                .await;
        }
    }
}

fn create(site: &str, gpus: u32) -> String {
    format!("--context {site} create -f examples/demo/{gpus}-gpu-pod.yaml")
}

async fn wait_for_contact(fleet: &Fleet, expected: &str) {
    for site in &fleet.sites {
        wait_until("the sites in contact", expected, async || {
            site.usage("vision").await["sitesInContact"].take()
        })
        .await;
    }
}

async fn show_shares(fleet: &Fleet, site: &str) {
    let columns =
        "SITES:.status.sites[*].name,SHARES:.status.sites[*].share,IN-USE:.status.sites[*].inUse";
    succeed(
        fleet,
        &format!("--context {site} get gpuusage vision -o custom-columns={columns}"),
    )
    .await;
}

pub(crate) async fn succeed(fleet: &Fleet, arguments: &str) -> String {
    run(fleet, arguments).await.ok()
}

async fn run(fleet: &Fleet, arguments: &str) -> crate::Output {
    let quoted = arguments.split(' ').map(|word| {
        if word.contains('*') {
            format!("'{word}'")
        } else {
            word.to_owned()
        }
    });
    println!(
        "{} kubectl {}",
        bold("$"),
        quoted.collect::<Vec<_>>().join(" ")
    );
    let output = fleet.kubectl(arguments).await;
    print!("{}", output.text);
    output
}

fn bold(text: &str) -> String {
    let colour = std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    if colour {
        format!("\x1b[1m{text}\x1b[0m")
    } else {
        text.to_owned()
    }
}
