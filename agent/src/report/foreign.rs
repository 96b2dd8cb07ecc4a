//! Adds the rules that are no engine's to an answer. They are never leaks, and never reclaimed.

use crate::model::{
    ClaimNote, ClaimReport, ClaimType, Details, Explanation, ForeignRule, Owner, PortIndex, PortPattern,
    PortSet, Ports, Reach, State, Subject, Verdict, addresses_overlap, socket_covers,
};

/// So many rules are searched for one that takes someone's traffic.
const MAX_TOLD: usize = 64;

fn senders(rule: &ForeignRule) -> String {
    match (&rule.source, &rule.interface, rule.reach) {
        (.., Reach::HostOnly) => "this host's own traffic".to_owned(),
        (Some(source), Some(interface), _) => {
            format!("the traffic from {source} that arrives on {interface}")
        }
        (Some(source), ..) => format!("the traffic from {source}"),
        (_, Some(interface), _) => format!("the traffic that arrives on {interface}"),
        (.., Reach::SomeSenders) => "the traffic of some senders".to_owned(),
        (.., Reach::Everyone | Reach::Outsiders) => "the traffic of other hosts".to_owned(),
    }
}

fn claim(rule: &ForeignRule) -> ClaimReport {
    let (mapping, ports) = (rule.mapping, rule.mapping.ports());
    let target = Some(mapping.target).filter(|it| !it.ip().is_unspecified() && it.port() != 0);
    let to = match (target, mapping.target.port()) {
        (Some(_), _) => format!("to {}", mapping.target_in_words()),
        (None, 0) => "elsewhere".to_owned(),
        (None, port) => format!("to port {port} of this host"),
    };
    let comment = rule.comment.as_ref().map(|comment| format!(" ({comment})")).unwrap_or_default();
    ClaimReport {
        protocol: ports.protocol,
        port: ports.first,
        range: mapping.span(),
        is_one_entry: false,
        state: State::Healthy,
        broken: None,
        reason: None,
        r#type: ClaimType::Forward,
        address: mapping.host.ip(),
        target,
        owner: None,
        owner_died: None,
        holders: Vec::new(),
        listening: None,
        rule: Some(rule.place.clone()),
        foreign: true,
        evidence: format!(
            "a rule in {}{comment}, which is no engine's, sends {} {to}",
            rule.place,
            senders(rule)
        ),
        details: None,
    }
}

fn is_asked(rule: &ForeignRule, patterns: &[PortPattern]) -> bool {
    let (ports, address) = (rule.mapping.ports(), rule.mapping.host.ip());
    let is_on_it = |it: &PortPattern| it.one_address().is_none_or(|own| addresses_overlap(address, own));
    patterns.iter().any(|it| it.overlaps(ports) && is_on_it(it))
}

/// Without patterns, every port is asked for.
pub fn add_to_ports(ports: &mut Ports, rules: &[ForeignRule], patterns: &[PortPattern], with_details: bool) {
    let before = ports.ports.len();
    let report = |rule: &ForeignRule| {
        let details = with_details.then(Box::<Details>::default);
        ClaimReport { details, ..claim(rule) }
    };
    ports.ports.extend(rules.iter().filter(|it| patterns.is_empty() || is_asked(it, patterns)).map(report));
    if ports.ports.len() > before {
        ports.ports.sort_by_key(|claim| claim.ports().first_port());
    }
}

pub fn add_to_story(
    story: &mut Explanation,
    notes: &mut Vec<ClaimNote>,
    rules: &[ForeignRule],
    subject: &Subject,
) {
    let taken: PortIndex<&ClaimReport> = story.claims.iter().map(|claim| (claim.ports(), claim)).collect();
    let is_about = |rule: &&ForeignRule| match subject.patterns() {
        [] => taken.has_within(rule.mapping.ports(), |claim| is_behind(claim, rule)),
        patterns => is_asked(rule, patterns),
    };
    let rules = Vec::from_iter(rules.iter().filter(is_about));
    let Some(first) = rules.first() else { return };
    let loser = |rule: &ForeignRule| {
        let mut behind = story.claims.iter().filter(|claim| is_behind(claim, rule));
        let name = |claim: &ClaimReport| {
            let holder = || claim.holders.first().map(|it| format!("{} {}", it.comm, it.pid));
            claim
                .owner
                .as_ref()
                .filter(|_| claim.state == State::Healthy)
                .map(Owner::to_string)
                .or_else(holder)
        };
        Some(format!(
            "A rule in {} takes {} before it reaches {}.",
            rule.place,
            senders(rule),
            behind.find_map(name)?
        ))
    };
    let lost = rules.iter().take(MAX_TOLD).find_map(|rule| loser(rule));
    let ports = PortSet::from_iter(rules.iter().map(|rule| rule.mapping.ports()));
    story.summary = match (story.verdict, subject) {
        (Verdict::Free, Subject::Port(pattern)) => {
            format!("Port {pattern} is in use: {}. This is no leak.", claim(first).evidence)
        }
        (Verdict::Free, _) => {
            format!("Not all of the {subject} are free. Taken by rules that are no engine's: {ports}.")
        }
        _ if let Some(lost) = lost => format!("{} {lost}", story.summary),
        _ => format!("{} Also taken by rules that are no engine's: {ports}.", story.summary),
    };
    if story.verdict == Verdict::Free {
        story.verdict = Verdict::InUse;
    }
    let has_rival = Vec::from_iter(
        rules.iter().map(|rule| taken.has_within(rule.mapping.ports(), |it| is_behind(it, rule))),
    );
    let in_front: PortIndex<&ForeignRule> = rules.iter().map(|rule| (rule.mapping.ports(), *rule)).collect();
    let mut all = Vec::new();
    for (claim, mut note) in story.claims.drain(..).zip(notes.drain(..)) {
        note.gets_traffic_first &= !in_front.has_within(claim.ports(), |rule| is_behind(&claim, rule));
        all.push((1, claim, note));
    }
    for (rule, gets_traffic_first) in rules.into_iter().zip(has_rival) {
        let note =
            ClaimNote { gets_traffic_first, is_of_previous_run: false, evidence_names_all_holders: true };
        all.push((if rule.is_before_engines { 0 } else { 2 }, claim(rule), note));
    }
    let port_asked = |claim: &ClaimReport| if matches!(subject, Subject::Port(_)) { 0 } else { claim.port };
    all.sort_by_key(|(place, claim, _)| (port_asked(claim), claim.protocol, claim.r#type, *place));
    (story.claims, *notes) = all.into_iter().map(|(_, claim, note)| (claim, note)).unzip();
}

/// A port is not called free while a rule may take it.
pub fn mark_unread(story: &mut Explanation, subject: &Subject) {
    if story.verdict == Verdict::Free && !subject.patterns().is_empty() {
        story.verdict = Verdict::Unknown;
        story.blind = true;
        story.summary = format!("Nothing in sight takes {subject}, but not all is in sight.");
    }
}

/// Whether the rule takes packets that would otherwise come to this claim.
fn is_behind(claim: &ClaimReport, rule: &ForeignRule) -> bool {
    let address = rule.mapping.host.ip();
    claim.ports().overlaps(rule.mapping.ports())
        && match claim.r#type {
            ClaimType::Socket => socket_covers(claim.address, address),
            ClaimType::Forward => rule.is_before_engines && addresses_overlap(claim.address, address),
            _ => false,
        }
}
