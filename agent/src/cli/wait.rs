//! `portleak wait`

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::args::{Format, Wait};
use super::compose::Project;
use super::ledger_client::LedgerClient;
use super::screen::{self, Screen, Tone};
use super::{Exit, paths, served, why};
use crate::daemon::answers::mismatch;
use crate::model::{
    Answer, Breakage, ClaimNote, ClaimReport, ClaimType, ContainerId, Detail, Explanation, Query, Resident,
    State, Subject, text,
};
use crate::report::claim_types::held_by;
use crate::report::path::ON_HOST;
use crate::report::show;
use crate::settings::Settings;
use crate::sources::servers;

const SHORTEST_REST: Duration = Duration::from_millis(50);
const LONGEST_REST: Duration = Duration::from_secs(1);
/// A look that is incomplete once need not be so again.
const BLIND_LOOKS: u32 = 3;

enum Finding {
    Ready,
    /// With what it is for, in a few words.
    Waiting(String),
    Blind,
}

pub fn run(settings: &Settings, args: Wait) -> Result<Exit> {
    let began = Instant::now();
    let project = args.compose.as_deref().map(Project::read).transpose()?;
    let of_project = project.as_ref().map(Project::ports).transpose()?.unwrap_or_default();
    let ports = [args.ports, of_project].concat();
    ensure!(!ports.is_empty(), "the Compose project publishes no port, so there is nothing to wait for");
    let subject = Subject::of_ports(ports);
    let mut client = LedgerClient::inside(settings, args.inside.inside.as_deref())?.without_grace();
    // A server may still get the traffic that such a rule leaves.
    client.foreign_rules.skips_partial_rules = args.listening;
    let (mut shown, mut blind_looks) = (String::new(), 0);
    loop {
        let (asked, is_last) = (Instant::now(), began.elapsed() >= args.timeout);
        client.foreign_rules.forget();
        // Only the whole story has the engines' records and the connections, and it costs more.
        let query = Query::Ports { patterns: subject.patterns().to_vec(), detail: Detail::Brief };
        let Answer::Ports(listed) = client.ask(&query)? else { return Err(mismatch()) };
        let own = own_containers(&mut client, project.as_ref(), &args.except)?;
        let is_in_the_kernel = |claim: &&ClaimReport| {
            claim.r#type != ClaimType::Reservation && is_in_the_way(claim, &subject, &own)
        };
        let obstacle = match args.listening {
            true => served::unclaimed(&subject, &listed.ports),
            false => listed.ports.iter().find(is_in_the_kernel).map(taken),
        };
        let awaited = match obstacle.filter(|_| !is_last && listed.blind_spots.is_empty()) {
            Some(awaited) => awaited,
            None => {
                let (mut story, notes) = why::ask(&mut client, &subject)?;
                let finding = if args.listening {
                    served(&mut client, &subject, &story)
                } else {
                    free(&subject, &story, &own)
                };
                blind_looks = if matches!(finding, Finding::Blind) { blind_looks + 1 } else { 0 };
                match finding {
                    Finding::Waiting(awaited) if !is_last => awaited,
                    Finding::Blind if !is_last && blind_looks < BLIND_LOOKS => {
                        "a look that sees everything".to_owned()
                    }
                    finding => {
                        if args.listening
                            && matches!(finding, Finding::Waiting(_))
                            && !client.sees_only_sockets
                        {
                            // The answer stands without its explanation.
                            let _ = paths::add_to_story(&mut client, &mut story, &subject, Some(ON_HOST));
                        }
                        return finish(
                            finding,
                            (&subject, args.listening),
                            (&story, &notes),
                            args.common.output,
                        );
                    }
                }
            }
        };
        if io::stderr().is_terminal() && awaited != shown {
            screen::remark(&format!("Waiting for {awaited}"));
            shown = awaited;
        }
        let rest = (2 * asked.elapsed()).clamp(SHORTEST_REST, LONGEST_REST);
        std::thread::sleep(rest.min(args.timeout.saturating_sub(began.elapsed())));
    }
}

/// The live containers that the deploy will replace, and whose ports it can therefore have.
fn own_containers(
    client: &mut LedgerClient,
    project: Option<&Project>,
    names: &[String],
) -> Result<Vec<ContainerId>> {
    if (project.is_none() && names.is_empty()) || client.sees_only_sockets {
        return Ok(Vec::new());
    }
    let is_own = |it: &Resident| {
        let is_named =
            |name: &String| it.owner.answers_to(name) || text::matches_pattern(name, &it.owner.label());
        names.iter().any(is_named)
            || project.zip(it.compose.as_ref()).is_some_and(|(asked, own)| asked.name == *own.project)
    };
    Ok(client.surroundings(Vec::new())?.residents.into_iter().filter(is_own).map(|it| it.owner.id).collect())
}

/// A flow that nobody sends on takes nobody's traffic. What an earlier run of an own container has left is in the way.
fn is_in_the_way(claim: &ClaimReport, subject: &Subject, own: &[ContainerId]) -> bool {
    let is_alive = claim.state == State::Healthy && claim.owner_died.is_none();
    if is_alive && claim.owner.as_ref().is_some_and(|owner| own.contains(&owner.id)) {
        return false;
    }
    let ports = claim.ports();
    // Only for a socket that takes traffic does the kernel tell.
    let is_ipv6_only =
        || claim.listening != Some(false) && servers::takes_ipv4(ports.first_port()) == Some(false);
    (claim.r#type != ClaimType::Conntrack || claim.state == State::Leaked)
        && subject
            .patterns()
            .iter()
            .any(|it| it.is_blocked_by(claim.r#type, ports, claim.address, is_ipv6_only))
}

fn taken(claim: &ClaimReport) -> String {
    let of = claim.owner.as_ref().map(|owner| format!(", for {owner}")).unwrap_or_default();
    format!("{} ({}): {}{of}", claim.ports(), claim.state.name(), held_by(claim))
}

fn free(subject: &Subject, story: &Explanation, own: &[ContainerId]) -> Finding {
    let connection = story.connections.iter().find(|connection| connection.reusable != Some(true));
    let broken = story.broken.iter().find(|broken| !own.contains(&broken.owner.id));
    match (story.claims.iter().find(|claim| is_in_the_way(claim, subject, own)), connection, broken) {
        _ if let Some(address) = story.missing_addresses.first() => {
            Finding::Waiting(format!("the address {address}, which this host does not have"))
        }
        (Some(claim), ..) => Finding::Waiting(taken(claim)),
        (_, Some(it), _) => Finding::Waiting(format!(
            "{}/{}: a connection with {} ({})",
            it.local.port(),
            it.protocol,
            it.peer,
            it.state
        )),
        (.., Some(broken)) => Finding::Waiting(format!("{}: published by {}", broken.ports(), broken.owner)),
        _ if story.blind => Finding::Blind,
        _ if story.engine_unheard => {
            Finding::Waiting("the engine, which does not answer and may still refuse the port".to_owned())
        }
        _ => Finding::Ready,
    }
}

fn served(client: &mut LedgerClient, subject: &Subject, story: &Explanation) -> Finding {
    let is_cut_off =
        |claim: &&ClaimReport| claim.state != State::Healthy && claim.r#type == ClaimType::Forward;
    let lost = story.broken.iter().find(|broken| broken.kind == Breakage::LostForward);
    let awaited = (story.claims.first().filter(is_cut_off).map(taken))
        .or(lost.map(|broken| format!("{}: traffic does not reach {}", broken.ports(), broken.owner)))
        .or_else(|| served::unserved(client, subject, story));
    match awaited {
        Some(_) if story.blind && !(client.sees_only_sockets && story.claims.is_empty()) => Finding::Blind,
        Some(awaited) => Finding::Waiting(awaited),
        None => Finding::Ready,
    }
}

fn finish(
    finding: Finding,
    (subject, listening): (&Subject, bool),
    (story, notes): (&Explanation, &[ClaimNote]),
    format: Format,
) -> Result<Exit> {
    let tell = |screen: &mut Screen, story: &Explanation| match &finding {
        Finding::Ready => screen.paragraph(
            Tone::Good,
            &format!(
                "Ready: {subject} {}.",
                match () {
                    _ if listening => "served",
                    _ if story.claims.iter().any(|claim| claim.state == State::Healthy) =>
                        "free, or taken by the containers that may have them",
                    _ => "free",
                }
            ),
        ),
        Finding::Waiting(awaited) => {
            screen.paragraph(Tone::Bad, &format!("Gave up waiting for {awaited}"));
            screen.blank();
            show::why::show(screen, story, notes);
        }
        Finding::Blind => show::why::show(screen, story, notes),
    };
    screen::print_as(format, story, tell)?;
    Ok(match finding {
        Finding::Ready => Exit::Fine,
        Finding::Waiting(_) => Exit::Trouble,
        Finding::Blind => Exit::Blind,
    })
}
