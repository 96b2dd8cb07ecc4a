//! Laying out and packing files, with no trace of who did it, or when.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::shell::{self, Run};

pub const PROGRAM: u32 = 0o755;
pub const DATA: u32 = 0o644;

/// Writes a file, and makes the directories that it is in.
pub fn write(file: &Path, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    fs::create_dir_all(file.parent().context("a file needs a directory")?)?;
    fs::write(file, content).with_context(|| format!("cannot write {}", file.display()))?;
    Ok(fs::set_permissions(file, fs::Permissions::from_mode(mode))?)
}

pub fn read(file: &Path) -> Result<Vec<u8>> {
    fs::read(file).with_context(|| format!("cannot read {}", file.display()))
}

pub fn copy(source: &Path, destination: &Path, mode: u32) -> Result<()> {
    write(destination, read(source)?, mode)
}

/// The names in a directory, in order.
pub fn names(directory: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(directory).with_context(|| format!("cannot read {}", directory.display()))?;
    let mut names = entries
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect::<Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

pub fn sha256(content: &[u8]) -> String {
    Sha256::digest(content).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Packs a directory's contents, all dated `seconds` after 1970.
pub fn tar(directory: &Path, seconds: u64, tar: &Path) -> Result<()> {
    shell::command("tar")
        .current_dir(directory)
        .args(["--format=ustar", "--sort=name", "--owner=0", "--group=0", "--numeric-owner"])
        .args([&format!("--mtime=@{seconds}"), "--mode=u+w,go-w,a+rX,ug-s", "-cf"])
        .arg(tar)
        .args(names(directory)?)
        .read()
        .map(drop)
}

/// Replaces a file with one that ends in `.gz`.
pub fn gzip(file: &Path) -> Result<()> {
    shell::command("gzip").args(["--best", "--no-name", "--force"]).arg(file).read().map(drop)
}

/// In bytes, with all that is below it.
pub fn disk_usage(directory: &Path) -> Result<u64> {
    let usage = shell::command("du").args(["-s", "--block-size=1"]).arg(directory).read()?;
    Ok(usage.split_whitespace().next().context("du printed nothing")?.parse()?)
}
