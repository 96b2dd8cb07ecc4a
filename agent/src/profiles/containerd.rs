//! containerd, under nerdctl, kubelet or `ctr`. Its ports are published by CNI.

use super::profile::{Daemon, Part, PortHolder, Profile};
use crate::model::{Api, Runtime};

pub const PROFILE: Profile = Profile {
    runtime: Some(Runtime::Containerd),
    cgroup_prefixes: &["nerdctl-", "cri-containerd-", "containerd-"],
    container_parents: &["k8s.io"],
    own_cgroups: &["containerd", "k8s.io"],
    run_directory: Some("/run/containerd"),
    daemons: &[
        Daemon { name: "containerd", part: Part::RunsContainers, apis: &[Api::Containerd, Api::Cri] },
        Daemon { name: "containerd*", part: Part::RunsContainers, apis: &[] },
        Daemon { name: "kubelet", part: Part::Client, apis: &[] },
        Daemon { name: "hyperkube", part: Part::Client, apis: &[] },
        Daemon { name: "k3s*", part: Part::Client, apis: &[] },
    ],
    host_port_holders: &["kubelet", "hyperkube"],
    cri_name: Some("containerd"),
    // nerdctl leaves a `sleep` to hold each container's ports.
    port_holder: |program| {
        (program.comm == "sleep")
            .then_some(PortHolder::ByPidFile { directory: "/run/nerdctl", file: "port-reserver.pid" })
    },
    ..Profile::NONE
};

pub fn is_shim(comm: &str) -> bool {
    comm.starts_with("containerd-shim")
}
