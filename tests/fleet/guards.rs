//! Who may call the webhook, and what a bad or repeated call gets.

use harness::{Action, Credentials, gpu_pod};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::*;
use harness::connect_tls as connect;

/// Posts straight to the webhook, and returns whatever comes back.
async fn post(site: &Site, own: Option<&Credentials>, length: usize, body: &str) -> String {
    let ca = site.secret("gpupact-webhook-ca", "tls.crt").await;
    let mut stream = connect(site.replicas[0].webhook, "gpupact-webhook.gpupact-system.svc", &ca, own).await.unwrap();
    let request = format!(
        "POST /validate-pods HTTP/1.1\r\nhost: gpupact\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}"
    );
    let mut answer = Vec::new();
    _ = stream.write_all(request.as_bytes()).await;
    _ = stream.read_to_end(&mut answer).await;
    String::from_utf8(answer).unwrap()
}

#[tokio::test]
async fn only_the_api_servers_certificate_can_hold_share_and_bad_bodies_get_clear_errors() {
    let fleet = alone(fleet().client_certificate(), 4).await;
    let site = &fleet["shelf"];
    let mut pod = gpu_pod("forged", 4);
    pod["metadata"]["uid"] = json!("forged");
    let review = json!({"request": {"uid": "1", "namespace": QUOTA, "operation": "CREATE", "object": pod}}).to_string();
    for caller in
        [None, Some(fleet.authority.issue("some-pod")), Some(harness::Authority::new("fleet").issue("kube-apiserver"))]
    {
        assert_eq!(post(site, caller.as_ref(), review.len(), &review).await, "");
    }

    let api_server = fleet.authority.issue("kube-apiserver");
    assert_says(&post(site, Some(&api_server), 2, "{}").await, "400 Bad Request");
    assert_says(&post(site, Some(&api_server), 8 << 20, "").await, "a review may have at most 7340032 bytes");
    assert_says(&post(site, Some(&api_server), 100, "{").await, "408 Request Timeout");
    run(site, 4).await.unwrap();
}

#[tokio::test]
async fn the_controller_may_do_no_more_than_it_needs() {
    let fleet = alone(fleet(), 1).await;
    let site = &fleet["shelf"];
    for question in [
        "delete pods",
        "create pods",
        "list secrets -n gpupact-system",
        "update gpuquotas",
        "delete gpuledgers",
        "get secrets",
    ] {
        let answer =
            site.kubectl(&format!("auth can-i {question} --as system:serviceaccount:gpupact-system:gpupact")).await;
        assert!(answer.text.ends_with("no\n"), "{question}: {}", answer.text);
    }
    run(site, 1).await.unwrap();
    site.wait_for_row(QUOTA, json!({"inUse": "1"})).await;
    assert!(!site.replicas[0].log().contains("forbidden"), "{}", site.replicas[0].log());
}

#[tokio::test]
async fn a_gates_first_removal_waits_for_its_write_and_a_repeated_one_needs_none() {
    let fleet = alone(fleet().api_proxy(), 2).await;
    let site = &fleet["shelf"];
    let mut pod = gpu_pod("held-", 1);
    pod["spec"]["schedulingGates"] = json!([{"name": "example.com/hold"}]);
    let path = site.create_pod(QUOTA, &pod).await.unwrap();
    let (gated, still_gated) = (site.get(&path).await, site.create_pod(QUOTA, &pod).await.unwrap());
    site.patch(&path, json!({"spec": {"schedulingGates": null}})).await;
    holds(site, "1").await;

    // A call that needed a write could not be allowed now.
    site.api_proxy().set_rule(|call| {
        if call.starts_with("PUT ") && call.contains("gpuledgers") { Action::Fail } else { Action::Pass }
    });
    let object = site.get(&path).await;
    let review = json!({"request": {"uid": "1", "namespace": QUOTA, "operation": "UPDATE", "object": object, "oldObject": gated}}).to_string();
    assert_says(&post(site, None, review.len(), &review).await, r#""allowed":true"#);
    let first_removal = site.try_patch(&still_gated, &json!({"spec": {"schedulingGates": null}})).await;
    refused(first_removal, "LedgerUnavailable");
}
