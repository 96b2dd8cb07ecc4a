//! Nomad, which publishes an allocation's ports through CNI under the allocation's UUID.

use super::profile::{Executor, Profile};

pub const PROGRAM: &str = "nomad";

pub const PROFILE: Profile = Profile {
    executor: Some(Executor { name: PROGRAM, allocation, is_client }),
    lease_directories: &["/run/cni"],
    ..Profile::NONE
};

/// The executor's settings have the path of its log, which is in the allocation's directory.
fn allocation(arguments: &[String]) -> Option<&str> {
    let [_, command, settings, ..] = arguments else { return None };
    settings.split('/').rfind(|part| command == "executor" && is_allocation(part))
}

fn is_client(arguments: &[String]) -> bool {
    arguments.get(1).is_some_and(|command| command == "agent")
}

pub fn is_allocation(id: &str) -> bool {
    id.len() == 36 && id.matches('-').count() == 4
}
