//! ipsets. Only those that a rule names are asked about, so that asking loads no module.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use rustix::net::netlink::NETFILTER;

use crate::model::ruleset::{Clause, Family, Ipset, IpsetPart, Logic, Network, Table, Test, until_nul};
use crate::model::stack::{IpsetKey, IpsetListing};
use crate::model::text;
use crate::sources::netlink::{ACK, DUMP, Netlink, array, attribute, attributes, put_attribute, put_nested};

const LIST: u16 = 0x0607;
const TEST: u16 = 0x060b;
const HEADER: u16 = 0x060c;
const GET_BY_INDEX: u16 = 0x060f;
const PROTOCOL_VERSION: (u16, u8) = (1, 7);
const NAME: u16 = 2;
const TYPE_NAME: u16 = 3;
const FAMILY: u16 = 5;
const DATA: u16 = 7;
const MEMBERS: u16 = 8;
const INDEX: u16 = 11;
const BIG_ENDIAN: u16 = 0x4000;
const ADDRESSES: [u16; 2] = [1, 20];
const PREFIXES: [u16; 2] = [3, 21];
const COMMON_PREFIX: u16 = 20;
const FLAGS: u16 = 8;
const IS_EXCEPTION: u32 = 1 << 2;
const PORT: u16 = 4;
const PROTOCOL: u16 = 7;
const LINK: u16 = 23;
const NOT_A_MEMBER: i32 = 4103;
const MAX_LISTED: usize = 250_000;

fn request() -> Vec<u8> {
    let mut request = vec![libc::AF_INET as u8, 0, 0, 0];
    put_attribute(&mut request, PROTOCOL_VERSION.0, &[PROTOCOL_VERSION.1]);
    request
}

fn naming(name: &str) -> Vec<u8> {
    let mut request = request();
    put_attribute(&mut request, NAME, &[name.as_bytes(), &[0]].concat());
    request
}

pub fn named_in(tables: &[Table]) -> io::Result<BTreeMap<u16, Ipset>> {
    let mut sets = BTreeMap::new();
    for clause in tables.iter().flat_map(|table| table.chains.values().flatten()).flat_map(|it| &it.clauses) {
        if let Clause::Other(other) = clause
            && let Logic::Test(Test::All(tests)) = &other.meaning
            && let [Test::Ipset { index, .. }] = tests[..]
            && !sets.contains_key(&index)
        {
            sets.insert(index, describe(index)?);
        }
    }
    Ok(sets)
}

fn describe(index: u16) -> io::Result<Ipset> {
    let mut netlink = Netlink::open(Some(NETFILTER))?;
    let mut ask = |kind: u16, request: &[u8]| {
        let mut fields = Vec::new();
        netlink.request(kind, 0, request, |_, reply| fields = reply.get(4..).unwrap_or_default().to_vec())?;
        io::Result::Ok(fields)
    };
    let word = |fields: &[u8], kind: u16| text::name(until_nul(attribute(fields, kind).unwrap_or_default()));
    let mut by_index = request();
    put_attribute(&mut by_index, INDEX | BIG_ENDIAN, &index.to_be_bytes());
    let name = word(&ask(GET_BY_INDEX, &by_index)?, NAME);
    let header = ask(HEADER, &naming(&name))?;
    let family = attribute(&header, FAMILY).and_then(|number| Family::from_number(*number.first()?));
    Ok(Ipset { name, family, parts: parts(&word(&header, TYPE_NAME)) })
}

/// From a type's name, such as `hash:ip,port`.
fn parts(kind: &str) -> Option<Vec<IpsetPart>> {
    let (method, parts) = kind.split_once(':')?;
    let part = |name: &str| match name {
        "ip" | "net" => Some(IpsetPart::Address),
        "port" if method == "bitmap" => Some(IpsetPart::Port),
        "port" => Some(IpsetPart::ProtocolAndPort),
        "iface" => Some(IpsetPart::Link),
        _ => None,
    };
    parts.split(',').map(part).collect()
}

/// `netlink` is a netfilter socket of the set's network namespace.
pub fn has(netlink: &mut Netlink, set: &Ipset, key: &IpsetKey) -> io::Result<bool> {
    let mut request = naming(&set.name);
    put_nested(&mut request, DATA, |data| {
        for (kind, address) in ADDRESSES.into_iter().zip(&key.addresses) {
            put_nested(data, kind, |field| match address {
                IpAddr::V4(address) => put_attribute(field, 1 | BIG_ENDIAN, &address.octets()),
                IpAddr::V6(address) => put_attribute(field, 2 | BIG_ENDIAN, &address.octets()),
            });
        }
        key.port.inspect(|port| put_attribute(data, PORT | BIG_ENDIAN, &port.to_be_bytes()));
        key.protocol.inspect(|protocol| put_attribute(data, PROTOCOL, &[*protocol]));
        key.link.as_ref().inspect(|link| put_attribute(data, LINK, &[link.as_bytes(), &[0]].concat()));
    });
    match netlink.request(TEST, ACK, &request, |_, _| {}) {
        Err(error) if error.raw_os_error() == Some(NOT_A_MEMBER) => Ok(false),
        result => result.map(|()| true),
    }
}

pub fn list(netlink: &mut Netlink, set: &Ipset) -> io::Result<IpsetListing> {
    let is_plain = set.parts.as_deref() == Some(&[IpsetPart::Address]);
    let mut listing = IpsetListing { is_plain, ..IpsetListing::default() };
    let mut common_prefix = None;
    let mut count = 0;
    netlink.request(LIST, DUMP, &naming(&set.name), |_, reply| {
        let fields = reply.get(4..).unwrap_or_default();
        let header = attribute(fields, DATA).unwrap_or_default();
        common_prefix = common_prefix.or(attribute(header, COMMON_PREFIX).and_then(|it| it.first().copied()));
        for (_, member) in attributes(attribute(fields, MEMBERS).unwrap_or_default()) {
            count += 1;
            if count <= MAX_LISTED {
                add_member(&mut listing, member, common_prefix);
            }
        }
    })?;
    if count > MAX_LISTED { Err(io::ErrorKind::QuotaExceeded.into()) } else { Ok(listing) }
}

fn add_member(listing: &mut IpsetListing, member: &[u8], common_prefix: Option<u8>) {
    let network = |(address, prefix): (u16, u16)| {
        let (kind, bytes) = attributes(attribute(member, address)?).next()?;
        let family = if kind == 1 { Family::V4 } else { Family::V6 };
        let prefix = attribute(member, prefix).and_then(|it| it.first().copied()).or(common_prefix);
        let whole = 8 * family.address_bytes() as u8;
        Some(Network { address: family.address(bytes)?, prefix: prefix.unwrap_or(whole).min(whole) })
    };
    listing.networks.extend(ADDRESSES.into_iter().zip(PREFIXES).filter_map(network));
    listing.ports.extend(attribute(member, PORT).and_then(|it| array(it, 0)).map(u16::from_be_bytes));
    let flags = attribute(member, FLAGS).and_then(|it| array(it, 0)).map_or(0, u32::from_be_bytes);
    listing.is_plain &= flags & IS_EXCEPTION == 0;
}
