//! Addresses, and ports as people write them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{ClaimType, Port, PortRange, Protocol};

/// Whether two host addresses name the same thing. Engines write "every address" in either family.
pub fn same_host_address(a: IpAddr, b: IpAddr) -> bool {
    a.to_canonical() == b.to_canonical() || (a.is_unspecified() && b.is_unspecified())
}

/// Whether some packet could be meant for both addresses, leaving dual-stack sockets aside.
pub fn addresses_overlap(a: IpAddr, b: IpAddr) -> bool {
    let (a, b) = (a.to_canonical(), b.to_canonical());
    a.is_ipv4() == b.is_ipv4() && (a == b || a.is_unspecified() || b.is_unspecified())
}

/// Whether a socket bound to `bound` may take `other`'s traffic. One on `::` can serve IPv4 too.
pub fn socket_covers(bound: IpAddr, other: IpAddr) -> bool {
    addresses_overlap(bound, other) || (bound.is_ipv6() && bound.is_unspecified())
}

/// A port as people write it: `80`, `:80`, `53/udp`, `0.0.0.0:80`, `[::]:80`, `9000-9010/udp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortPattern {
    pub number: u16,
    /// The same as `number`, unless it is a range.
    pub last: u16,
    pub protocol: Option<Protocol>,
    pub address: Option<IpAddr>,
}

impl PortPattern {
    pub fn ranges(self) -> impl Iterator<Item = PortRange> {
        let protocols =
            Protocol::ALL.into_iter().filter(move |it| self.protocol.is_none_or(|own| own == *it));
        protocols.map(move |protocol| PortRange::new(protocol, self.number, self.last))
    }

    pub fn ports(self) -> impl Iterator<Item = Port> {
        self.ranges().flat_map(PortRange::each)
    }

    pub fn overlaps(self, ports: PortRange) -> bool {
        self.ranges().any(|own| own.overlaps(ports))
    }

    /// Whether something that takes `ports` on `address` is in the way of this.
    pub fn is_taken_by(self, ports: PortRange, address: IpAddr) -> bool {
        self.overlaps(ports) && self.one_address().is_none_or(|own| socket_covers(address, own))
    }

    /// Whether a claim is in the way of this. What takes only IPv6 is not in that of an IPv4 address, not even of
    /// 0.0.0.0. `is_ipv6_only` is asked only of a socket on `::`.
    pub fn is_blocked_by(
        self,
        claim_type: ClaimType,
        ports: PortRange,
        address: IpAddr,
        is_ipv6_only: impl FnOnce() -> bool,
    ) -> bool {
        let address = address.to_canonical();
        let asks_for_ipv4 = self.address.is_some_and(|asked| asked.to_canonical().is_ipv4());
        let leaves_ipv4_alone = || match claim_type {
            ClaimType::Socket if address.is_unspecified() => is_ipv6_only(),
            other => other != ClaimType::Reservation,
        };
        self.is_taken_by(ports, address) && !(asks_for_ipv4 && address.is_ipv6() && leaves_ipv4_alone())
    }

    /// The one address that it is about. "Every address" narrows nothing.
    pub fn one_address(self) -> Option<IpAddr> {
        self.address.filter(|address| !address.is_unspecified())
    }
}

impl From<Port> for PortPattern {
    fn from(port: Port) -> Self {
        Self { number: port.number, last: port.number, protocol: Some(port.protocol), address: None }
    }
}

impl std::str::FromStr for PortPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let problem =
            |what: &str| format!("{what}; write a port like 80, 53/udp, 9000-9010, 0.0.0.0:80 or [::]:80");
        let (endpoint, protocol) = match text.trim().split_once('/') {
            Some((endpoint, name)) => (
                endpoint,
                Some(Protocol::from_name(name).ok_or_else(|| problem("the protocol is not tcp or udp"))?),
            ),
            None => (text.trim(), None),
        };
        let (host, number) = endpoint.rsplit_once(':').unwrap_or(("", endpoint));
        let (first, last) = number.split_once('-').unwrap_or((number, number));
        let [Some(number), Some(last)] = [first, last].map(|it| it.parse().ok().filter(|it: &u16| *it != 0))
        else {
            return Err(problem("the port is not a number from 1 to 65535"));
        };
        if last < number {
            return Err(problem("the range ends before it begins"));
        }
        let address = match host.trim_start_matches('[').trim_end_matches(']') {
            "" | "*" => None,
            name if name.eq_ignore_ascii_case("localhost") => Some(Ipv4Addr::LOCALHOST.into()),
            host => {
                Some(host.parse().map_err(|_| problem("what comes before the colon is not an IP address"))?)
            }
        };
        Ok(Self { number, last, protocol, address })
    }
}

impl fmt::Display for PortPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => write!(f, "{}", SocketAddr::new(address, self.number))?,
            None => write!(f, "{}", self.number)?,
        }
        if self.last > self.number {
            write!(f, "-{}", self.last)?;
        }
        self.protocol.map_or(Ok(()), |protocol| write!(f, "/{protocol}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_read_as_people_write_them() {
        let read = |text: &str| text.parse::<PortPattern>().map(|pattern| pattern.to_string());
        for (text, meaning) in [
            ("80", "80"),
            (":80", "80"),
            ("*:80", "80"),
            ("53/UDP", "53/udp"),
            ("0.0.0.0:80", "0.0.0.0:80"),
            ("[::]:80/tcp", "[::]:80/tcp"),
            (":::80", "[::]:80"),
            ("127.0.0.1:9000-9010/udp", "127.0.0.1:9000-9010/udp"),
            ("80-80", "80"),
        ] {
            assert_eq!(read(text).as_deref(), Ok(meaning));
        }
        for text in ["", "0", "65536", "80/sctp", "web:80", "-1", "90-80", "80-"] {
            assert!(read(text).unwrap_err().contains("write a port like"), "{text}");
        }
    }
}
