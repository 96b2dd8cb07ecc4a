//! `cargo xtask ebpf`: compiles the kernel programs into the objects that the agent embeds.
//!
//! They are checked in, so that nobody else needs the BPF toolchain. Beside them is a digest of
//! the sources that they were built from and of themselves, which tells when they have gone stale.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{self, Run};
use crate::{files, paths, tools};

/// One for each byte order.
const OBJECTS: [(&str, &str); 2] = [
    ("bpfel-unknown-none", "agent/src/sources/probes/probes.o"),
    ("bpfeb-unknown-none", "agent/src/sources/probes/probes-big-endian.o"),
];
const STAMP: &str = "agent/src/sources/probes/probes.sha256";
/// The last one that links with rustc's own LLVM.
const LINKER: &str = "bpf-linker@0.10.3";

#[derive(clap::Args)]
pub struct Args {
    /// Build nothing, and fail if the objects are older than their sources
    #[arg(long)]
    check: bool,
}

pub fn run(args: Args) -> Result<()> {
    if args.check {
        return check_fresh();
    }
    let installed = paths::cache("tools")?;
    if !installed.join("bin/bpf-linker").exists() {
        shell::cargo()
            .args(["install", "--locked", LINKER, "--root"])
            .arg(&installed)
            .run_as_step("Installing bpf-linker")?;
    }
    tools::rust_source()?;
    for (target, object) in OBJECTS {
        for_probes("build")
            .args(["--profile", "ebpf", "--target", target, "-Zbuild-std=core"])
            .env("PATH", shell::path_with(&installed.join("bin"))?)
            .run_as_step(&format!("Building the kernel programs for {target}"))?;
        fs::copy(paths::target(format!("ebpf/{target}/ebpf/probes")), paths::repo(object))?;
    }
    Ok(fs::write(paths::repo(STAMP), digest()?)?)
}

/// The programs read no registers and take all offsets from BTF, so only the byte order differs
/// between 64-bit architectures.
fn for_probes(subcommand: &str) -> Command {
    let mut cargo = shell::cargo();
    cargo.args([
        subcommand,
        "--quiet",
        "--locked",
        "--package",
        "portleak-ebpf",
        "--bin",
        "probes",
        "--target-dir",
    ]);
    cargo
        .arg(paths::target("ebpf"))
        .env("RUSTC_BOOTSTRAP", "1")
        // Without the linker's flag, zeroing an array becomes a call of `memset`. No program may call a function.
        .env("RUSTFLAGS", r#"--cfg bpf_target_arch="x86_64" -Clink-arg=--disable-expand-memcpy-in-order"#);
    cargo
}

/// Clippy needs no BPF toolchain: it checks the programs as code for this machine.
pub fn lint() -> Result<()> {
    check_fresh()?;
    for_probes("clippy").args(["--profile", "ebpf", "--", "-D", "warnings"]).run()
}

fn check_fresh() -> Result<()> {
    let stamp = fs::read_to_string(paths::repo(STAMP)).with_context(|| format!("cannot read {STAMP}"))?;
    ensure!(
        stamp == digest()?,
        "the probe objects were not built from today's agent-ebpf; run `cargo xtask ebpf`"
    );
    Ok(())
}

fn digest() -> Result<String> {
    let sources = paths::repo("agent-ebpf/src");
    let mut inputs = Vec::from_iter(files::names(&sources)?.iter().map(|name| sources.join(name)));
    inputs.push(paths::repo("agent-ebpf/Cargo.toml"));
    inputs.extend(OBJECTS.map(|(_, object)| paths::repo(object)));
    let contents = inputs.iter().map(|file| files::read(file)).collect::<Result<Vec<_>>>()?;
    Ok(files::sha256(&contents.concat()) + "\n")
}
