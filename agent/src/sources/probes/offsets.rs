//! Where the running kernel keeps what the programs read.

use anyhow::{Context, Result};

use super::abi::{FingerprintOffsets, Offsets, PacketOffsets};
use super::btf::Types;

/// `legacy_controller` is a cgroup v1 controller that containers are put under.
pub fn find(types: &Types, legacy_controller: Option<&str>) -> Result<Offsets> {
    let of = |structure: &str, member: &str| types.offset(structure, member);
    let common = |member: &str| of("sock_common", member);
    let namespace_inode = of("ns_common", "inum")?;
    let css_set_legacy = match legacy_controller {
        None => 0,
        Some(name) => {
            let slot = types.enumerator("cgroup_subsys_id", &format!("{name}_cgrp_id"));
            of("css_set", "subsys")? + 8 * slot.with_context(|| format!("there is no {name} controller"))?
        }
    };
    Ok(Offsets {
        socket_sk: of("socket", "sk")?,
        socket_file: of("socket", "file")?,
        socket_inode_number: of("socket_alloc", "vfs_inode")? + of("inode", "i_ino")?,
        sock_family: common("skc_family")?,
        sock_state: common("skc_state")?,
        sock_port: common("skc_num")?,
        sock_peer_port: common("skc_dport")?,
        sock_address4: common("skc_rcv_saddr")?,
        // A kernel without IPv6 has neither the member nor a socket that would need it.
        sock_address6: common("skc_v6_rcv_saddr").unwrap_or(0),
        sock_net: common("skc_net")?,
        sock_type: of("sock", "sk_type")?,
        sock_protocol: of("sock", "sk_protocol")?,
        sock_socket: of("sock", "sk_socket")?,
        sock_cgroup: of("sock", "sk_cgrp_data")?,
        net_inode: of("net", "ns")? + namespace_inode,
        file_inode: of("file", "f_inode")?,
        file_private: of("file", "private_data")?,
        inode_mode: of("inode", "i_mode")?,
        task_tgid: of("task_struct", "tgid")?,
        task_flags: of("task_struct", "flags")?,
        task_exit_code: of("task_struct", "exit_code")?,
        task_comm: of("task_struct", "comm")?,
        task_leader: of("task_struct", "group_leader")?,
        task_pid: of("task_struct", "thread_pid")?,
        task_signal: of("task_struct", "signal")?,
        task_nsproxy: of("task_struct", "nsproxy")?,
        task_cgroups: of("task_struct", "cgroups")?,
        signal_live: of("signal_struct", "live")?,
        nsproxy_net: of("nsproxy", "net_ns")?,
        pid_level: of("pid", "level")?,
        pid_numbers: of("pid", "numbers")?,
        pid_namespace_inode: of("pid_namespace", "ns")? + namespace_inode,
        css_set_unified: of("css_set", "dfl_cgrp")?,
        css_set_legacy,
        css_cgroup: of("cgroup_subsys_state", "cgroup")?,
        // A cgroup begins with its own state, whose parent is therefore its parent.
        cgroup_parent: of("cgroup_subsys_state", "parent")?,
        cgroup_flags: of("cgroup_subsys_state", "flags")?,
        cgroup_node: of("cgroup", "kn")?,
        node_name: of("kernfs_node", "name")?,
    })
}

pub fn for_fingerprints(types: &Types) -> Result<FingerprintOffsets> {
    let of = |structure: &str, member: &str| types.offset(structure, member);
    Ok(FingerprintOffsets {
        task_thread_id: of("task_struct", "pid")?,
        task_flags: of("task_struct", "flags")?,
        task_started: of("task_struct", "start_boottime")?,
        task_execs: of("task_struct", "self_exec_id")?,
        task_parent: of("task_struct", "real_parent")?,
        task_credentials: of("task_struct", "real_cred")?,
        credentials_user: of("cred", "euid")?,
        signal_flags: of("signal_struct", "flags")?,
        net_route_changes: of("net", "ipv4")? + of("netns_ipv4", "rt_genid")?,
        net_address6_changes: match of("net", "ipv6") {
            Ok(ipv6) => ipv6 + of("netns_ipv6", "dev_addr_genid")?,
            Err(_) => 0,
        },
    })
}

pub fn for_packets(types: &Types) -> Result<PacketOffsets> {
    let of = |structure: &str, member: &str| types.offset(structure, member);
    let original = || anyhow::Ok(of("nf_conn", "tuplehash")? + of("nf_conntrack_tuple_hash", "tuple")?);
    let conntrack = of("sk_buff", "_nfct").ok().zip(original().ok());
    let (skb_connection, connection_original) = conntrack.unwrap_or_default();
    Ok(PacketOffsets {
        skb_head: of("sk_buff", "head")?,
        skb_network_header: of("sk_buff", "network_header")?,
        skb_protocol: of("sk_buff", "protocol")?,
        // A bit field, at the start of its byte.
        skb_packet_type: of("sk_buff", "pkt_type")?,
        skb_device: of("sk_buff", "dev")?,
        skb_sock: of("sk_buff", "sk")?,
        device_net: of("net_device", "nd_net")?,
        sock_waiting: of("sock", "sk_ack_backlog")?,
        sock_backlog: of("sock", "sk_max_ack_backlog")?,
        skb_connection,
        connection_original,
    })
}
