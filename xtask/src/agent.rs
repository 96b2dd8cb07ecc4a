//! The portleak binary that tests and benchmarks put into guests.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::paths;
use crate::shell::{self, Run};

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
            return binary
                .canonicalize()
                .with_context(|| format!("there is no binary at {}", binary.display()));
        }
        shell::cargo()
            .args(["build", "--release", "--locked", "--package", "portleak"])
            .run_as_step("Building portleak")?;
        Ok(paths::target("release/portleak"))
    }
}
