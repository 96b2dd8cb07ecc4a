//! What a guest needs to be a Kubernetes node: a control plane, and Prometheus and Alertmanager to watch it.
//!
//! An emulated CPU could not carry those too, so they run here, on loopback. The guest reaches the API server
//! and Prometheus and nothing else. tests/rig/kubernetes is its side.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use serde_json::json;

use super::Job;
use crate::deploy::{self, chart, programs};
use crate::shell::{self, Run};
use crate::{image, paths, plugin, tools};

#[derive(Clone, Copy)]
pub enum Release {
    Newest,
    /// Kubernetes 1.17, which starts pods through Docker.
    Dockershim,
}

/// Dropping this ends its servers.
pub struct Cluster {
    release: Release,
    /// Kubernetes' own.
    programs: PathBuf,
    /// Has the servers' data and logs.
    work: PathBuf,
    ports: Ports,
    token: String,
    servers: Vec<Child>,
}

/// On loopback. The last three lead into the guest.
struct Ports {
    api: u16,
    etcd: u16,
    etcd_peer: u16,
    prometheus: u16,
    alertmanager: u16,
    agent: u16,
    kubelet: u16,
    receiver: u16,
}

impl Cluster {
    /// Also gives `job` the node's programs, and an image with `agent` in it.
    pub fn start(release: Release, job: &Job, agent: &Path) -> Result<Self> {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let version = match release {
            Release::Newest => "1.34.3",
            Release::Dockershim => "1.17.5",
        };
        let packages = ["server", "node", "client"].map(|part| format!("kubernetes-{part}={version}"));
        let programs =
            tools::conda(&format!("kubernetes-{version}"), &packages.each_ref().map(String::as_str))?;
        let work = paths::target(format!("kubernetes/{version}-{}", STARTED.fetch_add(1, Ordering::Relaxed)));
        if work.exists() {
            fs::remove_dir_all(&work)?;
        }
        fs::create_dir_all(&work)?;
        let openssl = tools::program("openssl", "openssl")?;
        shell::command(&openssl)
            .current_dir(&work)
            .args(["genrsa", "-out", "accounts.key", "2048"])
            .read()?;
        let token = shell::command(openssl).args(["rand", "-hex", "16"]).read()?.trim().to_owned();

        let mut cluster = Self { release, programs, work, ports: Ports::free()?, token, servers: Vec::new() };
        cluster.equip(job, agent)?;
        shell::step(
            &format!("Starting Kubernetes {version}, with logs in {}", cluster.work.display()),
            || {
                cluster.start_api_server()?;
                cluster.start_controllers()?;
                cluster.start_monitoring()
            },
        )?;
        Ok(cluster)
    }

    /// The guest's network, which exists only inside QEMU.
    pub fn qemu_args(&self) -> Result<Vec<OsString>> {
        let Ports { api, prometheus, agent, kubelet, receiver, .. } = self.ports;
        let socat = tools::program("socat", "socat")?;
        let socat = socat.display();
        let network = format!(
            "user,id=net,restrict=on,\
             guestfwd=tcp:10.0.2.100:6443-cmd:{socat} - TCP:127.0.0.1:{api},\
             guestfwd=tcp:10.0.2.100:9090-cmd:{socat} - TCP:127.0.0.1:{prometheus},\
             hostfwd=tcp:127.0.0.1:{agent}-10.0.2.15:19642,\
             hostfwd=tcp:127.0.0.1:{kubelet}-10.0.2.15:{kubelet},\
             hostfwd=tcp:127.0.0.1:{receiver}-10.0.2.15:9097"
        );
        Ok(["-netdev", &network, "-device", "virtio-net-pci,netdev=net,romfile="].map(Into::into).into())
    }

    fn equip(&self, job: &Job, agent: &Path) -> Result<()> {
        for program in ["kubelet", "kube-proxy", "kubectl"] {
            job.add(&format!("bin/{program}"), self.programs.join(program))?;
        }
        let helm = match self.release {
            Release::Newest => programs::helm()?,
            Release::Dockershim => tools::conda("helm-3", &["kubernetes-helm=3"])?.join("helm"),
        };
        job.add("bin/helm", helm)?.add(&format!("bin/{}", plugin::NAME), plugin::build()?)?;
        image::write_for_guest(agent, &job.path().join("image.tar"))?;
        fs::write(job.path().join("kubeconfig"), self.kubeconfig("10.0.2.100:6443"))?;
        let facts = json!({
            "token": self.token,
            "kubelet_port": self.ports.kubelet,
            "dockershim": matches!(self.release, Release::Dockershim),
        });
        Ok(fs::write(job.path().join("cluster.json"), facts.to_string())?)
    }

    fn start_api_server(&mut self) -> Result<()> {
        let Ports { api, etcd, etcd_peer, agent, .. } = self.ports;
        let flags = format!(
            "--data-dir=etcd-data --unsafe-no-fsync --listen-peer-urls=http://127.0.0.1:{etcd_peer}
             --listen-client-urls=http://127.0.0.1:{etcd} --advertise-client-urls=http://127.0.0.1:{etcd}"
        );
        self.serve(&programs::servers()?.join("etcd"), &flags, &[])?;

        fs::write(self.work.join("tokens.csv"), format!("{},admin,admin,system:masters\n", self.token))?;
        fs::write(self.work.join("kubeconfig"), self.kubeconfig(&format!("127.0.0.1:{api}")))?;
        let of_release = match self.release {
            Release::Newest => {
                "--service-account-signing-key-file=accounts.key --service-account-issuer=https://localhost"
            }
            Release::Dockershim => "--insecure-port=0 --enable-admission-plugins=PodSecurityPolicy",
        };
        fs::copy(paths::repo("tests/kubernetes/admission.yaml"), self.work.join("admission.yaml"))?;
        // Privileged containers are not allowed. The node's ExternalIP is loopback, where QEMU forwards
        // kubelet's port; its InternalIP means nothing outside the guest, and is never dialled.
        let flags = format!(
            "--etcd-servers=http://127.0.0.1:{etcd} --bind-address=127.0.0.1 --secure-port={api}
             --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=certificates
             --token-auth-file=tokens.csv --authorization-mode=RBAC --allow-privileged=false
             --service-account-key-file=accounts.key --service-cluster-ip-range=10.96.0.0/24
             --admission-control-config-file=admission.yaml --kubelet-preferred-address-types=ExternalIP {of_release}"
        );
        // So that its proxy to the agent's pod goes through QEMU's forwarded port, and not to the InternalIP.
        let proxy = format!("http://127.0.0.1:{agent}");
        let variables = [("HTTP_PROXY", &*proxy), ("http_proxy", &proxy), ("NO_PROXY", ""), ("no_proxy", "")];
        self.serve(&self.programs.join("kube-apiserver"), &flags, &variables)?;
        shell::command(tools::program("curl", "curl")?)
            .args(["--silent", "--fail", "--insecure", "--noproxy", "*", "--oauth2-bearer", &self.token])
            .args(["--retry", "300", "--retry-delay", "1", "--retry-all-errors"])
            .arg(format!("https://127.0.0.1:{api}/readyz"))
            .read()
            .map(drop)
    }

    fn start_controllers(&mut self) -> Result<()> {
        let client = match self.release {
            Release::Newest => "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0",
            Release::Dockershim => "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 --port=0",
        };
        let of_release = match self.release {
            Release::Newest => "endpointslice,root-ca-cert-publisher",
            Release::Dockershim => "serviceaccount-token --service-account-private-key-file=accounts.key",
        };
        let flags = format!(
            "{client} --node-monitor-grace-period=10m --root-ca-file=certificates/apiserver.crt
             --controllers=daemonset,endpoint,garbagecollector,nodelifecycle,resourcequota,serviceaccount,{of_release}"
        );
        self.serve(&self.programs.join("kube-controller-manager"), &flags, &[])?;
        self.serve(&self.programs.join("kube-scheduler"), client, &[])
    }

    fn start_monitoring(&mut self) -> Result<()> {
        let Ports { prometheus, alertmanager, agent, receiver, .. } = self.ports;
        for file in ["prometheus.yaml", "alertmanager.yaml"] {
            let configuration = deploy::read(&format!("tests/kubernetes/{file}"))?
                .replace("ALERTMANAGER_PORT", &alertmanager.to_string())
                .replace("RECEIVER_PORT", &receiver.to_string())
                .replace("AGENT_PORT", &agent.to_string())
                .replace("KUBECONFIG", &format!("{:?}", self.work.join("kubeconfig")));
            fs::write(self.work.join(file), configuration)?;
        }
        fs::write(self.work.join("alerts.yaml"), chart::rule_file()?)?;

        let servers = programs::servers()?;
        let flags = format!(
            "--config.file=prometheus.yaml --storage.tsdb.path=prometheus-data
             --web.listen-address=127.0.0.1:{prometheus}"
        );
        // Otherwise its discovery waits for a kind of watch that 1.17 lacks.
        self.serve(&servers.join("prometheus"), &flags, &[("KUBE_FEATURE_WatchListClient", "false")])?;
        let flags = format!(
            "--config.file=alertmanager.yaml --storage.path=alertmanager-data --cluster.listen-address=
             --web.listen-address=127.0.0.1:{alertmanager}"
        );
        self.serve(&servers.join("prometheus-alertmanager"), &flags, &[])
    }

    /// `flags` are separated by white space.
    fn serve(&mut self, program: &Path, flags: &str, variables: &[(&str, &str)]) -> Result<()> {
        let name = program.file_name().context("a program needs a name")?;
        let log = File::create(self.work.join(name).with_extension("log"))?;
        let mut command = Command::new(program);
        command.current_dir(&self.work).args(flags.split_whitespace()).envs(variables.iter().copied());
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        self.servers.push(command.spawn().with_context(|| format!("cannot start {}", program.display()))?);
        Ok(())
    }

    /// For a client that reaches the API server at this address.
    fn kubeconfig(&self, address: &str) -> String {
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{
                "name": "test",
                "cluster": {"server": format!("https://{address}"), "insecure-skip-tls-verify": true},
            }],
            "users": [{"name": "admin", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        })
        .to_string()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for server in &mut self.servers {
            // Either fails only if the server is gone already.
            let _ = server.kill();
            let _ = server.wait();
        }
    }
}

impl Ports {
    fn free() -> Result<Self> {
        // Each is held until the last is chosen, so that they differ.
        let mut held = Vec::new();
        let mut next = || -> Result<u16> {
            let listener = TcpListener::bind("127.0.0.1:0")?;
            let port = listener.local_addr()?.port();
            held.push(listener);
            Ok(port)
        };
        Ok(Self {
            api: next()?,
            etcd: next()?,
            etcd_peer: next()?,
            prometheus: next()?,
            alertmanager: next()?,
            agent: next()?,
            kubelet: next()?,
            receiver: next()?,
        })
    }
}
