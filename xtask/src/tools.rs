//! Installs what a task lacks. Only Debian packages touch the system; the rest goes into the cache.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::paths;
use crate::shell::{self, Run};

/// Installs those of these Debian packages that are missing.
pub fn apt(packages: &[&str]) -> Result<()> {
    ensure!(
        shell::find("apt-get").is_some(),
        "this needs {}, and only Debian and Ubuntu are set up automatically; see docs/testing.md",
        packages.join(", ")
    );
    let installed = |package: &str| {
        let status = shell::command("dpkg-query").args(["-Wf", "${db:Status-Status}", package]).read();
        status.is_ok_and(|status| status == "installed")
    };
    let missing: Vec<_> = packages.iter().copied().filter(|package| !installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    // apt does not wait for another command's update of the index.
    let _lock = paths::lock("apt")?;
    update_apt_index()?;
    shell::as_root("env")?
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "--yes", "--no-install-recommends"])
        .args(["-o", "DPkg::Lock::Timeout=300"])
        .args(&missing)
        .run_as_step(&format!("Installing {}", missing.join(", ")))
}

/// The path of `program`, after installing the Debian `package` that has it if need be.
pub fn program(program: &str, package: &str) -> Result<PathBuf> {
    if shell::find(program).is_none() {
        apt(&[package])?;
    }
    shell::find(program).with_context(|| format!("{package} is installed, but there is no {program}"))
}

/// PORTLEAK_DEBIAN_MIRROR, or the Debian mirror that this machine uses, or on Ubuntu Debian's own.
/// Given none, mmdebstrap adds the security archive, and an old release's lists packages that are gone.
pub fn debian_mirror() -> Result<String> {
    if let Ok(mirror) = env::var("PORTLEAK_DEBIAN_MIRROR") {
        return Ok(mirror);
    }
    let configured = || {
        let query = ["indextargets", "--format", "$(REPO_URI)", "Label: Debian"];
        shell::command("apt-get").args(query).read().ok()?.lines().next().map(str::to_owned)
    };
    if configured().is_none() && shell::find("apt-get").is_some() {
        update_apt_index()?;
    }
    Ok(configured().unwrap_or("http://deb.debian.org/debian".to_owned()))
}

fn update_apt_index() -> Result<()> {
    // One unreachable third-party source fails the whole update. If Debian's failed too, the install says so.
    let mut update = shell::as_root("apt-get")?;
    shell::step("Updating the package index", || Ok(update.arg("update").read().is_ok())).map(drop)
}

/// The `bin` directory of a conda-forge environment with these packages, such as `etcd=3.6`.
pub fn conda(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let directory = paths::cached(&format!("conda-{name}"), &packages.join(" "), |directory| {
        let conda =
            ["micromamba", "mamba", "conda"].into_iter().find_map(shell::find).with_context(|| {
                format!("{} come from conda-forge; install micromamba and try again", packages.join(", "))
            })?;
        shell::command(conda)
            .args([
                "create",
                "--yes",
                "--quiet",
                "--override-channels",
                "--channel",
                "conda-forge",
                "--prefix",
            ])
            .arg(directory.join("env"))
            .args(packages)
            .run_as_step(&format!("Installing {}", packages.join(", ")))
    })?;
    Ok(directory.join("env/bin"))
}

/// The `bin` directory of a Python virtual environment with these packages, such as `ruff==0.14.0`.
pub fn pip(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let directory = paths::cached(&format!("pip-{name}"), &packages.join(" "), |directory| {
        let python = program("python3", "python3")?;
        if shell::command(&python).args(["-c", "import ensurepip"]).read().is_err() {
            apt(&["python3-venv"])?;
        }
        shell::step(&format!("Installing {}", packages.join(", ")), || {
            shell::command(python).args(["-m", "venv"]).arg(directory).read()?;
            shell::command(directory.join("bin/pip")).arg("install").args(packages).read().map(drop)
        })
    })?;
    Ok(directory.join("bin"))
}

/// Installs Rust's standard library for a target, if it is missing.
pub fn rust_target(target: &str) -> Result<()> {
    let _lock = paths::lock("rustup")?;
    let libraries = shell::command("rustc").args(["--print=target-libdir", "--target", target]).read()?;
    if !PathBuf::from(libraries.trim()).exists() {
        shell::command("rustup")
            .args(["target", "add", target])
            .run_as_step(&format!("Installing Rust for {target}"))?;
    }
    Ok(())
}

/// Where the source of Rust's standard library is, or would be.
pub fn rust_source_directory() -> Result<PathBuf> {
    let sysroot = shell::command("rustc").args(["--print", "sysroot"]).read()?;
    Ok(PathBuf::from(sysroot.trim()).join("lib/rustlib/src/rust"))
}

/// Installs the source of Rust's standard library, if it is missing.
pub fn rust_source() -> Result<()> {
    let _lock = paths::lock("rustup")?;
    if !rust_source_directory()?.exists() {
        shell::command("rustup").args(["component", "add", "rust-src"]).run_as_step("Installing rust-src")?;
    }
    Ok(())
}

/// Unpacks Debian packages and returns their /usr. They may be of another release than this machine, and
/// unlike installing them this starts no server.
pub fn unpacked(name: &str, suite: &str, packages: &[&str]) -> Result<PathBuf> {
    let packages = packages.join(",");
    let directory =
        paths::cached(&format!("debian-{name}"), &format!("{packages} of {suite}"), |directory| {
            apt(&["mmdebstrap", "debian-archive-keyring"])?;
            let archive = directory.join("packages.tar");
            shell::as_root("mmdebstrap")?
                // Testing's index expires within a week, so a mirror's copy may be past its date.
                .args(["--quiet", "--variant=extract", r#"--aptopt=Acquire::Check-Valid-Until "false""#])
                .args([&format!("--include={packages}"), suite])
                .arg(&archive)
                .arg(debian_mirror()?)
                .run_as_step(&format!("Fetching {packages} from Debian"))?;
            shell::command("tar").current_dir(directory).arg("-xf").arg(&archive).arg("./usr").read()?;
            Ok(fs::remove_file(archive)?)
        })?;
    Ok(directory.join("usr"))
}
