//! Certificates: what the plugin will issue, and how they change under a running controller.

use harness::{Authority, LinkState, wait_for, wait_until};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::*;
use harness::connect_tls as connect;

#[tokio::test]
async fn a_swapped_key_pair_serves_new_connections_and_a_broken_one_does_not() {
    let fleet = fleet().install(&["shelf"]).await;
    let (site, replica) = (&fleet["shelf"], &fleet["shelf"].replicas[0]);
    let (authority, webhook_dir) = (
        Authority::ending("ending", 2100),
        fleet.dir().join("webhook"),
    );
    authority.issue("shelf").write_to(&webhook_dir);
    replica.start_with("GPUPACT_WEBHOOK_TLS_DIR", &webhook_dir);

    for (dir, address, name) in [
        (&site.peer_tls_dir, replica.peer, "peer"),
        (&webhook_dir, replica.webhook, "webhook"),
    ] {
        let good = authority.issue("shelf");
        let expected = Some(CertificateDer::from_pem_slice(good.certificate.as_bytes()).unwrap());
        let served = async || {
            Some(
                connect(address, "shelf", &good.ca, Some(&good))
                    .await
                    .ok()?
                    .get_ref()
                    .1
                    .peer_certificates()?[0]
                    .clone(),
            )
        };
        replica.wait_for_log("ready").await;
        good.write_to(dir);
        wait_until("the new certificate", expected.clone(), served).await;

        let complaints = || {
            replica
                .log()
                .matches("keeping the last good certificates")
                .count()
        };
        let before = complaints();
        std::fs::write(dir.join("tls.crt"), authority.issue("shelf").certificate).unwrap();
        wait_until(
            "a complaint about a key that does not match",
            true,
            async || complaints() > before,
        )
        .await;
        assert_eq!(served().await, expected);

        let expiry = async |certificate: &str| {
            let at = replica
                .metric(
                    "gpupact_certificate_expiry_timestamp_seconds",
                    &format!("\"{certificate}\""),
                )
                .await
                .unwrap();
            jiff::Timestamp::from_second(at as i64).unwrap().to_string()
        };
        assert_eq!(
            [expiry(name).await, expiry(&format!("{name}-ca")).await],
            ["4096-01-01T00:00:00Z", "2100-01-01T00:00:00Z"]
        );
    }
}

#[tokio::test]
async fn the_controller_replaces_a_lost_webhook_ca_and_repairs_its_bundle() {
    let fleet = alone(fleet(), 10).await;
    let site = &fleet["shelf"];
    let configuration =
        "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/gpupact";
    let bundle =
        async || site.get(configuration).await["webhooks"][0]["clientConfig"]["caBundle"].take();
    let first = bundle().await;
    site.patch(
        configuration,
        json!([{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]),
    )
    .await;
    wait_until("the bundle", first.clone(), bundle).await;

    site.delete("/api/v1/namespaces/gpupact-system/secrets/gpupact-webhook-ca")
        .await;
    wait_until("a new bundle", true, async || bundle().await != first).await;
    wait_for("a verdict", async || run(site, 1).await).await;
}

#[tokio::test]
async fn the_fleets_ca_is_rolled_over_with_no_outage() {
    let fleet = sharing(fleet(), &[("shelf", 1), ("desk", 1)]).await;
    let load = async |site: &Site, command: &str| {
        let loads = || {
            site.replicas[0]
                .log()
                .matches("loaded changed certificates")
                .count()
        };
        let before = loads();
        plugin(&fleet, &site.name, &format!("site {command} {}", site.name))
            .await
            .ok();
        site.mount_peer_secret().await;
        wait_until("the controller to load it", true, async || loads() > before).await;
    };
    let reconnect = async || {
        fleet.set_links("*", "*", LinkState::Cut);
        fleet["shelf"]
            .wait_for_reason("gpusites/desk", "Connected", "Silent")
            .await;
        fleet.heal();
        fleet.wait_for_contact().await;
    };
    plugin(&fleet, "shelf", "ca init").await.ok();
    for site in &fleet.sites {
        load(site, "add").await;
    }
    let old_ca = fleet["shelf"].secret("gpupact-peer-tls", "ca.crt").await;

    for step in ["start", "switch", "finish"] {
        plugin(&fleet, "shelf", &format!("ca rollover {step}"))
            .await
            .ok();
        let drops = || {
            fleet["shelf"].replicas[0]
                .log()
                .matches("disconnected")
                .count()
        };
        load(&fleet["shelf"], "rotate").await;
        // One site is a step ahead of the other, and new connections must still work.
        reconnect().await;
        let before = drops();
        load(&fleet["desk"], "rotate").await;
        assert_eq!(drops(), before);
    }
    reconnect().await;
    assert!(
        !fleet["desk"]
            .secret("gpupact-peer-tls", "ca.crt")
            .await
            .contains(&old_ca)
    );
    wait_for("share", async || run(&fleet["desk"], 2).await).await;
}

#[tokio::test]
async fn the_plugin_refuses_what_would_lose_a_key_or_cut_a_site_off() {
    let fleet = fleet().install(&["shelf"]).await;
    let fails = async |arguments: &str, code: i32, words: &str| {
        let output = plugin(&fleet, "shelf", arguments).await;
        assert_eq!(output.code, Some(code), "{}", output.text);
        assert_says(&output.text, words);
    };
    plugin(&fleet, "shelf", "ca init --dry-run").await.ok();
    fails("site add shelf", 2, "there is no CA in gpupact-ca").await;
    plugin(&fleet, "shelf", "ca init").await.ok();
    let key = fleet.dir().join("gpupact-ca/ca.key");
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&key.metadata().unwrap()) & 0o777,
        0o600
    );
    fails("ca init", 1, "holds a CA already").await;
    fails("ca rollover switch", 1, "run `start` first").await;
    plugin(&fleet, "shelf", "ca rollover start").await.ok();
    fails("ca rollover finish", 1, "run `start` and `switch` first").await;
    fails("site rotate shelf", 1, "no certificate to rotate").await;
    fails(
        "site add shelf --address shelf.example.com",
        2,
        "a host and a port",
    )
    .await;
    fails("site add Shelf", 2, "lower-case").await;

    // For Git: the manifests apply as they are printed, and printing them changes nothing.
    let manifests = plugin(
        &fleet,
        "shelf",
        "site add shelf --address [::1]:7946 --dry-run -o yaml",
    )
    .await
    .ok();
    assert!(fleet["shelf"].try_get("gpusites/shelf").await.is_err());
    fleet["shelf"]
        .kubectl(&format!(
            "apply -f {}",
            fleet.sandbox.write("shelf.yaml", manifests).display()
        ))
        .await
        .ok();
    fails("site add desk", 1, "use `site add desk --peer`").await;
    fails("site retire dsek --yes", 1, "there are: shelf").await;
    assert_says(
        &plugin(&fleet, "shelf", "site rotate shelf").await.ok(),
        "sha256:",
    );
    assert_says(
        &plugin(&fleet, "shelf", "completion bash").await.ok(),
        "kubectl-gpupact",
    );
}
