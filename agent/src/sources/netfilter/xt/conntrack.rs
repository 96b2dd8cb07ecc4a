//! The matches that ask conntrack.

use super::matches::ports;
use super::{Extension, Options, flag_names};
use crate::model::ruleset::{Bytes, Doubt, End, Family, Field, Network, Span, Test, Value, bits};

const STATE: u16 = 1 << 0;
const PROTOCOL: u16 = 1 << 1;
const STATUS: u16 = 1 << 6;
const EXPIRES: u16 = 1 << 7;
const DIRECTION: u16 = 1 << 12;
const STATES: [&str; 9] = ["INVALID", "ESTABLISHED", "RELATED", "NEW", "", "", "SNAT", "DNAT", "UNTRACKED"];
/// In the order of their flags and of their places in the payload.
const ENDS: [(&str, bool, End); 4] = [
    ("origsrc", false, End::Source),
    ("origdst", false, End::Destination),
    ("replsrc", true, End::Source),
    ("repldst", true, End::Destination),
];

impl Extension<'_> {
    pub(super) fn state(&self) -> Option<Options> {
        let states = self.u32(0)?;
        let names = flag_names(states & 0xf | (states & bits::STATE_UNTRACKED) << 2, &STATES);
        Some(Options::of(false, &format!("--state {names}"), Test::has_any_of(Field::State, states)))
    }

    /// `xt_conntrack_mtinfo3`
    pub(super) fn conntrack(&self, family: Option<Family>) -> Option<Options> {
        let flags = self.u16(146)?;
        let inversions = self.u16(148)?;
        let mut rest = self.connection(family, flags, inversions)?;
        if flags & STATE == 0 {
            rest.tests.push(Test::has_any_of(Field::State, !(bits::STATE_INVALID | bits::STATE_UNTRACKED)));
            return Some(rest);
        }
        let states = u32::from(self.u16(150)?);
        let negated = inversions & STATE != 0;
        // SNAT and DNAT count as states here.
        let is_in_state = Test::Any(vec![
            Test::has_any_of(Field::State, states & 0xf | (states >> 2) & bits::STATE_UNTRACKED),
            Test::has_any_of(Field::Status, (states >> 2) & (bits::STATUS_SNAT | bits::STATUS_DNAT)),
        ]);
        let words = format!("--ctstate {}", flag_names(states, &STATES));
        let mut options = Options::of(negated, &words, is_in_state.inverted_if(negated));
        if !rest.tests.is_empty() {
            // Of a packet that has no connection, only the state is tested.
            let has_none = Test::has_any_of(Field::State, bits::STATE_INVALID | bits::STATE_UNTRACKED);
            options.tests.push(Test::Any(vec![has_none, Test::All(rest.tests)]));
            options.words += &rest.words;
        }
        Some(options)
    }

    fn connection(&self, family: Option<Family>, flags: u16, inversions: u16) -> Option<Options> {
        let mut options = Options::default();
        let option = |flag: u16| (flags & flag != 0).then_some(inversions & flag != 0);
        if let Some(negated) = option(PROTOCOL) {
            let protocol = u8::try_from(self.u16(136)?).ok()?;
            let test = Test::equals(Value::Field(Field::ConnectionProtocol), Bytes::of(&[protocol]), negated);
            options.add(negated, &format!("--ctproto {protocol}"), test);
        }
        for (slot, (name, is_reply, end)) in ENDS.into_iter().enumerate() {
            if let Some(negated) = option(4 << slot) {
                let address = self.address(32 * slot, family)?;
                let mask = self.address(32 * slot + 16, family)?;
                let value = Value::masked(Field::ConnectionAddress { is_reply, end }, Bytes::address(mask));
                let number = Bytes::address(address).number & Bytes::address(mask).number;
                let test = Test::equals(value, Bytes { number, ..Bytes::address(mask) }, negated);
                let network =
                    Network::masked(address, mask).map_or(format!("{address}/{mask}"), |it| it.to_string());
                options.add(negated, &format!("--ct{name} {network}"), test);
            }
            if let Some(negated) = option(256 << slot) {
                let span = Span::new(self.u16(138 + 2 * slot)?, self.u16(154 + 2 * slot)?)?;
                let test = ports(Field::ConnectionPort { is_reply, end }, &[span], negated);
                options.add(negated, &format!("--ct{name}port {}", span.spell(':')), test);
            }
        }
        if let Some(negated) = option(STATUS) {
            let status = u32::from(self.u16(152)?);
            let names = flag_names(status, &["EXPECTED", "SEEN_REPLY", "ASSURED", "CONFIRMED"]);
            let test = Test::has_any_of(Field::Status, status).inverted_if(negated);
            options.add(negated, &format!("--ctstatus {names}"), test);
        }
        if let Some(negated) = option(EXPIRES) {
            options.add(negated, "--ctexpire ...", Test::Unsure(Doubt::Unread));
        }
        if let Some(is_reply) = option(DIRECTION) {
            let test = Test::equals(Value::Field(Field::Direction), Bytes::of(&[is_reply.into()]), false);
            options.add(false, if is_reply { "--ctdir REPLY" } else { "--ctdir ORIGINAL" }, test);
        }
        Some(options)
    }
}
