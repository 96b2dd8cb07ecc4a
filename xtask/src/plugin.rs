//! Builds `kubectl-portleak`, for this machine or for every system that kubectl runs on.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::shell::{self, Run};
use crate::{cross, paths};

pub const NAME: &str = "kubectl-portleak";

/// As Go and krew call it, and as Rust does.
#[derive(Clone, Copy)]
pub struct System {
    pub os: &'static str,
    pub arch: &'static str,
    pub target: &'static str,
}

pub const SYSTEMS: [System; 5] = [
    System { os: "linux", arch: "amd64", target: "x86_64-unknown-linux-musl" },
    System { os: "linux", arch: "arm64", target: "aarch64-unknown-linux-musl" },
    System { os: "darwin", arch: "amd64", target: "x86_64-apple-darwin" },
    System { os: "darwin", arch: "arm64", target: "aarch64-apple-darwin" },
    System { os: "windows", arch: "amd64", target: "x86_64-pc-windows-gnu" },
];

/// For this machine, and unoptimised.
pub fn build() -> Result<PathBuf> {
    shell::cargo().args(["build", "--locked", "--package", NAME]).run_as_step("Building the plugin")?;
    Ok(paths::target("debug").join(NAME))
}

/// The program for each of `systems`, in their order.
pub fn build_for(systems: &[System]) -> Result<Vec<PathBuf>> {
    let targets: Vec<_> = systems.iter().map(|system| system.target).collect();
    let programs = cross::build(NAME, &targets, "release")?;
    for (System { os, .. }, program) in systems.iter().zip(&programs) {
        let magic: &[u8] = match *os {
            "darwin" => b"\xcf\xfa\xed\xfe",
            "windows" => b"MZ",
            _ => b"\x7fELF",
        };
        ensure!(std::fs::read(program)?.starts_with(magic), "{} is no program for {os}", program.display());
    }
    Ok(programs)
}
