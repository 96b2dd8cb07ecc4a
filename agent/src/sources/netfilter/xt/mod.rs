//! iptables' extensions. Their payloads are the same in a legacy table and in nf_tables, and are laid out as
//! in `linux/netfilter/xt_*.h`.

mod conntrack;
mod matches;
mod targets;

use crate::model::ruleset::{Action, Clause, Deed, Doubt, Entry, Family, Logic, Other, Test};
use crate::model::text;
use crate::sources::netlink::array;

const TRACKING_MATCHES: [&str; 7] =
    ["conntrack", "state", "connmark", "connlimit", "connbytes", "connlabel", "helper"];
const TRACKING_TARGETS: [&str; 7] =
    ["DNAT", "SNAT", "REDIRECT", "MASQUERADE", "NETMAP", "CONNMARK", "SYNPROXY"];

pub struct Extension<'a> {
    pub name: &'a [u8],
    pub revision: u32,
    pub payload: &'a [u8],
}

/// A match's options in iptables' words, and the tests that they stand for.
#[derive(Default)]
struct Options {
    words: String,
    tests: Vec<Test>,
}

impl Options {
    fn add(&mut self, negated: bool, words: &str, test: Test) {
        self.words.extend([if negated { " ! " } else { " " }, words]);
        self.tests.push(test);
    }

    fn of(negated: bool, words: &str, test: Test) -> Self {
        let mut options = Self::default();
        options.add(negated, words, test);
        options
    }

    /// For a match whose options are not read.
    fn elided(test: Test) -> Self {
        Self::of(false, "...", test)
    }
}

impl Extension<'_> {
    pub fn add_match(&self, entry: &mut Entry, family: Option<Family>) {
        let name = text::name(self.name);
        entry.uses_conntrack |= TRACKING_MATCHES.contains(&&*name);
        let other = || {
            let options =
                self.options(family).unwrap_or_else(|| Options::elided(Test::Unsure(Doubt::Unread)));
            let words = ["-m ", &name, &options.words].concat();
            Clause::Other(Other::extension(&name, Some(words), Logic::Test(Test::All(options.tests))))
        };
        entry.clauses.push(self.engines_clause().unwrap_or_else(other));
    }

    pub fn add_target(&self, entry: &mut Entry, family: Option<Family>) {
        let name = text::name(self.name);
        entry.uses_conntrack |= TRACKING_TARGETS.contains(&&*name);
        entry.by_iptables = true;
        if self.target(&name, entry, family).is_none() {
            entry.action =
                Action::Other(Other::extension(&name, Some(format!("-j {name} ...")), Deed::Unknown));
        }
    }

    fn u8(&self, offset: usize) -> Option<u8> {
        self.payload.get(offset).copied()
    }

    fn u16(&self, offset: usize) -> Option<u16> {
        array(self.payload, offset).map(u16::from_ne_bytes)
    }

    fn u32(&self, offset: usize) -> Option<u32> {
        array(self.payload, offset).map(u32::from_ne_bytes)
    }

    fn address(&self, offset: usize, family: Option<Family>) -> Option<std::net::IpAddr> {
        family?.address(self.payload.get(offset..)?)
    }
}

/// The names of the bits that are set, joined by commas. `names` starts at the lowest bit.
fn flag_names(flags: u32, names: &[&str]) -> String {
    let set = names.iter().enumerate().filter(|(bit, name)| flags & (1 << bit) != 0 && !name.is_empty());
    let set = Vec::from_iter(set.map(|(_, name)| *name));
    if set.is_empty() { "NONE".to_owned() } else { set.join(",") }
}
