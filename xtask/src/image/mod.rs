//! `cargo xtask image`: the container image as an OCI archive, made with no engine and no registry.

mod archive;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use self::archive::Archive;
use crate::arch::Arch;
use crate::files::{self, PROGRAM};
use crate::shell::{self, Run};
use crate::{cross, licences, paths};

pub const NAME: &str = concat!("localhost/portleak:", env!("CARGO_PKG_VERSION"));

#[derive(clap::Args)]
pub struct Args {
    /// The architectures to build. Docker's classic image store loads only the first
    #[arg(long, value_enum, value_delimiter = ',', default_value = "amd64,arm64")]
    arch: Vec<Arch>,
    /// The name that the image gets when it is loaded
    #[arg(long, default_value = NAME)]
    name: String,
    /// The cargo profile to build with
    #[arg(long, default_value = "release")]
    profile: String,
    /// Where to write the archive [default: target/portleak-image.tar]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let output = std::path::absolute(args.output.unwrap_or_else(|| paths::target("portleak-image.tar")))?;
    let programs = cross::agents(&args.arch, &args.profile)?;
    let digest = write(&args.name, &Vec::from_iter(args.arch.into_iter().zip(programs)), &output)?;
    let megabytes = fs::metadata(&output)?.len() as f64 / 1e6;
    println!("{} ({megabytes:.1} MB) holds {}, digest {digest}", output.display(), args.name);
    Ok(())
}

/// Returns the digest that a registry will give the image.
pub fn write(name: &str, programs: &[(Arch, PathBuf)], output: &Path) -> Result<String> {
    let mut archive = Archive::new(name)?;
    for (arch, program) in programs {
        archive.add(*arch, root_with(program)?.path())?;
    }
    archive.write(output)
}

/// Writes an image for the amd64 guests. A program that is not static gets the libraries that it needs.
pub fn write_for_guest(program: &Path, output: &Path) -> Result<()> {
    let root = root_with(program)?;
    // ldd fails on some static binaries, which need nothing.
    let libraries = shell::command("ldd").arg(program).read().unwrap_or_default();
    for library in libraries.split_whitespace().filter_map(|word| word.strip_prefix('/')) {
        files::copy(&Path::new("/").join(library), &root.path().join(library), PROGRAM)?;
    }
    let mut archive = Archive::new(NAME)?;
    archive.add(Arch::Amd64, root.path())?;
    archive.write(output).map(drop)
}

/// The image's files. It has no CA certificates: HTTPS webhooks use the host's.
fn root_with(program: &Path) -> Result<tempfile::TempDir> {
    let root = tempfile::tempdir()?;
    files::copy(program, &root.path().join("usr/local/bin/portleak"), PROGRAM)?;
    licences::write_to(&root.path().join("usr/share/licenses/portleak"))?;
    Ok(root)
}
