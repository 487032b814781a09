//! A site's Secret is never given a CA that would cut the site off from its fleet.

use crate::*;

#[tokio::test]
async fn another_ca_or_an_old_copy_of_the_fleets_is_refused_and_the_secret_stays() {
    let fleet = fleet().install(&["shelf"]).await;
    let succeeds = async |arguments: &str| plugin(&fleet, "shelf", arguments).await.ok();
    let secret = async || {
        fleet["shelf"]
            .get("/api/v1/namespaces/gpupact-system/secrets/gpupact-peer-tls")
            .await
    };
    let is_refused = async |dir: &str, words: &str| {
        let before = secret().await;
        for command in ["rotate", "add"] {
            let output = plugin(
                &fleet,
                "shelf",
                &format!("site {command} shelf --ca-dir {dir}"),
            )
            .await;
            assert_eq!(output.code, Some(1), "{}", output.text);
            assert_says(&output.text, words);
        }
        assert_eq!(secret().await, before);
    };
    let back_up = async |name: &str| {
        let mut copy = fleet.sandbox.command("cp");
        copy.current_dir(fleet.dir())
            .args(["-R", "gpupact-ca", name]);
        fleet.sandbox.run(copy).await.ok();
    };
    succeeds("ca init").await;
    succeeds("site add shelf").await;
    succeeds("ca init --ca-dir other").await;
    is_refused("other", "other lacks the newest CA that this site trusts").await;

    back_up("before-start").await;
    succeeds("ca rollover start").await;
    back_up("before-switch").await;
    // A site may miss a step, as all do once the old CA has ended.
    succeeds("ca rollover switch").await;
    succeeds("site rotate shelf").await;
    is_refused("before-start", "lacks the newest CA").await;
    succeeds("ca rollover finish").await;
    succeeds("site rotate shelf").await;
    is_refused(
        "before-switch",
        "signs with a CA that this site no longer trusts",
    )
    .await;

    // The way out that the refusal names.
    fleet["shelf"]
        .delete("/api/v1/namespaces/gpupact-system/secrets/gpupact-peer-tls")
        .await;
    succeeds("site add shelf --ca-dir other").await;
}
