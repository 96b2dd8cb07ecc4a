//! Reads nf_tables and legacy iptables into plain tables, and sends them changes. It judges no rule.

pub mod ipset;
pub mod legacy;
pub mod modules;
pub mod nftables;
pub mod part;
pub mod xt;

use std::io::{self, ErrorKind};
use std::time::Duration;

use self::legacy::Legacy;
use self::nftables::kernel::Nftables;
use crate::model::Problem;
use crate::model::ruleset::{Family, Ruleset};

/// The flags of a NAT range that say that it has addresses, and ports.
const MAP_ADDRESS: u32 = 1 << 0;
const MAP_PORT: u32 = 1 << 1;
const ATTEMPTS: u32 = 8;
/// Of one network namespace, in all its tables. They take about 400 bytes each.
pub const MAX_RULES: usize = 250_000;

/// Every rule of the calling thread's network namespace.
pub fn read_all() -> Result<Ruleset, Problem> {
    let read = || {
        let mut tables = match Nftables::open()? {
            Some(mut kernel) => kernel.consistently(nftables::whole::tables)?,
            None => Vec::new(),
        };
        for family in Family::ALL {
            for name in legacy::tables_in_use(family)? {
                let Some(kernel) = Legacy::open(family, &name)? else { continue };
                tables.push(kernel.read()?.whole_table(&name)?);
            }
        }
        let ipsets = ipset::named_in(&tables)?;
        Ok(Ruleset { tables, ipsets })
    };
    retrying(read).map_err(|error| explain("read the rules", &error))
}

fn too_many_rules() -> io::Error {
    io::Error::other(format!("there are over {MAX_RULES}, which is the limit"))
}

/// `ErrorKind::Interrupted` says that someone changed the rules meanwhile, or has not finished.
pub fn retrying<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for round in 1..ATTEMPTS {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {
                std::thread::sleep(Duration::from_millis(1 << round));
            }
            other => return other,
        }
    }
    attempt()
}

pub fn explain(attempt: &str, error: &io::Error) -> Problem {
    let cause = |why: &dyn std::fmt::Display| format!("cannot {attempt}: {why}");
    match error.kind() {
        ErrorKind::PermissionDenied => {
            Problem::new(cause(&"permission denied"), "run portleak as root, with CAP_NET_ADMIN")
        }
        ErrorKind::Interrupted => {
            Problem::new(cause(&format!("the rules changed during each of {ATTEMPTS} attempts")), "try again")
        }
        _ => Problem::without_fix(cause(error)),
    }
}
