//! Why a port could not be had, and who had it last.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::claim::Holder;
use crate::named_enum;
use crate::owner::Owner;
use crate::port::Protocol;
use crate::timestamp::Timestamp;

named_enum! {
    UnmetCause {
        InUse = "in_use",
        NoSuchAddress = "no_such_address",
        AskedTwice = "asked_twice",
        Ignored = "ignored",
    }
}

/// A port that a container asks Docker for, and has not got.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UnmetPort {
    pub container: Owner,
    pub protocol: Protocol,
    pub port: u16,
    pub address: IpAddr,
    /// With `ignored` the container runs. With any other, its last start has failed.
    pub cause: UnmetCause,
    pub since: Timestamp,
    /// For `in_use`: what starts it, once the port is free.
    pub start_command: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LastHolder {
    pub owner: Option<Owner>,
    pub process: Option<Holder>,
    pub until: Timestamp,
    /// As a shell gives it: 128 and the signal's number for one that was killed. Null if it is not known to have exited.
    pub exit_status: Option<u8>,
}

/// What a command prints with `--json` when it exits 2.
#[derive(Serialize, JsonSchema)]
pub struct CommandError {
    pub schema: u32,
    pub error: String,
}
