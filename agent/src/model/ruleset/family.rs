//! IPv4 and IPv6, as netfilter numbers them.

use std::net::IpAddr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// NFPROTO_IPV4 and NFPROTO_IPV6, which equal AF_INET and AF_INET6.
    pub fn number(self) -> u8 {
        match self {
            Self::V4 => 2,
            Self::V6 => 10,
        }
    }

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|family| family.number() == number)
    }

    pub fn ether_type(self) -> u16 {
        match self {
            Self::V4 => 0x0800,
            Self::V6 => 0x86dd,
        }
    }

    pub fn of_ether_type(number: u16) -> Option<Self> {
        Self::ALL.into_iter().find(|family| family.ether_type() == number)
    }

    pub fn address_bytes(self) -> usize {
        match self {
            Self::V4 => 4,
            Self::V6 => 16,
        }
    }

    /// The address that `bytes` start with.
    pub fn address(self, bytes: &[u8]) -> Option<IpAddr> {
        match self {
            Self::V4 => bytes.first_chunk::<4>().map(|octets| IpAddr::from(*octets)),
            Self::V6 => bytes.first_chunk::<16>().map(|octets| IpAddr::from(*octets)),
        }
    }

    pub fn loopback(self) -> IpAddr {
        match self {
            Self::V4 => std::net::Ipv4Addr::LOCALHOST.into(),
            Self::V6 => std::net::Ipv6Addr::LOCALHOST.into(),
        }
    }

    pub fn every_address(self) -> IpAddr {
        match self {
            Self::V4 => IpAddr::from([0_u8; 4]),
            Self::V6 => IpAddr::from([0_u8; 16]),
        }
    }
}
