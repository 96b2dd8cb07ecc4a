//! What `watch` prints.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::claim::Span;
use crate::named_enum;
use crate::owner::Owner;
use crate::port::Protocol;
use crate::timestamp::Timestamp;

named_enum! {
    Activity {
        Bind = "bind",
        Listen = "listen",
        Release = "release",
        Exit = "exit",
        Death = "death",
        Leak = "leak",
        Resolved = "resolved",
        Lost = "lost",
        Broken = "broken",
        Recovered = "recovered",
    }
}

/// One line of `portleak watch -o json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WatchLine {
    pub schema: u32,
    pub time: Timestamp,
    pub event: Activity,
    pub protocol: Option<Protocol>,
    pub port: Option<u16>,
    /// Set when a range of ports leaks or is resolved.
    pub range: Option<Span>,
    pub address: Option<IpAddr>,
    pub pid: Option<u32>,
    pub comm: Option<String>,
    pub container: Option<Owner>,
    /// Why a bind or a listen failed, such as `EADDRINUSE`.
    pub error: Option<String>,
    pub text: String,
}
