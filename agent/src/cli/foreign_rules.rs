//! Reads the rules that are no engine's for `why`, `ports` and `wait`. The agent pays nothing for them.

use crate::model::{Answer, BlindSpot, Detail, ForeignRule, Query, Reach, source};
use crate::report::foreign;
use crate::sources::nat;

pub fn add(answer: &mut Answer, query: &Query, counts_partial_rules: bool) {
    match (answer, query) {
        (Answer::Ports(ports), Query::Ports { patterns, detail }) => {
            let rules = read(&mut ports.blind_spots, counts_partial_rules).unwrap_or_default();
            foreign::add_to_ports(ports, &rules, patterns, *detail == Detail::Full);
        }
        (Answer::Why(story, notes), Query::Why { subject, .. }) => {
            match read(&mut story.blind_spots, counts_partial_rules) {
                Some(rules) => foreign::add_to_story(story, notes, &rules, subject),
                None => foreign::mark_unread(story, subject),
            }
        }
        _ => {}
    }
}

fn read(blind_spots: &mut Vec<BlindSpot>, counts_partial_rules: bool) -> Option<Vec<ForeignRule>> {
    let counts =
        |rule: &ForeignRule| counts_partial_rules || matches!(rule.reach, Reach::Everyone | Reach::Outsiders);
    match nat::foreign_rules() {
        Ok(rules) => return Some(rules.into_iter().filter(counts).collect()),
        Err(_) if blind_spots.iter().any(|spot| spot.source == source::NAT) => {}
        Err(problem) => {
            blind_spots.push(BlindSpot { source: source::NAT.to_owned(), reason: problem.to_string() })
        }
    }
    None
}
