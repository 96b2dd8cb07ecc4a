//! Podman, with conmon and its network tools. All the containers of a network share one of
//! netavark's chains. Under iptables the jumps to it name them; under nftables nothing does.

use super::dialect::ChainRole::{Dispatches, Marks, Publishes};
use super::dialect::{Dialect, Home, Signature, owner_from_id};
use super::profile::{Daemon, Fix, Part, PortHolder, Profile, Program, option};
use crate::model::text::shell_word;
use crate::model::{Owner, RuleOwner, Runtime, is_hex_id};

const DISPATCH: &str = "NETAVARK-HOSTPORT-DNAT";
const MARK: &str = "NETAVARK-HOSTPORT-SETMARK";

/// netavark has a file here for each container and network, named `NETWORK_CONTAINER`.
pub const FORWARDS: &str = "/run/containers/networks/firewall/ports";
/// An OCI runtime has a directory in one of these for each container, from its creation to its clean-up.
pub const RUNTIME_STATES: [&str; 2] = ["/run/crun", "/run/runc"];

pub const PROFILE: Profile = Profile {
    runtime: Some(Runtime::Podman),
    cgroup_prefixes: &["libpod-", "libpod-payload-"],
    pod_parents: &["libpod_parent"],
    own_cgroups: &["podman", "libpod_parent", "conmon", "libpod-conmon-*"],
    daemons: &[Daemon { name: "podman", part: Part::Command, apis: &[] }],
    run_directory: Some("/run/libpod"),
    conmon_owner,
    port_holder,
    network_helpers: &["rootlessport*", "containers-root*", "slirp4netns*", "pasta*", "passt*"],
    helper_programs: &["conmon*", "rootlessport*", "slirp4netns*", "pasta*", "passt*", "podman*"],
    dialect: Some(Dialect {
        home: Home { table: "netavark", base_chains: ["PREROUTING", "OUTPUT"] },
        iptables_chains: &[(DISPATCH, Dispatches), (MARK, Marks), ("NETAVARK-DN-*", Publishes)],
        nftables_chains: &[(DISPATCH, Dispatches), (MARK, Marks), ("nv_*_dnat", Publishes)],
        shares_chains: true,
        // The redirect to aardvark-dns, where that listens on another port.
        plumbing_port: Some(53),
        owner: rule_owner,
        ..Dialect::PLAIN
    }),
    is_containers_network: |_, name| is_containers_network(name),
    client: Some("podman"),
    after_reclaim: |aftermath| {
        let remove = aftermath.tool.command(&format!("podman rm -f {}", aftermath.id.as_ref()?));
        Some(format!("If Podman still lists the container, have it drop its own record: {remove}"))
    },
    republish: |lost| {
        let reload = format!("podman network reload {}", shell_word(lost.owner.short_id()));
        Some(Fix::new("Have Podman write the container's rules again", &[&lost.tool.command(&reload)], None))
    },
    ..Profile::NONE
};

fn is_containers_network(name: &str) -> bool {
    let digits = name.strip_prefix("netns-").unwrap_or_default().replace('-', "");
    digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Where root's runtime records a container's init, unless it was told another place.
pub fn pid_file(id: &str) -> String {
    format!("/run/containers/storage/overlay-containers/{id}/userdata/pidfile")
}

/// The conmon of an exec supervises no container.
pub fn conmon_owner(arguments: &[String]) -> Option<Owner> {
    let id = option(arguments, &["-c", "--cid"]).filter(|id| is_hex_id(id))?;
    let is_execs = arguments.iter().any(|word| word == "-e" || word == "--exec");
    let name = option(arguments, &["-n", "--name"]).map(str::to_owned);
    (!is_execs).then(|| Owner { name: name.map(Into::into), ..Owner::new(id.into(), PROFILE.runtime) })
}

/// The file in Podman's run state in which a conmon with these arguments has recorded its container's init.
pub fn recorded_pid_file(arguments: &[String]) -> Option<&str> {
    conmon_owner(arguments).and(option(arguments, &["-p", "--container-pidfile"]))
}

pub fn is_pasta(comm: &str) -> bool {
    comm.starts_with("pasta") || comm.starts_with("passt")
}

fn port_holder(&Program { comm, arguments }: &Program) -> Option<PortHolder> {
    let api_socket_id = |word: &String| {
        Some(word.rsplit('/').next()?.strip_suffix(".net").filter(|id| is_hex_id(id))?.into())
    };
    match comm {
        "conmon" => Some(PortHolder::Supervisor(conmon_owner(arguments)?.id)),
        "slirp4netns" => {
            Some(arguments.iter().find_map(api_socket_id).map_or(PortHolder::Shared, PortHolder::For))
        }
        _ if is_pasta(comm) => {
            match option(arguments, &["--netns"]) {
                Some(path) if path.rsplit('/').next().is_some_and(is_containers_network) => {
                    Some(PortHolder::ByNamespace)
                }
                _ if !arguments.iter().any(|word| word.contains("rootless")) => None,
                // Podman 6 adds and deletes ports through this socket.
                _ if option(arguments, &["-c", "--conf-path"]).is_some() => Some(PortHolder::SharedOnDemand),
                _ => Some(PortHolder::Shared),
            }
        }
        _ => arguments.first()?.ends_with("rootlessport").then_some(PortHolder::ByPipe),
    }
}

fn rule_owner(signature: &Signature) -> Option<RuleOwner> {
    let Signature::Iptables { jump_comment, .. } = signature else { return None };
    owner_from_id((*jump_comment)?.strip_prefix("dnat name: ")?.rsplit_once(" id: ")?.1)
}
