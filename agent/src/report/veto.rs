//! The words for a sign of life, and for what `reclaim` does not do because of one.

use crate::model::{Port, Refusal, Remedy, Reply, Sign};

fn in_words(sign: &Sign) -> String {
    match sign {
        Sign::Needed { process } => format!("{process} serves more than the dead container"),
        Sign::OwnCgroup { process, cgroup } => {
            format!("{process} lives in {cgroup}, which is neither an engine's nor the dead container's")
        }
        Sign::HostProcess { process } => format!("{process} has made its sockets outside any container"),
        Sign::Runs(container) => format!("{container} is running, and needs the process"),
        Sign::Publishes(container) => {
            format!("{container} is running, and publishes the port to that target")
        }
        Sign::InitRuns(container) => format!("the init of {container} still runs, whatever its engine says"),
        Sign::Starting(Some(container)) => format!("{container} is starting"),
        Sign::Starting(None) => "a container is starting".to_owned(),
        Sign::Answers { target, reply } => match reply {
            Reply::Connection => format!("the target {target} accepts a connection"),
            Reply::Reset => format!("the target {target} answers a connection with a reset"),
            Reply::Neighbour => format!("the target {} answers a neighbour probe", target.ip()),
            Reply::Flows => format!("flows to the target {target} get new replies"),
            Reply::Container(container) => format!("the target {target} is {container}, which is running"),
            Reply::OnHost => {
                format!("the target {target} is this host, or a process, router or machine on it")
            }
            Reply::Allocation => {
                format!("the target {target} is an allocation's network, which waits for a task")
            }
        },
        Sign::Unchecked(reason) => reason.clone(),
    }
}

pub fn refusal(sign: &Sign, port: Port) -> Refusal {
    let why = format!("portleak why {port}");
    let (instead, command) = match sign {
        Sign::Unchecked(_) => ("See what portleak cannot see", "portleak doctor".to_owned()),
        Sign::Starting(_) => ("Wait until the start has ended", why),
        Sign::InitRuns(_) => ("Read the plan, and carry it out yourself", format!("portleak reclaim {port}")),
        _ => ("The verdict may be wrong, so see for yourself whether the port is in use", why),
    };
    let reason = match sign {
        Sign::Unchecked(_) => format!("signs of life cannot be looked for: {}", in_words(sign)),
        _ => format!("there is a sign of life: {}", in_words(sign)),
    };
    Refusal { reason, instead: instead.to_owned(), commands: vec![command], would_stop: None }
}

/// In place of a remedy that `reclaim` would refuse.
pub fn withheld(refusal: &Refusal, port: Port) -> Remedy {
    Remedy {
        summary: format!("Change nothing yet, because {}", refusal.reason),
        commands: vec![format!("portleak reclaim {port}")],
        by_hand: Vec::new(),
        reclaimable: false,
    }
}
