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
        let directory = paths::cached("guest", RECIPE, |directory| {
            tools::apt(&["mmdebstrap", "debian-archive-keyring", "e2fsprogs", "kmod", "xz-utils"])?;
            let script = directory.join("build-image.sh");
            fs::write(&script, RECIPE)?;
            let mirror = tools::debian_mirror()?;
            shell::as_root("bash")?
                .arg(script)
                .arg(directory)
                .args(mirror)
                .run_as_step("Building the guest image (once, about 3 minutes)")
        })?;
        Ok(Self { directory })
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
