//! Objects that the API server accepts and no one would expect. Each harms only itself.

use harness::{Action, kubernetes_minor, wait_for, wait_until};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::*;

/// Text that `with_raw` turns into what serde_json cannot write.
const RAW: [(&str, &[u8]); 5] = [
    ("RAW-BYTE", b"caf\xE9"),
    ("RAW-SURROGATE", br"\ud800"),
    ("\"RAW-NUMBER\"", b"1e300"),
    ("\"RAW-NULL\"", b"null"),
    ("RAW-TWICE", br#"a":1,"a"#),
];

fn with_raw(object: &Value) -> Vec<u8> {
    let deep = format!("{}{}", "[".repeat(2000), "]".repeat(2000));
    let mut bytes = object
        .to_string()
        .replace("\"RAW-DEEP\"", &deep)
        .into_bytes();
    for (mark, raw) in RAW {
        while let Some(at) = bytes
            .windows(mark.len())
            .position(|window| window == mark.as_bytes())
        {
            bytes.splice(at..at + mark.len(), raw.iter().copied());
        }
    }
    bytes
}

fn claims(namespace: &str) -> String {
    format!("/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims")
}

fn claim(devices: Value) -> Value {
    json!({"metadata": {"generateName": "odd-"}, "spec": {"devices": devices}})
}

fn opaque(parameters: Value) -> Value {
    json!([{"opaque": {"driver": "nic.example.com", "parameters": parameters}}])
}

/// A pod starts, is billed and ends. With `restart`, from a new list and not from the watch.
async fn counting_goes_on(site: &Site, restart: bool, in_use: u64) {
    if restart {
        site.kill();
        site.start().await;
    }
    let pod = wait_for("a pod", async || run(site, 1).await).await;
    holds(site, &(in_use + 1).to_string()).await;
    let before = site.row(QUOTA, &site.name).await["gpuSeconds"].as_i64();
    site.bind(&pod).await;
    wait_until("a bill", true, async || {
        site.row(QUOTA, &site.name).await["gpuSeconds"].as_i64() > before
    })
    .await;
    site.remove_pod(&pod).await;
    holds(site, &in_use.to_string()).await;
    site.wait_for_reason(QUOTA_PATH, "Counted", "UpToDate")
        .await;
}

#[tokio::test]
async fn nulls_stray_bytes_and_megabytes_stop_no_count_and_fail_no_condition() {
    let fleet = alone(fleet().flag("--checkpoint-interval=1s"), 4).await;
    let site = &fleet["shelf"];
    let tenant = site.tenant("default").await;

    // Our conditions must pass these by without an error, so they are created with no controller.
    site.kill();
    if kubernetes_minor() >= 34 {
        site.post(&claims("kube-system"), &claim(json!({})))
            .await
            .unwrap();
        tenant
            .post(&claims("default"), &claim(json!({})))
            .await
            .unwrap();
        let stray = claim(json!({"config": opaque(json!({"name": "RAW-BYTE"}))}));
        tenant
            .post_bytes(&claims("default"), with_raw(&stray))
            .await
            .unwrap();
    }
    let mut large = asking(json!({"cpu": "1"}));
    large["spec"]["containers"][0]["env"] =
        json!([{"name": "TEXT", "value": "<".repeat(1_000_000)}]);
    let body = large.to_string().into_bytes();
    for _ in 0..40 {
        tenant
            .post_bytes("/api/v1/namespaces/default/pods", body.clone())
            .await
            .unwrap();
    }
    counting_goes_on(site, true, 0).await;
    let peak = site.replicas[0].memory("VmHWM").unwrap() / 1024;
    println!("the controller's memory peaked at {peak} MiB");
    assert!(peak < 128, "it took {peak} MiB");

    // Too large for the conditions to search, they are the webhook's to judge.
    let names = |count: usize| -> Value {
        (0..count)
            .map(|number| (format!("example.com/a{number}"), "1"))
            .collect()
    };
    let mut crowded = asking(names(12));
    let container = crowded["spec"]["containers"][0].take();
    for count in [100, 2000] {
        let named = |number: usize| {
            let mut container = container.clone();
            container["name"] = json!(format!("c{number}"));
            container
        };
        crowded["spec"]["containers"] = (0..count).map(named).collect();
        site.dry_run(QUOTA, &crowded).await.unwrap();
    }
    let mut greedy = asking(names(15_000));
    site.dry_run(QUOTA, &greedy).await.unwrap();
    greedy["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] = json!("5");
    refused(site.dry_run(QUOTA, &greedy).await, "LimitReached");
    greedy["spec"]["containers"][0]["resources"]["limits"] = names(100);
    greedy["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] = json!("1");
    let greedy = site.create_pod(QUOTA, &greedy).await.unwrap();
    holds(site, "1").await;
    site.remove_pod(&greedy).await;

    // The removal of its gate brings the webhook two copies of it. And its name leaves no room for an event's.
    site.patch(QUOTA_PATH, json!({"spec": {"enforcement": "Queue"}}))
        .await;
    wait_for("gating", async || {
        site.dry_run(QUOTA, &gpu_pod("probe-", 5)).await
    })
    .await;
    let first = run(site, 4).await.unwrap();
    let name = ["a".repeat(199), "b".repeat(53)].join(".");
    large["metadata"] = json!({"name": name});
    large["spec"]["containers"][0]["resources"]["limits"] = json!({"nvidia.com/gpu": "2"});
    site.tenant(QUOTA)
        .await
        .post_bytes(PODS, large.to_string().into_bytes())
        .await
        .unwrap();
    let events =
        format!("/api/v1/namespaces/vision/events?fieldSelector=involvedObject.name%3D{name}");
    wait_until("its event", "Queued", async || {
        site.get(&events).await["items"][0]["reason"].clone()
    })
    .await;
    site.remove_pod(&first).await;
    holds(site, "2").await;
}

#[tokio::test]
async fn a_gpu_object_of_a_later_version_is_charged_its_worst_and_named() {
    let fleet = alone(fleet().api_proxy().flag("--checkpoint-interval=1s"), 100).await;
    let site = &fleet["shelf"];
    let mut pod = gpu_pod("later", 2);
    pod["spec"]["nodeSelector"] = json!({"shape": "later"});
    let pod = site.create_pod(QUOTA, &pod).await.unwrap();
    let (mut worst, mut named) = (4, vec!["Pod vision/later"]);
    if kubernetes_minor() >= 34 {
        for (name, class) in [("gpu", "gpu.nvidia.com"), ("nic", "nic.example.com")] {
            let mut claim =
                claim(json!({"requests": [{"name": "a", "exactly": {"deviceClassName": class}}]}));
            claim["metadata"] = json!({"name": name});
            site.tenant(QUOTA)
                .await
                .post(&claims(QUOTA), &claim)
                .await
                .unwrap();
        }
        worst += 32;
        named.push("ResourceClaim vision/gpu");
    }
    site.api_proxy()
        .set_rule(|call| match call.split('?').next() {
            Some("GET /api/v1/pods") => {
                Action::Rewrite(r#""shape":"later""#, r#""shape":["later"]"#)
            }
            Some("GET /apis/resource.k8s.io/v1/resourceclaims") if kubernetes_minor() >= 34 => {
                Action::Rewrite(r#""exactly""#, r#""roughly""#)
            }
            _ => Action::Pass,
        });
    site.kill();
    site.start().await;
    holds(site, &worst.to_string()).await;
    let message = site
        .wait_for_reason(QUOTA_PATH, "Counted", "ChargedAtWorst")
        .await;
    assert_says(&message, &format!("cannot read {}, and", named.join(", ")));
    assert_says(
        &plugin(&fleet, "shelf", "doctor").await.text,
        &format!("note  quota vision: {message}"),
    );

    site.remove_pod(&pod).await;
    _ = site.try_delete(&format!("{}/gpu", claims(QUOTA))).await;
    counting_goes_on(site, false, 0).await;
}

fn odd_text(rng: &mut SmallRng) -> String {
    let pieces = [
        "",
        "\"",
        "\\",
        "\\\"",
        "\":null",
        "}]",
        "\n",
        "\0",
        "\u{2028}",
        "<&>",
        "é",
        "RAW-BYTE",
        "RAW-SURROGATE",
    ];
    let piece = pieces
        .choose(rng)
        .unwrap()
        .repeat(*[1, 1, 1, 3, 50].choose(rng).unwrap());
    format!("{piece}{}", pieces.choose(rng).unwrap())
}

fn odd_json(rng: &mut SmallRng) -> Value {
    let values = [
        json!("RAW-NULL"),
        json!("RAW-NUMBER"),
        json!("RAW-DEEP"),
        json!({"RAW-TWICE": {}}),
        json!([null, {}]),
    ];
    let value = if rng.random() {
        json!(odd_text(rng))
    } else {
        values.choose(rng).unwrap().clone()
    };
    json!({*["items", "metadata", "deviceClassName", "RAW-BYTE"].choose(rng).unwrap(): value})
}

fn odd_metadata(rng: &mut SmallRng, number: usize) -> Value {
    let time = *[
        "0001-01-01T00:00:01Z",
        "1969-12-31T23:59:59Z",
        "9999-12-31T23:59:59Z",
    ]
    .choose(rng)
    .unwrap();
    let manager = json!({"manager": "odd", "operation": "Apply", "apiVersion": "v1", "time": time, "fieldsType": "FieldsV1", "fieldsV1": {"f:metadata": {format!("f:{}", odd_text(rng)): {}}}});
    let owner = json!({"apiVersion": "v1", "kind": "Pod", "name": odd_text(rng) + "a", "uid": odd_text(rng) + "a", "controller": rng.random::<bool>()});
    let keys = [
        "note",
        "gpupact.internal/group-size",
        "resource.kubernetes.io/extended-resource-claim",
        "nvidia.com/container.a",
    ];
    let mut metadata = json!({
        "name": format!("odd-{number}"),
        "annotations": {*keys.choose(rng).unwrap(): odd_text(rng)},
        "labels": {"gpupact.internal/group": "", "null": "null"},
        "managedFields": [manager],
        "ownerReferences": [owner],
    });
    metadata
        .as_object_mut()
        .unwrap()
        .retain(|field, _| field == "name" || rng.random());
    metadata
}

fn odd_pod(rng: &mut SmallRng, gpus: u64) -> Value {
    let mut spec = gpu_pod("", gpus)["spec"].take();
    let terms = [
        json!([{}]),
        json!([{"matchExpressions": null, "matchFields": []}]),
        json!([{"matchExpressions": [{"key": "a", "operator": "Gt", "values": ["99999999999999999999"]}]}]),
    ];
    let required = json!({"nodeSelectorTerms": terms.choose(rng)});
    let many: Value = (0..rng.random_range(0..2000))
        .map(|number| (format!("a{number}"), ""))
        .collect();
    let oddities = [
        (
            "affinity",
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}),
        ),
        ("affinity", json!({"nodeAffinity": {}})),
        ("nodeSelector", many),
        (
            "initContainers",
            json!([{"name": "init", "image": odd_text(rng).trim().to_owned() + "a", "resources": null}]),
        ),
        ("schedulingGates", json!([])),
        ("terminationGracePeriodSeconds", json!(i64::MAX)),
        ("futureField", odd_json(rng)),
    ];
    for (field, value) in oddities {
        if rng.random_bool(0.4) {
            spec[field] = value;
        }
    }
    spec["containers"][0]["args"] = json!([odd_text(rng)]);
    json!({"spec": spec})
}

/// `SEED` picks other objects. Tenants cannot make nodes or namespaces, so those are an administrator's.
#[tokio::test]
async fn counting_never_stops_whatever_odd_objects_the_api_server_accepts() {
    let fleet = alone(fleet().flag("--checkpoint-interval=1s"), 10_000).await;
    let site = &fleet["shelf"];
    let tenant = site.tenant(QUOTA).await;
    let mut rng =
        SmallRng::seed_from_u64(std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap()));
    let (mut in_use, mut accepted) = (0, [0; 4]);
    for number in 0..240 {
        let (kind, mut gpus) = (number % 4, rng.random_range(0..3));
        let (api, path, mut object) = match kind {
            0 => (&tenant, PODS.to_owned(), odd_pod(&mut rng, gpus)),
            1 if kubernetes_minor() < 34 => continue,
            1 => {
                let request = json!({"name": "a", "exactly": {"deviceClassName": "gpu.nvidia.com", "count": gpus, "selectors": null}});
                let requests = (gpus > 0).then(|| json!([request]));
                (
                    &tenant,
                    claims(QUOTA),
                    claim(json!({"requests": requests, "config": opaque(odd_json(&mut rng))})),
                )
            }
            2 => {
                let capacity =
                    json!({"example.com/a": *["0", "9e18", "1Ei"].choose(&mut rng).unwrap()});
                let status = json!({"capacity": capacity, "images": [{"names": null}], "conditions": [{"message": odd_text(&mut rng)}]});
                (
                    &**site,
                    "/api/v1/nodes".to_owned(),
                    json!({"status": status}),
                )
            }
            _ => (&**site, "/api/v1/namespaces".to_owned(), json!({})),
        };
        object["metadata"] = odd_metadata(&mut rng, number);
        match api.post_bytes(&path, with_raw(&object)).await {
            Ok(()) => accepted[kind] += 1,
            Err(refusal) => {
                assert!(
                    !refusal.contains("gpupact.internal\""),
                    "object {number} was refused by us: {refusal}"
                );
                gpus = 0;
            }
        }
        in_use += if kind < 2 { gpus } else { 0 };
        if number % 80 == 79 {
            counting_goes_on(site, false, in_use).await;
        }
    }
    println!("accepted of 60 pods, claims, nodes and namespaces each: {accepted:?}");
    assert!(
        accepted.iter().filter(|count| **count >= 30).count()
            >= 3 + usize::from(kubernetes_minor() >= 34)
    );
    counting_goes_on(site, true, in_use).await;
    site.wait_for_reason(QUOTA_PATH, "DevicesKnown", "AllCounted")
        .await;
    assert!(!site.replicas[0].log().contains("cannot read this object"));
    plugin(&fleet, "shelf", "ungate --dry-run").await.ok();
    let report = plugin(&fleet, "shelf", "doctor").await.text;
    assert!(
        !report.lines().any(|line| line.starts_with('?')),
        "{report}"
    );
}
