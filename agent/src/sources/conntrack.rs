//! UDP flows that a DNAT rule has pinned to a target, and those that have passed a rule by.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, ensure};
use foldhash::HashSet;
use rustix::net::netlink::NETFILTER;

use super::netlink::{self, Netlink, attribute, attributes, put_attribute, put_nested};
use super::routing::Routing;
use crate::model::{Flows, Mapping, PortIndex, PortRange, PortSet, Problem, Protocol};
use crate::sources::host;

/// Entries are only counted, so this is all the memory that a look takes.
const MAX_MAPPINGS: usize = 65_536;
/// It exists once conntrack is loaded, and counts this network namespace's entries.
const COUNT: &str = "/proc/sys/net/netfilter/nf_conntrack_count";

const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const STATUS: u16 = 3;
const TIMEOUT: u16 = 7;
const REPLY_COUNTERS: u16 = 10;
const COUNTED_PACKETS: u16 = 1;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const STATUS_MASK: u16 = 26;
const TUPLE_ADDRESSES: u16 = 1;
const TUPLE_PROTOCOL: u16 = 2;
const TUPLE_ZONE: u16 = 3;
const PROTOCOL_NUMBER: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;
const FILTER_ORIGINAL: u16 = 1;
const BY_PROTOCOL: u32 = 1 << 3;
const BY_DESTINATION_PORT: u32 = 1 << 5;
const STATUS_SEEN_REPLY: u32 = 1 << 1;
const STATUS_DNAT: u32 = 1 << 5;

/// Which entries a dump is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Wanted {
    Translated,
    /// Their mapping leads to where they were sent.
    Untranslated,
}

/// The translated flows to these host ports, in both families.
pub fn udp_flows(ports: &PortSet) -> anyhow::Result<Vec<Flows>> {
    tally(Wanted::Translated, ports, &[libc::AF_INET, libc::AF_INET6], |_| true)
}

/// The flows to these ports of the host's own addresses that no rule has translated. `counts` gets each with its sender.
pub fn untranslated_flows(
    ports: &PortSet,
    family: i32,
    mut counts: impl FnMut(&Mapping, IpAddr) -> bool,
) -> anyhow::Result<Vec<Flows>> {
    if ports.is_empty() {
        return Ok(Vec::new());
    }
    let own = Routing::open().and_then(|mut routing| routing.own_addresses(family));
    let own: HashSet<IpAddr> = own.context("cannot list the host's addresses")?.into_iter().collect();
    tally(Wanted::Untranslated, ports, &[family], |Entry { mapping, sender, .. }| {
        (mapping.host.ip().is_loopback() || own.contains(&mapping.host.ip())) && counts(mapping, *sender)
    })
}

fn tally(
    wanted: Wanted,
    ports: &PortSet,
    families: &[i32],
    mut counts: impl FnMut(&Entry) -> bool,
) -> anyhow::Result<Vec<Flows>> {
    if ports.is_empty() || !in_use() {
        return Ok(Vec::new());
    }
    let mut tally = Tally::default();
    for family in families {
        dump(wanted, *family as u8, only_port(ports.ranges()), |entry, _| {
            if ports.covers(entry.mapping.first_port()) && counts(&entry) {
                tally.add(entry);
            }
        })
        .map_err(|error| explain("read", &error))?;
    }
    ensure!(!tally.overflowed, "UDP flows go to over {MAX_MAPPINGS} targets, which is the limit");
    Ok(tally.flows.into_values().collect())
}

/// Each dump walks the whole hash table, so several ports are cheaper to pick out here.
fn only_port(ranges: &[PortRange]) -> Option<u16> {
    match ranges {
        [ports] if !ports.has_several() => Some(ports.first),
        _ => None,
    }
}

/// The entries of these mappings that have had a reply, by target and id, each with the number of replies
/// where conntrack counts them.
pub fn replies(mappings: &[Mapping]) -> anyhow::Result<BTreeMap<(IpAddr, u32), u64>> {
    let mut found = BTreeMap::new();
    if mappings.is_empty() || !in_use() {
        return Ok(found);
    }
    let by_port: PortIndex<&Mapping> = mappings.iter().map(|mapping| (mapping.ports(), mapping)).collect();
    for family in [libc::AF_INET, libc::AF_INET6] {
        dump(Wanted::Translated, family as u8, None, |entry, fields| {
            let is_carried = by_port.on(entry.mapping.first_port()).any(|own| own.carries(&entry.mapping));
            if let Some((id, packets)) =
                replies_in(fields).filter(|_| is_carried && found.len() < MAX_MAPPINGS)
            {
                found.insert((entry.mapping.target.ip(), id), packets);
            }
        })
        .map_err(|error| explain("read", &error))?;
    }
    Ok(found)
}

fn replies_in(fields: &[u8]) -> Option<(u32, u64)> {
    let number = |kind: u16| attribute(fields, kind)?.try_into().ok().map(u32::from_be_bytes);
    let counted = || attribute(attribute(fields, REPLY_COUNTERS)?, COUNTED_PACKETS)?.try_into().ok();
    (number(STATUS)? & STATUS_SEEN_REPLY != 0)
        .then_some((number(ID)?, counted().map_or(0, u64::from_be_bytes)))
}

/// Deletes the entries that this mapping carries, and says how many there were.
pub fn delete(mapping: &Mapping) -> anyhow::Result<usize> {
    delete_all(Wanted::Translated, mapping)
}

pub fn delete_untranslated(host: SocketAddr) -> anyhow::Result<usize> {
    delete_all(Wanted::Untranslated, &Mapping::new(Protocol::Udp, host, host))
}

fn delete_all(wanted: Wanted, mapping: &Mapping) -> anyhow::Result<usize> {
    if !in_use() {
        return Ok(0);
    }
    let family = if mapping.host.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8;
    let attempt = || {
        // A second socket deletes while the first dumps, so no list of entries is kept.
        let mut deleter = Netlink::open(Some(NETFILTER))?;
        let (mut deleted, mut failure) = (0, None);
        dump(wanted, family, only_port(&[mapping.ports()]), |entry, fields| {
            if mapping.carries(&entry.mapping) && failure.is_none() {
                match deleter.request(DELETE, netlink::ACK, &deletion(family, fields), |_, _| {}) {
                    Ok(()) => deleted += 1,
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    Err(error) => failure = Some(error),
                }
            }
        })?;
        failure.map_or(Ok(deleted), Err)
    };
    attempt().map_err(|error| explain("delete from", &error))
}

/// Asking conntrack over netlink would load it.
fn in_use() -> bool {
    match host::read_text(COUNT) {
        Ok(count) => count.trim() != "0",
        Err(error) => error.kind() != ErrorKind::NotFound,
    }
}

fn explain(verb: &str, error: &io::Error) -> anyhow::Error {
    let fix = match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => Some("run portleak as root, with CAP_NET_ADMIN"),
        Some(libc::EINVAL | libc::EPROTONOSUPPORT) => Some("load the nf_conntrack_netlink module"),
        _ => None,
    };
    Problem {
        fix: fix.map(str::to_owned),
        ..Problem::without_fix(format!("cannot {verb} conntrack: {error}"))
    }
    .into()
}

/// The kernel filters by protocol and port from 5.8 on and by status from 5.15 on, and ignores
/// what it does not know. So each entry is checked here too.
fn dump(
    wanted: Wanted,
    family: u8,
    port: Option<u16>,
    mut visit: impl FnMut(Entry, &[u8]),
) -> io::Result<()> {
    let mut request = vec![family, 0, 0, 0];
    put_nested(&mut request, ORIGINAL, |tuple| {
        put_nested(tuple, TUPLE_PROTOCOL, |protocol| {
            put_attribute(protocol, PROTOCOL_NUMBER, &[Protocol::Udp.number()]);
            if let Some(port) = port {
                put_attribute(protocol, DESTINATION_PORT, &port.to_be_bytes());
            }
        });
    });
    let by = BY_PROTOCOL | port.map_or(0, |_| BY_DESTINATION_PORT);
    put_nested(&mut request, FILTER, |filter| put_attribute(filter, FILTER_ORIGINAL, &by.to_ne_bytes()));
    let status = if wanted == Wanted::Translated { STATUS_DNAT } else { 0 };
    put_attribute(&mut request, STATUS, &status.to_be_bytes());
    put_attribute(&mut request, STATUS_MASK, &STATUS_DNAT.to_be_bytes());
    Netlink::open(Some(NETFILTER))?.request(GET, netlink::DUMP, &request, |_, reply| {
        let fields = reply.get(4..).unwrap_or_default();
        if let Some(entry) = Entry::parse(wanted, fields) {
            visit(entry, fields);
        }
    })
}

/// Only for fields that `Entry::parse` accepts, since a request with no tuple empties the table.
/// The id keeps it from a newer entry with the same tuple.
fn deletion(family: u8, fields: &[u8]) -> Vec<u8> {
    let mut request = vec![family, 0, 0, 0];
    for (kind, value) in attributes(fields) {
        match kind {
            ORIGINAL => put_nested(&mut request, kind, |tuple| tuple.extend_from_slice(value)),
            ID | ZONE => put_attribute(&mut request, kind, value),
            _ => {}
        }
    }
    request
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Entry {
    mapping: Mapping,
    sender: IpAddr,
    seconds_left: u32,
}

impl Entry {
    /// `None` unless it is UDP, and of the wanted sort.
    fn parse(wanted: Wanted, fields: &[u8]) -> Option<Self> {
        let number = |kind: u16| attribute(fields, kind)?.try_into().ok().map(u32::from_be_bytes);
        let original = attribute(fields, ORIGINAL)?;
        let host = udp_end(original, DESTINATION_PORT)?;
        let target = udp_end(attribute(fields, REPLY)?, SOURCE_PORT)?;
        // A zone belongs to Open vSwitch or the like, whose packets never meet the host's rules.
        let has_zone = attribute(fields, ZONE).or(attribute(original, TUPLE_ZONE)).is_some();
        let is_wanted = match number(STATUS)? & STATUS_DNAT {
            0 => wanted == Wanted::Untranslated && host == target && !has_zone,
            _ => wanted == Wanted::Translated,
        };
        is_wanted.then_some(())?;
        let mapping = Mapping::new(Protocol::Udp, host, target);
        Some(Self {
            mapping,
            sender: udp_end(original, SOURCE_PORT)?.ip(),
            seconds_left: number(TIMEOUT).unwrap_or(0),
        })
    }
}

/// The end of a tuple that has this port.
fn udp_end(tuple: &[u8], port_kind: u16) -> Option<SocketAddr> {
    let (addresses, protocol) = (attribute(tuple, TUPLE_ADDRESSES)?, attribute(tuple, TUPLE_PROTOCOL)?);
    (attribute(protocol, PROTOCOL_NUMBER)? == [Protocol::Udp.number()]).then_some(())?;
    let (v4_kind, v6_kind) = if port_kind == SOURCE_PORT { (1, 3) } else { (2, 4) };
    let address = match attribute(addresses, v4_kind) {
        Some(octets) => IpAddr::from(<[u8; 4]>::try_from(octets).ok()?),
        None => IpAddr::from(<[u8; 16]>::try_from(attribute(addresses, v6_kind)?).ok()?),
    };
    Some(SocketAddr::new(address, u16::from_be_bytes(attribute(protocol, port_kind)?.try_into().ok()?)))
}

#[derive(Default)]
struct Tally {
    flows: BTreeMap<Mapping, Flows>,
    overflowed: bool,
}

impl Tally {
    fn add(&mut self, Entry { mapping, seconds_left, .. }: Entry) {
        if self.flows.len() == MAX_MAPPINGS && !self.flows.contains_key(&mapping) {
            self.overflowed = true;
            return;
        }
        let flows = self.flows.entry(mapping).or_insert(Flows { mapping, entries: 0, seconds_left });
        flows.entries = flows.entries.saturating_add(1);
        flows.seconds_left = flows.seconds_left.max(seconds_left);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn put_tuple(fields: &mut Vec<u8>, kind: u16, protocol: u8, ends: [&str; 2]) {
        let ends: [SocketAddr; 2] = ends.map(|end| end.parse().unwrap());
        put_nested(fields, kind, |tuple| {
            put_nested(tuple, TUPLE_ADDRESSES, |addresses| {
                for (end, kind) in ends.iter().zip(1..) {
                    match end.ip() {
                        IpAddr::V4(address) => put_attribute(addresses, kind, &address.octets()),
                        IpAddr::V6(address) => put_attribute(addresses, kind + 2, &address.octets()),
                    }
                }
            });
            put_nested(tuple, TUPLE_PROTOCOL, |ports| {
                put_attribute(ports, PROTOCOL_NUMBER, &[protocol]);
                put_attribute(ports, SOURCE_PORT, &ends[0].port().to_be_bytes());
                put_attribute(ports, DESTINATION_PORT, &ends[1].port().to_be_bytes());
            });
        });
    }

    fn fields(protocol: u8, status: u32, [client, host, target]: [&str; 3], seconds: u32) -> Vec<u8> {
        let mut fields = Vec::new();
        put_tuple(&mut fields, ORIGINAL, protocol, [client, host]);
        put_tuple(&mut fields, REPLY, protocol, [target, client]);
        put_attribute(&mut fields, STATUS, &status.to_be_bytes());
        put_attribute(&mut fields, TIMEOUT, &seconds.to_be_bytes());
        put_attribute(&mut fields, ID, &[1, 2, 3, 4]);
        fields
    }

    const V4: [&str; 3] = ["192.0.2.9:4000", "192.0.2.1:8125", "10.88.0.2:125"];
    const V6: [&str; 3] = ["[2001:db8::9]:4000", "[2001:db8::1]:8125", "[fd00::2]:125"];

    #[test]
    fn entries_are_grouped_by_mapping() {
        let mut tally = Tally::default();
        for (ends, seconds) in [(V4, 20), (["192.0.2.8:1", V4[1], V4[2]], 29), (V6, 5), (V4, 3)] {
            tally.add(Entry::parse(Wanted::Translated, &fields(17, STATUS_DNAT | 8, ends, seconds)).unwrap());
        }
        let describe =
            |f: &Flows| format!("{} {} {} {}", f.mapping.host, f.mapping.target, f.entries, f.seconds_left);
        let flows: Vec<_> = tally.flows.values().map(describe).collect();
        assert_eq!(flows, ["192.0.2.1:8125 10.88.0.2:125 3 29", "[2001:db8::1]:8125 [fd00::2]:125 1 5"]);
    }

    #[test]
    fn tcp_and_untranslated_entries_are_left_out() {
        assert_eq!(Entry::parse(Wanted::Translated, &fields(6, STATUS_DNAT, V4, 1)), None);
        assert_eq!(Entry::parse(Wanted::Translated, &fields(17, 8, V4, 1)), None);
    }

    #[test]
    fn an_untranslated_entry_is_one_that_ends_where_it_was_sent() {
        let mut plain = fields(17, 8, [V4[0], V4[1], V4[1]], 1);
        assert!(Entry::parse(Wanted::Untranslated, &plain).is_some());
        assert_eq!(Entry::parse(Wanted::Untranslated, &fields(17, 8, V4, 1)), None);
        assert_eq!(
            Entry::parse(Wanted::Untranslated, &fields(17, STATUS_DNAT, [V4[0], V4[1], V4[1]], 1)),
            None
        );
        put_attribute(&mut plain, ZONE, &[0, 7]);
        assert_eq!(Entry::parse(Wanted::Untranslated, &plain), None);
    }

    #[test]
    fn the_tally_is_bounded() {
        let mut tally = Tally::default();
        let mut entry = Entry::parse(Wanted::Translated, &fields(17, STATUS_DNAT, V4, 1)).unwrap();
        for address in 0..=MAX_MAPPINGS as u32 {
            entry.mapping.target.set_ip(IpAddr::V4(address.into()));
            tally.add(entry);
        }
        assert!(tally.overflowed && tally.flows.len() == MAX_MAPPINGS);
    }

    proptest! {
        #![proptest_config(crate::tests::fuzz::config())]

        #[test]
        fn no_reply_leads_to_a_deletion_without_a_tuple(ends in prop::sample::select(vec![V4, V6]), damage: Vec<(prop::sample::Index, u8)>) {
            let mut fields = fields(17, STATUS_DNAT, ends, 1);
            for (index, byte) in damage.into_iter().take(3) {
                *index.get_mut(&mut fields) = byte;
            }
            if Entry::parse(Wanted::Translated, &fields).is_some() {
                let request = deletion(2, &fields);
                prop_assert_eq!(attribute(&request[4..], ORIGINAL), attribute(&fields, ORIGINAL));
            }
        }
    }
}
