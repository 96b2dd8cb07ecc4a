//! `cargo xtask ebpf`: compiles the kernel programs into the object that the agent embeds.
//!
//! The object is checked in, so that nobody else needs the BPF toolchain. Beside it is a digest of
//! the sources that it was built from and of itself, which tells when it has gone stale.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::paths;
use crate::shell::{self, Run};

const OBJECT: &str = "agent/src/sources/probes/probes.o";
const STAMP: &str = "agent/src/sources/probes/probes.sha256";
/// The last one that links with rustc's own LLVM.
const LINKER: &str = "bpf-linker@0.10.3";

#[derive(clap::Args)]
pub struct Args {
    /// Build nothing, and fail if the object is older than its sources
    #[arg(long)]
    check: bool,
}

pub fn run(args: Args) -> Result<()> {
    if args.check {
        return check_fresh();
    }
    let tools = paths::cache("tools")?;
    if !tools.join("bin/bpf-linker").exists() {
        shell::cargo()
            .args(["install", "--locked", LINKER, "--root"])
            .arg(&tools)
            .run_as_step("Installing bpf-linker")?;
    }
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let search_path =
        std::env::join_paths([tools.join("bin")].into_iter().chain(std::env::split_paths(&search_path)))?;
    let sources = shell::command("rustc").args(["--print", "sysroot"]).read()?;
    if !std::path::Path::new(sources.trim()).join("lib/rustlib/src").exists() {
        shell::command("rustup").args(["component", "add", "rust-src"]).run_as_step("Installing rust-src")?;
    }
    for_probes("build")
        .args(["--profile", "ebpf", "--target", "bpfel-unknown-none", "-Zbuild-std=core"])
        .env("PATH", search_path)
        .run_as_step("Building the kernel programs")?;
    fs::copy(paths::target("ebpf/bpfel-unknown-none/ebpf/probes"), paths::repo(OBJECT))?;
    Ok(fs::write(paths::repo(STAMP), digest()?)?)
}

/// The programs read no registers and take all offsets from BTF, so one object serves every architecture.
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
        .env("RUSTFLAGS", r#"--cfg bpf_target_arch="x86_64""#);
    cargo
}

/// Clippy needs no BPF toolchain: it checks the programs as code for this machine.
pub fn lint() -> Result<()> {
    check_fresh()?;
    for_probes("clippy").args(["--profile", "ebpf", "--", "-D", "warnings"]).run()
}

fn check_fresh() -> Result<()> {
    let stamp = fs::read_to_string(paths::repo(STAMP)).with_context(|| format!("cannot read {STAMP}"))?;
    ensure!(stamp == digest()?, "{OBJECT} was not built from today's agent-ebpf; run `cargo xtask ebpf`");
    Ok(())
}

fn digest() -> Result<String> {
    let mut files = fs::read_dir(paths::repo("agent-ebpf/src"))?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    files.sort();
    files.extend(["agent-ebpf/Cargo.toml", OBJECT].map(paths::repo));
    let mut hash = Sha256::new();
    for file in files {
        hash.update(fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?);
    }
    Ok(hash.finalize().iter().map(|byte| format!("{byte:02x}")).chain(["\n".to_owned()]).collect())
}
