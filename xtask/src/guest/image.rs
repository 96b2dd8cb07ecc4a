//! The guest's root disk and kernels, built once from Debian's packages.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::shell::{self, Run};
use crate::{paths, tools};

const RECIPE: &str = include_str!("build-image.sh");

/// One kernel from each Debian release.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Kernel {
    #[value(name = "5.10")]
    V5_10,
    #[value(name = "6.1")]
    V6_1,
    #[default]
    #[value(name = "6.12")]
    V6_12,
    /// Whatever Debian testing had when the image was built
    Newest,
}

pub struct Image {
    directory: PathBuf,
}

impl Image {
    /// Builds the image unless the cache has it. That takes root and a few minutes.
    pub fn get() -> Result<Self> {
        let title = "Building the guest image (once, about 3 minutes)";
        Ok(Self { directory: build_as_root("guest", RECIPE, &[], title)? })
    }

    pub fn root_disk(&self) -> PathBuf {
        self.directory.join("root.img")
    }

    pub fn kernel(&self, kernel: Kernel) -> PathBuf {
        self.directory.join(match kernel {
            Kernel::V5_10 => "vmlinuz-bullseye",
            Kernel::V6_1 => "vmlinuz-bookworm",
            Kernel::V6_12 => "vmlinuz-trixie",
            Kernel::Newest => "vmlinuz-forky",
        })
    }
}

/// The cache's directory `name`, filled by a script that gets it, `arguments` and the Debian mirror.
pub(super) fn build_as_root(name: &str, script: &str, arguments: &[&str], title: &str) -> Result<PathBuf> {
    paths::cached(name, script, |directory| {
        tools::apt(&["mmdebstrap", "debian-archive-keyring", "e2fsprogs", "kmod", "xz-utils"])?;
        let file = directory.join("build.sh");
        fs::write(&file, script)?;
        let mirror = tools::debian_mirror()?;
        shell::as_root("bash")?.arg(file).arg(directory).args(arguments).args(mirror).run_as_step(title)
    })
}
