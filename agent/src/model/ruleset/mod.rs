//! The rules of nf_tables and of legacy iptables, in one plain form.

mod entry;
mod family;
mod logic;
mod set;
mod table;

pub use self::entry::{Action, Clause, Dnat, Entry, Network, Other, Span, until_nul};
pub use self::family::Family;
pub use self::logic::{
    Bytes, Deed, Doubt, Effect, End, Field, Layer, Logic, Lookup, Rejection, Side, Test, Translation, Value,
    WayBack, bits,
};
pub use self::set::{Datum, Ipset, IpsetPart, Member, Set};
pub use self::table::{
    Backend, ChainKind, DNAT_PRIORITY, Element, Hook, IPTABLES_TABLE, Ruleset, Scope, Stage, Table, TableId,
};
