//! What programs read from a fleet: metrics, the status of our resources, and the plugin's machine output.

use std::collections::BTreeSet;

use harness::{Fleet, Output, wait_for};
use serde_json::{Value, json};

use crate::{Build, release, today};

/// Their figures must be the same from either plugin.
const READINGS: [&str; 8] = [
    "status -o json",
    "explain vision --gpus 1 -o json",
    "explain vision --gpus 100 -o json",
    "explain queue --gpus 1 -o json",
    "report -o json",
    "site add lab --peer --address lab.example.com:7946 --dry-run -o json",
    "site retire bench --dry-run -o json",
    "simulate examples/trace.csv --limit 6 -o json",
];
/// Its checks may come and go.
const DOCTOR: &str = "doctor -o json";
/// These fields hold words for people, or the time of the reading.
const VARYING: [&str; 5] = [
    "message",
    "problems",
    "complete_until",
    "longestWaitSeconds",
    "spentInSeconds",
];

/// The names in everything that can be read from the fleet with this plugin, and each command's exit code.
pub async fn names(fleet: &Fleet, build: &Build) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for arguments in READINGS.into_iter().chain([DOCTOR]) {
        let output = plugin(fleet, build, arguments).await;
        names.insert(format!("{arguments}: exits with {:?}", output.code));
        names.extend(fields(arguments, &data(&output)));
    }
    let csv = plugin(fleet, build, "report -o csv").await.ok();
    for (place, column) in csv.lines().next().unwrap().split(',').enumerate() {
        names.insert(format!("report -o csv: column {place} is {column}"));
    }

    for site in &fleet.sites {
        for kind in ["gpuquotas", "gpusites", "gpuusages"] {
            for object in site.list(kind).await {
                names.extend(fields(kind, &object["status"]));
                for condition in object["status"]["conditions"]
                    .as_array()
                    .into_iter()
                    .flatten()
                {
                    names.insert(format!("{kind}: condition {}", condition["type"]));
                }
            }
        }
        for replica in &site.replicas {
            names.extend(
                replica
                    .http_get("/metrics")
                    .await
                    .unwrap()
                    .lines()
                    .filter_map(metric),
            );
        }
    }
    names
}

/// Waits until today's plugin prints every figure that the release's does.
pub async fn wait_until_the_plugins_agree(fleet: &Fleet) {
    for arguments in READINGS {
        wait_for(
            &format!("both plugins to agree on `{arguments}`"),
            async || {
                let (old, new) = (
                    plugin(fleet, &release(), arguments).await,
                    plugin(fleet, &today(), arguments).await,
                );
                if old.code == new.code && covers(&data(&new), &data(&old)) {
                    Ok(())
                } else {
                    Err((old, new))
                }
            },
        )
        .await;
    }
}

/// Shelf took the manifests before the image, desk came last, and bench had the image alone for a time.
pub async fn wait_until_the_itemised_bill_has_the_releases_time(fleet: &Fleet) {
    let seconds = |lines: &Value, is_meant: &dyn Fn(&Value) -> bool| -> f64 {
        let lines = lines.as_array().into_iter().flatten();
        let meant = lines.filter(|line| is_meant(line));
        meant.filter_map(|line| line["gpu_seconds"].as_f64()).sum()
    };
    wait_for("the itemised bill to add up to the release's", async || {
        let stated = data(&plugin(fleet, &release(), "report --month all -o json").await);
        let itemised = plugin(fleet, &today(), "report --month all --by namespace -o json").await;
        // Its warning comes first.
        let lines = itemised
            .text
            .find('[')
            .map_or("", |at| &itemised.text[at..]);
        let lines = serde_json::from_str(lines).unwrap_or_default();
        let (total, truth) = (seconds(&lines, &|_| true), seconds(&stated, &|_| true));
        let unsplit = seconds(&lines, &|line| line["namespace"] == "(not split)");
        let before_the_upgrade = seconds(&stated, &|line| line["quota"] == "vision");
        if (total - truth).abs() <= 2.0 * 6.0 && unsplit > before_the_upgrade && unsplit < total {
            Ok(())
        } else {
            Err((truth, itemised))
        }
    })
    .await;
}

/// The release's `doctor` fails on any false condition, and `Agreed` is false while `site` is old.
pub async fn wait_until_the_old_doctor_only_asks_to_upgrade(fleet: &Fleet, site: &str) {
    wait_for("the release's doctor to name the old site", async || {
        let report = data(&plugin(fleet, &release(), DOCTOR).await);
        let checks = report["checks"].as_array().unwrap().iter();
        let failed: Vec<&Value> = checks.filter(|it| it["result"] == "failed").collect();
        let asks_to_upgrade = |check: &&Value| {
            let detail = check["detail"].as_str().unwrap();
            detail.starts_with("OlderRelease: ") && detail.contains(&format!("upgrade {site}"))
        };
        if !failed.is_empty() && failed.iter().all(asks_to_upgrade) {
            Ok(())
        } else {
            Err(report.to_string())
        }
    })
    .await;
}

/// Every scalar, under a path such as `.sites[].name`.
pub fn leaves(value: &Value) -> Vec<(String, Value)> {
    let (mut found, mut pending) = (Vec::new(), vec![(String::new(), value)]);
    while let Some((path, value)) = pending.pop() {
        match value {
            Value::Object(map) => pending.extend(
                map.iter()
                    .map(|(key, value)| (format!("{path}.{key}"), value)),
            ),
            Value::Array(items) => {
                pending.extend(items.iter().map(|item| (format!("{path}[]"), item)))
            }
            scalar => found.push((path, scalar.clone())),
        }
    }
    found
}

async fn plugin(fleet: &Fleet, build: &Build, arguments: &str) -> Output {
    let mut command = fleet.sandbox.command(&build.plugin);
    command
        .env("KUBECONFIG", fleet.kubeconfig())
        .args(arguments.split(' '));
    fleet.sandbox.run(command).await
}

/// The JSON that a command printed, after any words on standard error.
fn data(output: &Output) -> Value {
    let json: String = output
        .text
        .split_inclusive('\n')
        .skip_while(|line| !line.starts_with(['{', '[']))
        .collect();
    serde_json::from_str(&json).unwrap_or_else(|error| panic!("{error}: {output:?}"))
}

/// Lines such as `status -o json: .quotas[].limit is a string`.
fn fields(source: &str, value: &Value) -> Vec<String> {
    let mut fields = Vec::new();
    for (path, value) in leaves(value) {
        let kind = match value {
            Value::String(_) => "string",
            Value::Number(_) => "number",
            Value::Bool(_) => "boolean",
            _ => continue,
        };
        fields.push(format!("{source}: {path} is a {kind}"));
    }
    fields
}

/// A metric's type, or a sample's name with one label after another.
fn metric(line: &str) -> Option<String> {
    if line.starts_with("# TYPE ") {
        return Some(line.to_owned());
    }
    let (name, labels) = line.strip_prefix("gpupact_")?.split_once('{')?;
    let mut keys = BTreeSet::new();
    for label in labels.split_once('}')?.0.split(',') {
        let key = label.split('=').next()?;
        // Rules select on the values of these, which are constants.
        keys.insert(if ["condition", "certificate", "le"].contains(&key) {
            label
        } else {
            key
        });
    }
    Some(format!("gpupact_{name} {}", json!(keys)))
}

/// Whether `new` has all that `old` has. It may have more fields.
fn covers(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => old.iter().all(|(key, old)| {
            new.get(key)
                .is_some_and(|new| VARYING.contains(&key.as_str()) || covers(new, old))
        }),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| covers(new, old))
        }
        _ => new == old,
    }
}
