//! The files that a guest finds in /job. It runs `job.sh` from there, as root.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::shell::{self, Run};
use crate::{files, paths, tools};

pub struct Job {
    directory: TempDir,
}

impl Job {
    /// A job whose `job.sh` is this bash script.
    pub fn new(script: &str) -> Result<Self> {
        let job = Self { directory: tempfile::Builder::new().prefix("portleak-job-").tempdir()? };
        // Tests also run programs from here as a plain user.
        shell::command("chmod").arg("755").arg(job.path()).read()?;
        fs::write(job.path().join("job.sh"), script)?;
        Ok(job)
    }

    /// A job that installs `binary` and runs a Python module of tests/, with its arguments.
    /// Whatever is added as `overlay` is first copied over the guest's root, and `packages.tar` supplies the
    /// files that the root lacks.
    pub fn python(module: &str, binary: &Path) -> Result<Self> {
        let job = Self::new(&format!(
            "set -e
            [ ! -d overlay ] || cp -R overlay/. /
            [ ! -f packages.tar ] || tar -C / --skip-old-files -xf packages.tar
            install portleak /usr/local/bin/
            cd tests
            exec python3 -u -m {module}"
        ))?;
        job.add("portleak", binary)?.add("tests", paths::repo("tests"))?;
        Ok(job)
    }

    /// The directory that becomes /job.
    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Copies a file or a directory to /job/`name`.
    pub fn add(&self, name: &str, source: impl AsRef<Path>) -> Result<&Self> {
        let destination = self.path().join(name);
        fs::create_dir_all(destination.parent().context("a job's file needs a name")?)?;
        shell::command("cp").arg("-RLT").arg(source.as_ref()).arg(destination).read()?;
        Ok(self)
    }

    /// Writes the job as an ext4 disk with room to spare.
    pub(super) fn write_disk(&self, disk: &Path) -> Result<()> {
        let mebibytes = files::disk_usage(self.path())?.div_ceil(1 << 20);
        shell::command(tools::program("mke2fs", "e2fsprogs")?)
            .args(["-q", "-t", "ext4", "-d"])
            .args([self.path(), disk])
            .arg(format!("{}M", mebibytes + mebibytes / 4 + 256))
            .read()
            .map(drop)
    }
}
