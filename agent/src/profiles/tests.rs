use proptest::prelude::*;

use super::profile::{PortHolder, Program};
use super::*;
use crate::model::{Mapping, Protocol, RuleOwner};

fn words(line: &str) -> Vec<String> {
    line.replace("ID", &"c".repeat(64)).split(' ').map(str::to_owned).collect()
}

fn port_holder(line: &str) -> Option<PortHolder> {
    let arguments = words(line);
    ALL.into_iter()
        .find_map(|profile| (profile.port_holder)(&Program { comm: &arguments[0], arguments: &arguments }))
}

#[test]
fn a_proxys_target_is_read_in_either_spelling() {
    for (line, target) in [
        (
            "docker-proxy -proto tcp -host-ip :: -host-port 80 -container-ip fd00::2 -container-port 81 -use-listen-fd",
            "[fd00::2]:81",
        ),
        ("p -host-ip=:: -host-port=1 -container-ip=10.0.0.2 -container-port=1", "10.0.0.2:1"),
        ("p -host-ip :: -host-port 1 -container-ip 10.0.0.2", "unreadable"),
    ] {
        assert_eq!(port_holder(line), Some(PortHolder::ToTarget(target.parse().ok())));
    }
    assert_eq!(port_holder("forward --listen 80 --container-ip 10.0.0.2 --container-port 80"), None);
}

#[test]
fn conmon_names_its_container_unless_it_is_an_execs() {
    assert_eq!(conmon_owner(&words("conmon -c ID -n web")).unwrap().label(), "web");
    assert_eq!(conmon_owner(&words("conmon -c ID -n web -e")), None);
    let crio =
        conmon_owner(&words("conmon -c ID --exit-dir /run/crio/exits -n k8s_app_web-0_shop_1_0")).unwrap();
    assert_eq!((crio.label().as_str(), crio.runtime), ("shop/web-0", Some(Runtime::CriO)));
}

#[test]
fn an_id_is_a_container_only_if_it_ends_in_64_hex_digits() {
    let (id, allocation) = ("a".repeat(64), "5b1e7c0a-9d2f-4c11-8e3b-0f6a7d9c2e41");
    assert_eq!(dialect::owner_from_id(&format!("my-ns-{id}")), Some(RuleOwner::ContainerId(id)));
    assert_eq!(dialect::owner_from_id(allocation), Some(RuleOwner::Text(allocation.into())));
    assert_eq!(dialect::owner_from_id(""), None);
}

#[test]
fn a_namespace_is_one_containers_only_under_the_very_name_that_its_engine_gives() {
    let is_it = |name: &str| ALL.iter().any(|profile| (profile.is_containers_network)("/run", name));
    assert!(is_it("netns-3f9a1c52-7be0-41d6-a8c3-90d25e6f47b1"));
    assert!(!is_it(&format!("netns-{}", "router12".repeat(4))) && !is_it("0123456789ab"));
}

#[test]
fn lookalike_chains_are_not_recognised() {
    for (table, name) in [
        ("nat", "DOCKER-INGRESS"),
        ("nat", "DOCKER_OUTPUT"),
        ("nat", "KUBE-SEP-QX2KGH6VJ3WBZ5RM"),
        ("nat", "hostports"),
        ("netavark", "DOCKER"),
        ("netavark", "nv_2f259bab_10_88_0_0_nm16"),
        ("netavark", "nv_; flush ruleset #_dnat"),
    ] {
        assert!(chain(table, name).is_none(), "{table} {name}");
    }
}

/// The hashes were made with Python's hashlib and base64.
#[test]
fn a_crio_hash_names_its_sandbox_and_no_other() {
    for (hash, id, protocol, host) in [
        ("ZC4Y5OQAFNCY55P3", "c", Protocol::Tcp, "0.0.0.0:8501"),
        ("XH64CCUOQWLSHJSC", "c", Protocol::Tcp, "0.0.0.0:8501"),
        ("V5X7MCKTVA52ZTBG", "c", Protocol::Udp, "127.0.0.1:53"),
        ("3EJSHJJJR45Z7AKN", "d", Protocol::Tcp, "[::]:1"),
    ] {
        let mapping = Mapping::new(protocol, host.parse().unwrap(), "10.0.0.2:80".parse().unwrap());
        assert!(crio::names(hash, &id.repeat(64), &mapping), "{hash}");
        assert!(!crio::names(hash, &"e".repeat(64), &mapping), "{hash}");
    }
}

proptest! {
    #![proptest_config(crate::tests::fuzz::config())]
    #[test]
    fn damaged_arguments_never_panic(bytes in crate::tests::fuzz::damaged("conmon -c ID /crio/ -n=k8s_a -container-ip 1.2.3.4 -container-port 1")) {
        port_holder(&String::from_utf8_lossy(&bytes));
    }
}
