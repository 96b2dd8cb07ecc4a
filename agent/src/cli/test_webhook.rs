//! `portleak test-webhook`

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::Exit;
use super::screen::{Screen, Tone};
use crate::daemon::sinks::sinks;
use crate::model::{
    Breakage, BrokenPort, Change, ClaimReport, ClaimType, Kind, Leak, Moment, Owner, Port, Protocol, Remedy,
    State, leak_id_on,
};
use crate::notify::alerts::announcer::Announcer;
use crate::notify::alerts::messages::Messenger;
use crate::notify::alerts::sink::Bulletin;
use crate::settings::Settings;
use crate::sources::clock;

const PREFIX: &str = "This is a test, and nothing is wrong. ";

pub fn run(settings: &Settings) -> Result<Exit> {
    let (mut sinks, mut seen) = (sinks(settings), BTreeSet::new());
    sinks.retain(|sink| seen.insert(sink.identity()));
    ensure!(!sinks.is_empty(), "no webhook is set; give --webhook URL, or put one in the config file");
    let (node, now) = (&settings.node_name, clock::moment());
    let (mut announcer, mut messenger) = (Announcer::default(), Messenger::new(node.clone(), &[], &[]));
    let bulletins = made_up(now).map(|change| {
        let (mut announcements, mut messages) = (
            announcer.announce(node, std::slice::from_ref(&change), now.time),
            messenger.messages(&[change]),
        );
        announcements.iter_mut().for_each(|it| (it.test, it.text) = (true, format!("{PREFIX}{}", it.text)));
        messages.iter_mut().for_each(|it| (it.is_harmful, it.text) = (false, format!("{PREFIX}{}", it.text)));
        Bulletin { announcements, chat: messages.clone(), messages }
    });
    let (mut screen, mut exit) = (Screen::for_stdout(), Exit::Fine);
    for sink in sinks {
        // The first two that it takes: the leak's, or else the broken port's.
        let bodies = bulletins.iter().flat_map(|bulletin| sink.bodies(bulletin)).take(2);
        let (tone, mark, result) = match bodies.into_iter().try_for_each(|body| sink.deliver(&body)) {
            Ok(()) => (Tone::Good, "ok", "it has taken a made-up alert, and its end".to_owned()),
            Err(failure) => {
                exit = Exit::Trouble;
                (Tone::Bad, "FAIL", failure.why)
            }
        };
        screen.hanging(&[(tone, mark, 6)], &format!("{}: {result}", sink.label()));
        screen.flush()?;
    }
    Ok(exit)
}

fn made_up(now: Moment) -> [Change; 4] {
    // The discard port.
    let port @ Port { number, protocol } = Port { number: 9, protocol: Protocol::Tcp };
    let owner = Owner { name: Some("portleak-test".into()), ..Owner::new("portleak-test".into(), None) };
    let remedy = Remedy {
        summary: "Nothing is to do".to_owned(),
        commands: Vec::new(),
        by_hand: Vec::new(),
        reclaimable: false,
    };
    let (since, evidence) = (now.timestamp(), "it is made up".to_owned());
    let claim = ClaimReport {
        protocol,
        port: number,
        range: None,
        is_one_entry: false,
        state: State::Leaked,
        broken: None,
        reason: None,
        r#type: ClaimType::Socket,
        address: [0; 4].into(),
        target: None,
        owner: Some(owner.clone()),
        owner_died: None,
        holders: Vec::new(),
        listening: Some(true),
        rule: None,
        foreign: false,
        evidence: evidence.clone(),
        details: None,
    };
    let leak = Box::new(Leak {
        id: leak_id_on(&format!("{:x}", now.unix_millis), port),
        kind: Kind::OrphanedProxy,
        protocol,
        port: number,
        range: None,
        is_one_entry: false,
        since,
        owner: Some(owner.clone()),
        owner_restarted: false,
        blocking: false,
        blocked: Vec::new(),
        misroutes_to: None,
        turned_away: 0,
        kept_down: Vec::new(),
        reclaims_at: None,
        claims: vec![claim],
        remedy: remedy.clone(),
    });
    let kind = Breakage::LostForward;
    let broken = Box::new(BrokenPort {
        kind,
        protocol,
        port: number,
        range: None,
        is_one_entry: false,
        owner,
        since,
        evidence,
        remedy,
    });
    [
        Change::LeakStarted(leak.clone()),
        Change::LeakEnded(leak),
        Change::PortBroke(broken.clone()),
        Change::PortRecovered(broken),
    ]
}
