//! libvirt, LXC, Incus and systemd-nspawn. What runs in their guests is alive, and is not the host's.

use super::profile::Profile;

pub const PROFILE: Profile = Profile {
    guest_cgroups: &["machine", "machine-*", "lxc", "lxc.payload*", "lxc@*", "systemd-nspawn@*"],
    ..Profile::NONE
};
