//! What a site spends on a load: CPU, and calls to its API server.

use std::collections::BTreeMap;

use harness::Site;

/// Each kind of call, and labels that its lines of `apiserver_request_total` have.
const CALLS: [(&str, &[&str]); 5] = [
    (
        "ledger writes",
        &[LEDGERS, r#"verb="PUT""#, r#"code="200""#],
    ),
    ("ledger conflicts", &[LEDGERS, r#"code="409""#]),
    ("ledger reads", &[LEDGERS, r#"verb="GET""#]),
    (
        "namespace reads",
        &[r#"resource="namespaces""#, r#"verb="GET""#],
    ),
    (
        "quota lists",
        &[r#"resource="gpuquotas""#, r#"verb="LIST""#],
    ),
];
const LEDGERS: &str = r#"resource="gpuledgers""#;

#[derive(Default)]
pub struct Costs(BTreeMap<&'static str, f64>);

impl Costs {
    /// Runs `load`, and adds what the site spent meanwhile.
    pub async fn add<T>(&mut self, site: &Site, load: impl Future<Output = T>) -> T {
        // Reading the calls takes CPU of the API server, so that is read inside them.
        let mut before = calls(site).await;
        before.extend(cpu(site));
        let result = load.await;
        let mut after = cpu(site);
        after.extend(calls(site).await);
        for (name, figure) in after {
            *self.0.entry(name).or_default() += figure - before[name];
        }
        result
    }

    pub fn for_each_of(&self, creates: usize) -> String {
        let mut parts = Vec::new();
        for (name, total) in &self.0 {
            if *total > 0.0 {
                parts.push(format!("{name} {:.3}", total / creates as f64));
            }
        }
        parts.join(", ")
    }
}

fn cpu(site: &Site) -> BTreeMap<&'static str, f64> {
    let running = site.replicas.iter().filter(|replica| replica.is_running());
    let controller = running.map(harness::Replica::cpu_time).sum();
    let times = [
        ("CPU ms of the API server and etcd", site.plane.cpu_time()),
        ("CPU ms of the controller", controller),
    ];
    times
        .map(|(name, time)| (name, time.as_secs_f64() * 1000.0))
        .into()
}

async fn calls(site: &Site) -> BTreeMap<&'static str, f64> {
    let metrics = site.get("/metrics").await;
    let mut calls = BTreeMap::from(CALLS.map(|(name, _)| (name, 0.0)));
    for line in metrics.as_str().expect("the API server's metrics").lines() {
        let Some(sample) = line.strip_prefix("apiserver_request_total{") else {
            continue;
        };
        let (labels, count) = sample.rsplit_once("} ").expect("a sample");
        for (name, wanted) in CALLS {
            if wanted.iter().all(|label| labels.contains(label)) {
                *calls.entry(name).or_default() += count.parse::<f64>().expect("a count");
            }
        }
    }
    calls
}
