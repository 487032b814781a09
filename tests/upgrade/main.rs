//! `make test-upgrade`: what was written against the last release keeps working, also while a fleet upgrades.
//!
//! `scripts/last-release` builds that release from git history. Nothing here is a copy of its names or its
//! output: each test asks the release, and then asks today's build the same.

mod chart;
mod flags;
mod helm;
mod load;
mod outputs;
mod pods;
mod rolling;
mod workloads;

use std::path::PathBuf;

use harness::root;

/// One version of the product.
struct Build {
    /// Holds `crds/` and `deploy/`.
    source: PathBuf,
    controller: PathBuf,
    plugin: PathBuf,
}

fn release() -> Build {
    let place = root().join("target/last-release");
    assert!(
        place.join("commit").exists(),
        "the last release is not built: run `make test-upgrade`"
    );
    Build {
        source: place.join("source"),
        controller: place.join("debug/gpupact"),
        plugin: place.join("debug/kubectl-gpupact"),
    }
}

fn today() -> Build {
    Build {
        source: root(),
        controller: env!("CARGO_BIN_EXE_gpupact").into(),
        plugin: env!("CARGO_BIN_EXE_kubectl-gpupact").into(),
    }
}

/// The two share a build directory. If one took the other's place, every other test here would pass.
#[tokio::test]
async fn the_releases_binaries_name_its_commit_and_todays_do_not() {
    let sandbox = harness::Sandbox::default();
    let commit =
        std::fs::read_to_string(root().join("target/last-release/commit")).unwrap_or_default();
    for (build, is_release) in [(release(), true), (today(), false)] {
        for binary in [build.controller, build.plugin] {
            let mut command = sandbox.command(&binary);
            command.arg("--version");
            let version = sandbox.run(command).await.ok();
            assert_eq!(
                version.contains(&commit[..7]),
                is_release,
                "{}: {version}",
                binary.display()
            );
        }
    }
}
