//! `kubectl gpupact web`, as the demo serves it.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Child;

use crate::{Api, Fleet, wait_for};

pub struct Page {
    pub address: SocketAddr,
    process: Child,
}

impl Page {
    /// Returns once it answers.
    pub async fn serve(fleet: &Fleet, plugin: &Path, site: &str, flags: &[&str]) -> Self {
        let address = fleet.sandbox.address();
        let mut command = fleet.sandbox.command(plugin);
        command
            .current_dir(fleet.dir())
            .arg("--kubeconfig")
            .arg(fleet.kubeconfig());
        command
            .args(["--context", site, "web", &format!("--listen={address}")])
            .args(flags);
        let process = fleet.sandbox.spawn(command, "web.log");
        wait_for("the page", async || {
            Api::plain(address).try_get("/live.js").await
        })
        .await;
        Self { address, process }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
