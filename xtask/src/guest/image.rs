//! The guest's root disk and kernels, built once from Debian's packages.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::foreign::Foreign;
use crate::arch::Arch;
use crate::shell::{self, Run};
use crate::{paths, tools};

const RECIPE: &str = concat!(include_str!("build-image.sh"), include_str!("finish-image.sh"));
const FOREIGN_RECIPE: &str = concat!(include_str!("build-foreign-image.sh"), include_str!("finish-image.sh"));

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

impl Kernel {
    /// The one that goes with the programs in an architecture's image.
    pub fn usual_on(arch: Arch) -> Self {
        Foreign::of(arch).and_then(|foreign| foreign.kernels.last().copied()).unwrap_or_default()
    }

    fn suite(self) -> &'static str {
        match self {
            Self::V5_10 => "bullseye",
            Self::V6_1 => "bookworm",
            Self::V6_12 => "trixie",
            Self::Newest => "forky",
        }
    }
}

pub struct Image {
    directory: PathBuf,
}

impl Image {
    /// Builds the image unless the cache has it. That takes root and a few minutes.
    pub fn get(arch: Arch) -> Result<Self> {
        let names = arch.names();
        let title = format!("Building the {} guest image (once, about 3 minutes)", names.own);
        let directory = match Foreign::of(arch) {
            None => build_as_root("guest", RECIPE, &[], &title)?,
            Some(Foreign { cpu, kernel_flavour, kernels, .. }) => {
                tools::program("cpio", "cpio")?;
                let suites = kernels.iter().map(|kernel| kernel.suite()).collect::<Vec<_>>().join(" ");
                let arguments = [names.debian, cpu, kernel_flavour, &suites];
                build_as_root(&format!("guest-{}", names.own), FOREIGN_RECIPE, &arguments, &title)?
            }
        };
        Ok(Self { directory })
    }

    pub fn root_disk(&self) -> PathBuf {
        self.directory.join("root.img")
    }

    pub fn kernel(&self, kernel: Kernel) -> Result<PathBuf> {
        let file = self.directory.join(format!("vmlinuz-{}", kernel.suite()));
        ensure!(
            file.exists(),
            "this architecture's guest lacks that kernel; docs/testing.md lists those it has"
        );
        Ok(file)
    }

    /// Only the images of other architectures than amd64 have one.
    pub fn initrd(&self, kernel: Kernel) -> PathBuf {
        self.directory.join(format!("initrd-{}", kernel.suite()))
    }
}

/// The cache's directory `name`, filled by a script that gets it, `arguments` and the Debian mirror.
pub(super) fn build_as_root(name: &str, script: &str, arguments: &[&str], title: &str) -> Result<PathBuf> {
    paths::cached(name, &[&[script], arguments].concat().join("\n"), |directory| {
        tools::apt(&["mmdebstrap", "debian-archive-keyring", "e2fsprogs", "kmod", "xz-utils"])?;
        let file = directory.join("build.sh");
        fs::write(&file, script)?;
        let mirror = tools::debian_mirror()?;
        shell::as_root("bash")?.arg(file).arg(directory).args(arguments).arg(mirror).run_as_step(title)
    })
}
