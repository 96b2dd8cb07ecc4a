//! What a cgroup path says about a process. Components are matched one by one, because users choose
//! the parents, runtimes add children, and a private cgroup namespace shows `/../..`.

use crate::model::{ContainerId, Runtime, is_hex_id};
use crate::text;

const SCOPES: [(&str, Runtime); 7] = [
    ("docker-", Runtime::Docker),
    ("libpod-", Runtime::Podman),
    ("libpod-payload-", Runtime::Podman),
    ("nerdctl-", Runtime::Containerd),
    ("cri-containerd-", Runtime::Containerd),
    ("containerd-", Runtime::Containerd),
    ("crio-", Runtime::CriO),
];
/// A cgroup with one of these before the id is for the process that watches over the container.
const SUPERVISORS: [&str; 3] = ["conmon", "monitor", "shim"];
/// The cgroups that engines run in, and those that they put their containers under.
const ENGINES_OWN: [&str; 8] =
    ["docker", "containerd", "crio", "podman", "k8s.io", "libpod_parent", "kubepods", "conmon"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// The path in the hierarchy that names a container, or else in systemd's.
    pub path: String,
    pub container: Option<(ContainerId, Option<Runtime>)>,
    /// The containers around that one, and that one, the outermost first.
    pub ids: Vec<ContainerId>,
    /// The user whose own systemd the cgroup is under.
    pub user: Option<u32>,
    pub service: Option<String>,
    /// In a virtual machine's or a system container's cgroup.
    pub is_guest: bool,
    /// Under cgroup v1, the memory controller's path if that names no container. libvirt moves a
    /// process in the controllers' hierarchies, and leaves it where it was in systemd's.
    pub memory_path: Option<String>,
    /// It has an engine's shape and no id that can be read.
    pub is_unreadable: bool,
}

enum Name<'a> {
    Container(&'a str, Option<Runtime>),
    Unreadable,
    Other,
}

fn classify<'a>(name: &'a str, parent: &str) -> Name<'a> {
    let scope = name.strip_suffix(".scope");
    let stem = scope.unwrap_or(name);
    let Some((prefix, id)) =
        stem.split_at_checked(stem.len().saturating_sub(64)).filter(|(_, id)| is_hex_id(id))
    else {
        let has_engines_shape = scope.is_some() && SCOPES.iter().any(|(prefix, _)| stem.starts_with(prefix));
        return if has_engines_shape { Name::Unreadable } else { Name::Other };
    };
    // With mismatched drivers the name is `SLICE:PREFIX:ID`.
    let flat = prefix.strip_suffix(':').and_then(|rest| rest.rsplit(':').next());
    let known = SCOPES.iter().find(|(known, _)| *known == prefix || known.strip_suffix('-') == flat);
    match (known, prefix, parent) {
        (Some((_, runtime)), ..) => Name::Container(id, Some(*runtime)),
        // A Podman pod, not a container.
        (_, "", "libpod_parent") => Name::Other,
        (_, "", "docker") => Name::Container(id, Some(Runtime::Docker)),
        (_, "", "k8s.io") => Name::Container(id, Some(Runtime::Containerd)),
        _ if SUPERVISORS.iter().any(|word| prefix.contains(word)) => Name::Other,
        _ if prefix.ends_with(|last: char| last.is_ascii_hexdigit()) => Name::Unreadable,
        // An engine that is not known here still has containers, which live and die as others do.
        _ => Name::Container(id, None),
    }
}

/// Whether a cgroup's name is one that an engine uses for itself.
pub fn is_engines_name(name: &str) -> bool {
    let stem = name.trim_end_matches(".service").trim_end_matches(".slice");
    ENGINES_OWN.contains(&stem) || stem.starts_with("kubepods-") || stem.contains("-conmon-")
}

/// `names` runs from a cgroup to its ancestors. Returns how far up the container's own cgroup is.
pub fn innermost_container<'a>(names: &[&'a str]) -> Option<(usize, &'a str, Option<Runtime>)> {
    names.iter().enumerate().find_map(|(depth, name)| {
        match classify(name, names.get(depth + 1).unwrap_or(&"")) {
            Name::Container(id, runtime) => Some((depth, id, runtime)),
            _ => None,
        }
    })
}

/// Reads the text of `/proc/PID/cgroup`. The ids in `host_ids` are those of the container that
/// this whole node runs in, as under kind.
pub fn place(file: &str, host_ids: &[ContainerId]) -> Place {
    let (mut place, mut memory_path) = (Place::default(), None);
    for line in file.lines() {
        let mut fields = line.splitn(3, ':').skip(1);
        let (Some(controllers), Some(path)) = (fields.next(), fields.next()) else { continue };
        let found = read_path(path.strip_suffix(" (deleted)").unwrap_or(path), host_ids);
        if controllers == "memory" && found.container.is_none() {
            memory_path = Some(found.path.clone());
        }
        let is_systemds = controllers == "name=systemd" || (controllers.is_empty() && place.path.len() <= 1);
        if place.container.is_none() && (found.container.is_some() || is_systemds || place.path.is_empty()) {
            place = found;
        }
    }
    // A rootless container gets no controller under v1.
    Place { memory_path: memory_path.filter(|_| place.user.is_none()), ..place }
}

fn read_path(path: &str, host_ids: &[ContainerId]) -> Place {
    let mut place = Place { path: path.to_owned(), ..Place::default() };
    let mut parent = "";
    for name in path.split('/') {
        match classify(name, std::mem::replace(&mut parent, name)) {
            Name::Container(id, _) if host_ids.iter().any(|host| **host == *id) => {
                place = Place { path: place.path, ..Place::default() }
            }
            Name::Container(id, runtime) => {
                place.ids.push(id.into());
                place.container = Some((id.into(), runtime));
            }
            Name::Unreadable => place.is_unreadable = true,
            // What a container calls its own cgroups is not the host's business.
            Name::Other if place.container.is_some() => {}
            Name::Other => {
                let user = name.strip_prefix("user@").and_then(|rest| rest.strip_suffix(".service"));
                if let Some(user) = user {
                    place.user = place.user.or(user.parse().ok().filter(|uid| *uid != 0));
                } else if name.ends_with(".service") && place.user.is_none() && !place.is_guest {
                    place.service = Some(text::name(name.as_bytes()));
                }
                place.is_guest |= name == "machine"
                    || ["lxc.payload", "lxc@", "machine-", "systemd-nspawn@"]
                        .iter()
                        .any(|start| name.starts_with(start))
                    || name == "lxc";
            }
        }
    }
    place.is_unreadable &= place.container.is_none();
    place
}

/// The cgroup v1 controller to follow, on a host where controllers are on v1.
pub fn legacy_controller() -> Option<&'static str> {
    let file = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let mounted: Vec<&str> =
        file.lines().filter_map(|line| line.split(':').nth(1)).flat_map(|list| list.split(',')).collect();
    ["pids", "memory", "cpu"].into_iter().find(|controller| mounted.contains(controller))
}

/// `v2`, `hybrid` or `v1`.
pub fn layout() -> &'static str {
    let has_unified = crate::sources::files::HOST.has("/sys/fs/cgroup/unified/cgroup.controllers");
    match legacy_controller() {
        None => "v2",
        Some(_) if has_unified => "hybrid",
        Some(_) => "v1",
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use Runtime::*;

    fn read(path: &str) -> Place {
        place(&format!("0::{}\n", path.replace("OUTER", &"b".repeat(64)).replace("ID", &"a".repeat(64))), &[])
    }

    #[test]
    fn every_engines_path_gives_its_id() {
        let pod = "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice";
        for (path, runtime) in [
            ("/system.slice/docker-ID.scope", Some(Docker)),
            ("/docker/ID", Some(Docker)),
            ("/system.slice/nerdctl-ID.scope", Some(Containerd)),
            ("/default/ID", None),
            ("/machine.slice/libpod-ID.scope/container", Some(Podman)),
            ("/libpod_parent/libpod-ID", Some(Podman)),
            ("/libpod_parent/OUTER/libpod-ID", Some(Podman)),
            ("/system.slice/web.service/libpod-payload-ID", Some(Podman)),
            ("/machine.slice/machine-libpod_pod_OUTER.slice/libpod-ID.scope", Some(Podman)),
            (&format!("{pod}/cri-containerd-ID.scope"), Some(Containerd)),
            (&format!("{pod}/crio-ID.scope"), Some(CriO)),
            (&format!("{pod}/docker-ID.scope"), Some(Docker)),
            ("/kubepods/besteffort/pod1-2/ID", None),
            ("/kubepods/pod1-2/crio-ID", Some(CriO)),
            (
                "/system.slice/containerd.service/kubepods-besteffort-pod1.slice:cri-containerd:ID",
                Some(Containerd),
            ),
            ("/k8s.io/ID", Some(Containerd)),
            ("/kubepods/ID", None),
            ("/system.slice/newengine-ID.scope", None),
            ("/kubepods/pod1/kata_ID", None),
            ("/../../../system.slice/docker-ID.scope (deleted)", Some(Docker)),
        ] {
            let place = read(path);
            assert_eq!(place.container, Some(("a".repeat(64).into(), runtime)), "{path}");
            assert_eq!(place.ids.len(), 1, "{path}");
        }
    }

    #[test]
    fn supervisors_pods_and_services_are_no_containers() {
        for path in [
            "/",
            "/machine.slice/libpod-conmon-ID.scope",
            "/kubepods/pod1/crio-conmon-ID",
            "/libpod_parent/ID/conmon",
            "/lxc.monitor.ID",
            "/machine.slice/machine-libpod_pod_ID.slice",
            "/system.slice/ID.service",
            "/system.slice/docker.service",
        ] {
            assert_eq!((read(path).container, read(path).is_unreadable), (None, false), "{path}");
        }
    }

    #[test]
    fn a_shape_that_is_not_known_is_unreadable_and_no_guess() {
        for path in ["/system.slice/docker-1234.scope", "/system.slice/0ID.scope"] {
            assert_eq!((read(path).container, read(path).is_unreadable), (None, true), "{path}");
        }
    }

    #[test]
    fn a_node_that_is_itself_a_container_is_the_host() {
        let outer: ContainerId = "b".repeat(64).into();
        let kubelet = format!("0::/system.slice/docker-{outer}.scope/system.slice/kubelet.service\n");
        assert_eq!(place(&kubelet, &[]).service, None);
        let inside = place(&kubelet, &[outer]);
        assert_eq!((inside.container, inside.service.as_deref()), (None, Some("kubelet.service")));
        assert_eq!(read("/docker/OUTER/kubepods/pod1/ID").ids.len(), 2);
    }

    #[test]
    fn under_v1_any_hierarchy_may_name_the_container() {
        let id = "a".repeat(64);
        let both = format!(
            "3:rdma:/\n2:cpu,cpuacct:/docker/{id}\n1:name=systemd:/system.slice/containerd.service\n0::/\n"
        );
        assert_eq!(place(&both, &[]).container, Some((id.into(), Some(Docker))));
        let host = place("3:rdma:/\n1:name=systemd:/system.slice/ssh.service\n0::/\n", &[]);
        assert_eq!(host.service.as_deref(), Some("ssh.service"));
        let moved =
            place(&format!("2:memory:/machine/qemu-1\n1:name=systemd:/docker/{}\n", "a".repeat(64)), &[]);
        assert_eq!(moved.memory_path.as_deref(), Some("/machine/qemu-1"));
    }

    #[test]
    fn a_rootless_container_has_its_user() {
        assert_eq!(
            read("/user.slice/user-1000.slice/user@1000.service/user.slice/libpod-ID.scope").user,
            Some(1000)
        );
    }

    proptest! {
        #![proptest_config(crate::fuzz::config())]
        #[test]
        fn only_a_whole_id_is_ever_taken(bytes in crate::fuzz::damaged(format!("0::/a.slice:cri-containerd:{0}/é/docker-{0}.scope\n", "a".repeat(64)))) {
            let place = place(&String::from_utf8_lossy(&bytes), &[]);
            prop_assert!(place.ids.iter().all(|id| is_hex_id(id)));
        }
    }
}
