//! One site: a control plane with gpupact installed, and the controller's processes.

use std::net::SocketAddr;
use std::ops::Deref;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::control_plane::{ControlPlane, kubeconfig};
use crate::fleet::Builder;
use crate::link::{Endpoints, Link};
use crate::sandbox::{Output, Sandbox, kill, tool};
use crate::{Api, ApiProxy, Authority, gpu_pod, wait_for, wait_until};

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/gpupact-system/leases/gpupact-accountant";

/// Dereferences to its API server, as an administrator.
pub struct Site {
    pub name: String,
    pub replicas: Vec<Replica>,
    pub plane: ControlPlane,
    /// Where the controller reads `ca.crt`, `tls.crt` and `tls.key`.
    pub peer_tls_dir: PathBuf,
    pub(crate) peers: Endpoints,
    api_proxy: Option<ApiProxy>,
    sandbox: Arc<Sandbox>,
    _webhook_service: Link,
}

pub struct Replica {
    pub webhook: SocketAddr,
    pub peer: SocketAddr,
    pub metrics: SocketAddr,
    services: [Endpoints; 2],
    command: Box<dyn Fn() -> Command + Send + Sync>,
    log: String,
    process: Mutex<Option<Child>>,
    sandbox: Arc<Sandbox>,
}

impl Deref for Site {
    type Target = Api;
    fn deref(&self) -> &Api {
        &self.plane.admin
    }
}

impl Site {
    /// Installs `crds/` and `deploy/` in a new cluster. The controller is not started yet.
    pub(crate) async fn install(
        sandbox: Arc<Sandbox>,
        name: &str,
        id: &str,
        builder: &Builder,
        authority: &Authority,
    ) -> Self {
        let (mut flags, mut server_flags) = (builder.flags.clone(), builder.server_flags.clone());
        if builder.client_certificate {
            let (controller, server) = client_certificate_flags(&sandbox, id, authority);
            flags.extend(controller);
            server_flags.push(server);
        }
        let plane = ControlPlane::start(sandbox.clone(), id, server_flags).await;
        let kubectl = async |arguments: &str| kubectl(&sandbox, &plane.kubeconfig, arguments).await.ok();
        kubectl("apply -f crds/").await;
        kubectl("apply -k deploy").await;
        let (webhooks, peers) = (Endpoints::default(), Endpoints::default());
        let service = Link::new(sandbox.listen(), webhooks.clone());
        plane.admin.point_webhooks_at(service.address).await;
        wait_for("the CRDs", async || plane.admin.try_get("gpusites").await).await;

        let token = kubectl("create token gpupact --namespace gpupact-system --duration 720h").await;
        let write_config = |cluster: Value| {
            sandbox.write(&format!("{id}/gpupact.kubeconfig"), kubeconfig(&[(id, cluster, token.trim())]))
        };
        let config = write_config(plane.cluster());
        let mut api_proxy = None;
        if builder.api_proxy {
            let proxy = api_proxy.insert(ApiProxy::new(sandbox.listen(), Api::connect(&config).await));
            write_config(json!({"server": format!("http://{}", proxy.address)}));
        }

        let peer_tls_dir = sandbox.dir().join(id).join("peer");
        if builder.peers {
            authority.issue(name).write_to(&peer_tls_dir);
            flags.push(format!("--peer-tls-dir={}", peer_tls_dir.display()));
        }
        flags.extend([
            format!("--site={name}"),
            "--namespace=gpupact-system".to_owned(),
            "--log-format=text".to_owned(),
        ]);
        let replica = |number: usize| {
            let (webhook, peer, metrics) = (sandbox.address(), sandbox.address(), sandbox.address());
            let (owner, binary, config, flags) =
                (sandbox.clone(), builder.binary.clone(), config.clone(), flags.clone());
            let command = Box::new(move || {
                let mut command = owner.command(&binary);
                command.arg("run").args(&flags).env("KUBECONFIG", &config);
                command.args([
                    format!("--webhook-listen={webhook}"),
                    format!("--peer-listen={peer}"),
                    format!("--metrics-listen={metrics}"),
                ]);
                command
            });
            let (services, log) = ([webhooks.clone(), peers.clone()], format!("{id}-gpupact-{number}.log"));
            Replica {
                webhook,
                peer,
                metrics,
                services,
                command,
                log,
                process: Mutex::default(),
                sandbox: sandbox.clone(),
            }
        };
        let replicas = (0..builder.replicas).map(replica).collect();
        Self {
            name: name.to_owned(),
            replicas,
            plane,
            peer_tls_dir,
            peers,
            api_proxy,
            sandbox,
            _webhook_service: service,
        }
    }

    /// Starts every replica that is not running, and waits until the API server can call the webhook.
    pub async fn start(&self) {
        for replica in self.replicas.iter().filter(|replica| !replica.is_running()) {
            replica.start().await;
        }
        wait_for("the webhook", async || self.dry_run("default", &gpu_pod("probe-", 1)).await).await;
    }

    pub fn kill(&self) {
        self.replicas.iter().for_each(Replica::kill);
    }

    /// Ends the controller and the cluster, for good.
    pub fn destroy(&self) {
        self.kill();
        self.plane.stop();
    }

    /// `arguments` are split at spaces, and paths are relative to the repository.
    pub async fn kubectl(&self, arguments: &str) -> Output {
        kubectl(&self.sandbox, &self.plane.kubeconfig, arguments).await
    }

    /// Takes peer connections at `address` too, for as long as the result is kept.
    pub async fn expose(&self, address: SocketAddr) -> Link {
        Link::new(tokio::net::TcpListener::bind(address).await.expect("a free address"), self.peers.clone())
    }

    /// A field of a Secret in gpupact's namespace.
    pub async fn secret(&self, name: &str, field: &str) -> String {
        let mut secret = self.get(&format!("/api/v1/namespaces/gpupact-system/secrets/{name}")).await;
        let bytes: k8s_openapi::ByteString =
            serde_json::from_value(secret["data"][field].take()).expect("such a Secret");
        String::from_utf8(bytes.0).expect("text")
    }

    /// Gives the controller the certificates in its Secret, as a kubelet would.
    pub async fn mount_peer_secret(&self) {
        let field = async |field: &str| self.secret("gpupact-peer-tls", field).await;
        let (ca, certificate, key) = (field("ca.crt").await, field("tls.crt").await, field("tls.key").await);
        crate::Credentials { ca, certificate, key }.write_to(&self.peer_tls_dir);
    }

    pub fn api_proxy(&self) -> &ApiProxy {
        self.api_proxy.as_ref().expect("the fleet was built with an API proxy")
    }

    pub async fn cluster_id(&self) -> Value {
        self.get("/api/v1/namespaces/kube-system").await["metadata"]["uid"].take()
    }

    /// The running replica that holds the Lease.
    pub async fn accountant(&self) -> &Replica {
        wait_for("an accountant", async || {
            let holder = self.get(LEASE).await["spec"]["holderIdentity"].take();
            let holds = |replica: &&Replica| {
                holder.as_str().is_some_and(|holder| holder.ends_with(&replica.webhook.to_string()))
            };
            self.replicas.iter().filter(|replica| replica.is_running()).find(holds).ok_or(holder.clone())
        })
        .await
    }

    /// Waits until this site's own entry in a `GpuUsage` has the fields of `expected`.
    pub async fn wait_for_row(&self, quota: &str, expected: Value) {
        wait_until(&format!("the row of {}", self.name), expected.clone(), async || {
            let row = self.row(quota, &self.name).await;
            expected
                .as_object()
                .into_iter()
                .flatten()
                .map(|(field, _)| (field.clone(), row[field].clone()))
                .collect::<Value>()
        })
        .await;
    }
}

impl Replica {
    /// Starts the process, and adds it to the site's Services once it is ready.
    pub async fn start(&self) {
        *self.process.lock().expect("the process") = Some(self.sandbox.spawn((self.command)(), &self.log));
        wait_for("the controller", async || {
            assert!(self.is_running(), "the controller has exited");
            self.http_get("/readyz").await.filter(|answer| answer.starts_with("HTTP/1.1 200")).ok_or("not ready")
        })
        .await;
        self.set_ready(true);
    }

    /// Starts the process with one more variable, and does not add it to the Services.
    pub fn start_with(&self, variable: &str, value: impl AsRef<std::ffi::OsStr>) {
        let mut command = (self.command)();
        command.env(variable, value);
        *self.process.lock().expect("the process") = Some(self.sandbox.spawn(command, &self.log));
    }

    /// Runs a second controller like this one, with more flags, until it exits.
    pub async fn run_with(&self, change: impl FnOnce(&mut Command)) -> Output {
        let mut command = (self.command)();
        change(&mut command);
        self.sandbox.run(command).await
    }

    /// A figure of the process in KiB, such as `VmRSS` or its peak `VmHWM`.
    pub fn memory(&self, figure: &str) -> Option<u64> {
        let id = self.process.lock().expect("the process").as_ref()?.id();
        let status = std::fs::read_to_string(format!("/proc/{id}/status")).ok()?;
        status.lines().find(|line| line.starts_with(figure))?.split_whitespace().nth(1)?.parse().ok()
    }

    pub fn is_running(&self) -> bool {
        self.process.lock().expect("the process").as_mut().is_some_and(|child| matches!(child.try_wait(), Ok(None)))
    }

    /// `kill -9`
    pub fn kill(&self) {
        self.set_ready(false);
        kill(&mut self.process.lock().expect("the process"));
    }

    /// Sends SIGTERM, as a kubelet does while the Service drops the pod. Returns whether it exited cleanly.
    pub async fn terminate(&self) -> bool {
        self.signal("TERM").await;
        self.set_ready(false);
        let exited = || self.process.lock().expect("the process").as_mut().and_then(|child| child.try_wait().ok()?);
        wait_for("the controller to exit", async || exited().ok_or("running")).await.success()
    }

    /// SIGSTOP, or SIGCONT. Connections that are open stay open.
    pub async fn set_frozen(&self, frozen: bool) {
        self.signal(if frozen { "STOP" } else { "CONT" }).await;
        self.set_ready(!frozen);
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.sandbox.dir().join(&self.log)).unwrap_or_default()
    }

    /// The value of the first sample of a metric whose line has `labels`.
    pub async fn metric(&self, name: &str, labels: &str) -> Option<f64> {
        let text = self.http_get("/metrics").await?;
        let line = text.lines().find(|line| line.starts_with(&format!("{name}{{")) && line.contains(labels))?;
        line.rsplit(' ').next()?.parse().ok()
    }

    pub async fn wait_for_log(&self, words: &str) {
        wait_for(&format!("the log to say {words:?}"), async || {
            self.log().contains(words).then_some(()).ok_or("nothing")
        })
        .await;
    }

    /// The whole answer from the metrics port, status line first.
    pub async fn http_get(&self, path: &str) -> Option<String> {
        let mut stream = TcpStream::connect(self.metrics).await.ok()?;
        stream
            .write_all(format!("GET {path} HTTP/1.1\r\nhost: gpupact\r\nconnection: close\r\n\r\n").as_bytes())
            .await
            .ok()?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.ok().map(|_| answer)
    }

    fn set_ready(&self, ready: bool) {
        for (service, address) in self.services.iter().zip([self.webhook, self.peer]) {
            let mut endpoints = service.lock().expect("the endpoints");
            endpoints.retain(|endpoint| *endpoint != address);
            endpoints.extend(ready.then_some(address));
        }
    }

    async fn signal(&self, signal: &str) {
        let id = self.process.lock().expect("the process").as_ref().map(Child::id).expect("the controller runs");
        let mut command = self.sandbox.command("sh");
        command.args(["-c", &format!("kill -s {signal} {id}")]);
        self.sandbox.run(command).await.ok();
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.kill();
    }
}

async fn kubectl(sandbox: &Sandbox, kubeconfig: &PathBuf, arguments: &str) -> Output {
    let mut command = sandbox.command(tool("kubectl"));
    command.env("KUBECONFIG", kubeconfig).args(arguments.split(' '));
    sandbox.run(command).await
}

/// Flags for the controller and for the API server, so that the one calls the other with a certificate.
fn client_certificate_flags(sandbox: &Sandbox, id: &str, authority: &Authority) -> ([String; 2], String) {
    let dir = sandbox.dir().join(id).join("caller");
    authority.issue("kube-apiserver").write_to(&dir);
    let user = json!({"client-certificate": dir.join("tls.crt"), "client-key": dir.join("tls.key")});
    let users = json!({"apiVersion": "v1", "kind": "Config", "users": [{"name": "*", "user": user}]});
    let users = sandbox.write(&format!("{id}/caller/kubeconfig"), users.to_string());
    let plugin = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "WebhookAdmissionConfiguration", "kubeConfigFile": users});
    let plugins = ["ValidatingAdmissionWebhook", "MutatingAdmissionWebhook"]
        .map(|name| json!({"name": name, "configuration": plugin}));
    let admission =
        json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration", "plugins": plugins});
    let admission = sandbox.write(&format!("{id}/caller/admission.json"), admission.to_string());
    let controller = [
        format!("--webhook-client-ca={}", dir.join("ca.crt").display()),
        "--webhook-client-name=kube-apiserver".to_owned(),
    ];
    (controller, format!("--admission-control-config-file={}", admission.display()))
}
