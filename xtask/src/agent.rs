//! The portleak binaries that tests and benchmarks put into guests.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::shell::{self, Run};
use crate::{cross, paths};

#[derive(clap::Args, Clone, Debug, Default)]
pub struct Binary {
    /// Use this portleak binary and build none
    #[arg(long, env = "PORTLEAK_BINARY", value_name = "FILE")]
    binary: Option<PathBuf>,
}

impl Binary {
    pub fn is_named(&self) -> bool {
        self.binary.is_some()
    }

    /// The binary that was named, or else a fresh release build.
    pub fn path(&self) -> Result<PathBuf> {
        if let Some(binary) = &self.binary {
            return named(binary);
        }
        shell::cargo()
            .args(["build", "--release", "--locked", "--package", "portleak"])
            .run_as_step("Building portleak")?;
        Ok(paths::target("release/portleak"))
    }

    /// The binary that was named, or else the static one that a release has for amd64.
    pub fn as_released(&self) -> Result<PathBuf> {
        self.binary.as_deref().map_or_else(|| cross::agent(Arch::Amd64), named)
    }
}

/// The variant whose ledger calls every claim leaked, which shows that the veto stands alone.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct Alarmist {
    /// Use this build with the `alarmist` feature and build none
    #[arg(long, value_name = "FILE")]
    alarmist_binary: Option<PathBuf>,
}

impl Alarmist {
    pub fn path(&self) -> Result<PathBuf> {
        if let Some(binary) = &self.alarmist_binary {
            return named(binary);
        }
        // It shares the compiled dependencies, but must never land where the real binary is looked for.
        shell::cargo()
            .env("CARGO_BUILD_BUILD_DIR", paths::target(""))
            .args(["build", "--release", "--locked", "--package", "portleak", "--features", "alarmist"])
            .arg("--target-dir")
            .arg(paths::target("alarmist"))
            .run_as_step("Building the alarmist")?;
        Ok(paths::target("alarmist/release/portleak"))
    }
}

fn named(binary: &Path) -> Result<PathBuf> {
    binary.canonicalize().with_context(|| format!("there is no binary at {}", binary.display()))
}
