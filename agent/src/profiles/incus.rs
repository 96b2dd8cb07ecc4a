//! Incus and LXD. Each proxy device of a system container has a `forkproxy` process.

use super::profile::{PortHolder, Profile, Program};
use crate::model::Runtime;

pub const PROFILE: Profile = Profile {
    runtime: Some(Runtime::Incus),
    own_cgroups: &["incus", "lxd", "snap.lxd.daemon"],
    port_holder,
    helper_programs: &["incusd*", "lxd*"],
    ..Profile::NONE
};

/// The pid of the side that it connects to comes after the address that it listens on.
fn port_holder(Program { arguments, .. }: &Program) -> Option<PortHolder> {
    let [_, command, rest @ ..] = arguments else { return None };
    let mut from_address =
        rest.iter().skip_while(|word| !word.starts_with("tcp:") && !word.starts_with("udp:"));
    (command == "forkproxy").then(|| from_address.nth(1)?.parse().ok())?.map(PortHolder::ForInit)
}
