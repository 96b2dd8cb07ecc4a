//! What systemd says of portleak's own unit, and of its socket units.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use super::host;
use crate::model::{Port, Protocol, SocketUnit, text};

pub const UNIT: &str = "portleak.service";

pub struct Unit(BTreeMap<String, String>);

impl Unit {
    /// `None` unless systemd runs here, and has the unit.
    pub fn read() -> Option<Self> {
        host::exists("/run/systemd/system").then_some(())?;
        let properties = "--property=LoadState,ActiveState,SubState,UnitFileState,Result,NRestarts,ProtectSystem,\
                          ReadWritePaths,StateDirectory,RuntimeDirectory";
        let shown =
            Command::new("systemctl").args(["show", properties, UNIT]).stdin(Stdio::null()).output().ok()?;
        let text = String::from_utf8_lossy(&shown.stdout);
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        Some(Self(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()))
            .filter(|unit| unit.get("LoadState") == "loaded")
    }

    pub fn get(&self, property: &str) -> &str {
        self.0.get(property).map_or("", String::as_str)
    }

    /// Whether it is enabled or was started, and has no agent running.
    pub fn is_down(&self) -> bool {
        match self.get("ActiveState") {
            "active" => false,
            "inactive" => self.get("UnitFileState") == "enabled",
            _ => true,
        }
    }

    pub fn may_write(&self, directory: &Path) -> bool {
        let places = [
            ("ReadWritePaths", "/"),
            ("StateDirectory", "/var/lib"),
            ("RuntimeDirectory", "/run"),
            ("RuntimeDirectory", "/var/run"),
        ];
        let is_below = |(property, base): (&str, &str)| {
            let mut paths = self.get(property).split_whitespace();
            paths.any(|path| directory.starts_with(Path::new(base).join(path.trim_start_matches(['-', '+']))))
        };
        self.get("ProtectSystem") != "strict" || places.into_iter().any(is_below)
    }
}

/// Those that listen on a port. Empty unless systemd runs here.
pub fn socket_units() -> Vec<SocketUnit> {
    let list = || {
        host::exists("/run/systemd/system").then_some(())?;
        let arguments = ["list-sockets", "--no-legend", "--no-pager", "--full", "--show-types"];
        Command::new("systemctl").args(arguments).stdin(Stdio::null()).output().ok()
    };
    let unit = |line: &str| {
        let [address, kind, unit, activated @ ..] = &Vec::from_iter(line.split_whitespace())[..] else {
            return None;
        };
        let protocol = if *kind == "Stream" { Protocol::Tcp } else { Protocol::Udp };
        let number = address.parse::<std::net::SocketAddr>().ok()?.port();
        let service =
            activated.first().filter(|it| it.ends_with(".service")).map(|it| text::name(it.as_bytes()));
        Some(SocketUnit { port: Port { number, protocol }, name: text::name(unit.as_bytes()), service })
    };
    String::from_utf8_lossy(&list().map(|it| it.stdout).unwrap_or_default())
        .lines()
        .filter_map(unit)
        .collect()
}
