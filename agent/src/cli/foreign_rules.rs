//! Reads the rules that are no engine's for `why`, `ports` and `wait`. The agent pays nothing for them.

use crate::model::{Answer, BlindSpot, Detail, ForeignRule, Problem, Query, Reach, source};
use crate::report::foreign;
use crate::sources::nat;

/// They are read when first needed, and kept until [`Self::forget`].
#[derive(Default)]
pub struct ForeignRules {
    /// Leaves out those that take only some senders' traffic.
    pub skips_partial_rules: bool,
    known: Option<Result<Vec<ForeignRule>, Problem>>,
}

impl ForeignRules {
    pub fn forget(&mut self) {
        self.known = None;
    }

    pub fn add_to(&mut self, answer: &mut Answer, query: &Query) {
        match (answer, query) {
            (Answer::Ports(ports), Query::Ports { patterns, detail }) => {
                let rules = self.read(&mut ports.blind_spots).unwrap_or_default();
                foreign::add_to_ports(ports, rules, patterns, *detail == Detail::Full);
            }
            (Answer::Why(story, notes), Query::Why { subject, .. }) => {
                match self.read(&mut story.blind_spots) {
                    Some(rules) => foreign::add_to_story(story, notes, rules, subject),
                    None => foreign::mark_unread(story, subject),
                }
            }
            _ => {}
        }
    }

    fn read(&mut self, blind_spots: &mut Vec<BlindSpot>) -> Option<&[ForeignRule]> {
        let counts = |rule: &ForeignRule| {
            !self.skips_partial_rules || matches!(rule.reach, Reach::Everyone | Reach::Outsiders)
        };
        match self.known.get_or_insert_with(|| Ok(nat::foreign_rules()?.into_iter().filter(counts).collect()))
        {
            Ok(rules) => return Some(rules),
            Err(_) if blind_spots.iter().any(|spot| spot.source == source::NAT) => {}
            Err(problem) => {
                blind_spots.push(BlindSpot { source: source::NAT.to_owned(), reason: problem.to_string() })
            }
        }
        None
    }
}
