//! The three ways to `cargo install` portleak, each from outside the checkout.

use std::ffi::OsString;
use std::num::NonZero;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};

use super::{Tally, catalog, pool};
use crate::arch::Arch;
use crate::paths;
use crate::shell::{self, Run};

/// Run with each installed binary. It passes only if the kernel programs came along.
const PROOF: &str = "probes-alone-start-and-end-a-leak";

type Source = fn(&Path) -> Result<Vec<OsString>>;

pub fn run() -> Tally {
    let outside = tempfile::Builder::new().prefix("portleak-install-").tempdir();
    let sources: [(&str, Source); 3] = [("path", from_path), ("git", from_git), ("archive", from_archive)];
    let mut tally = Tally::default();
    for (name, source) in sources {
        tally += Tally::attempt(&format!("install/from-{name}"), || {
            let outside = outside.as_ref().map_err(|error| anyhow!("no temporary directory: {error}"))?;
            install_and_prove(outside.path(), name, source)
        });
    }
    tally
}

fn install_and_prove(outside: &Path, name: &str, source: Source) -> Result<()> {
    // The three share the dependencies' build, but cargo would also take one's portleak for another's.
    let (root, target) = (outside.join(name), outside.join("target"));
    if target.exists() {
        shell::cargo().args(["clean", "--release", "-p", "portleak", "--target-dir"]).arg(&target).read()?;
    }
    shell::cargo()
        .current_dir(outside)
        .env_remove("RUSTC_BOOTSTRAP")
        .args(["install", "--locked"])
        .args(source(outside)?)
        .arg("--root")
        .arg(&root)
        .arg("--target-dir")
        .arg(target)
        .run_as_step(&format!("Installing from the {name}"))?;
    let mut cases = catalog::select(&catalog::read()?, PROOF, false);
    cases.truncate(1);
    let binaries =
        pool::Binaries { agents: [(Arch::Amd64, root.join("bin/portleak"))].into(), alarmist: None };
    let tally = pool::run(cases, &binaries, NonZero::<usize>::MIN, false)?;
    ensure!(tally.passed == 1, "the installed binary does not work");
    Ok(())
}

fn from_path(_: &Path) -> Result<Vec<OsString>> {
    Ok(vec!["--path".into(), paths::repo("agent").into()])
}

/// Installs the last commit, not the working tree.
fn from_git(outside: &Path) -> Result<Vec<OsString>> {
    let clone = outside.join("clone");
    shell::command("git").args(["clone", "--quiet", "."]).arg(&clone).read()?;
    Ok(vec!["--git".into(), format!("file://{}", clone.display()).into(), "portleak".into()])
}

/// The contract's archive stands in for its copy in the registry, which a new version does not have yet.
fn from_archive(outside: &Path) -> Result<Vec<OsString>> {
    let packages = ["portleak", "portleak-contract"];
    shell::cargo()
        .args(["package", "--locked", "--no-verify", "--allow-dirty"])
        .args(packages.map(|name| format!("--package={name}")))
        .read()?;
    let [agent, contract] = packages.map(|name| format!("{name}-{}", crate::VERSION));
    for package in [&agent, &contract] {
        let archive = paths::target(format!("package/{package}.crate"));
        shell::command("tar").arg("-xf").arg(archive).arg("-C").arg(outside).read()?;
    }
    let patch = format!("patch.crates-io.portleak-contract.path='{}'", outside.join(contract).display());
    Ok(vec!["--path".into(), outside.join(agent).into(), "--config".into(), patch.into()])
}
