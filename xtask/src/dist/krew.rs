//! The kubectl plugin's archives, and the manifest by which krew installs them.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{Release, filled_in};
use crate::files::{self, DATA, PROGRAM};
use crate::plugin::{NAME, System};
use crate::{VERSION, licences};

const LICENCE: &str =
    "kubectl-portleak is under the terms of LICENSE-MIT or of LICENSE-APACHE, as you choose.\n";

pub fn write(release: &Release, plugins: &[(System, PathBuf)], download_url: &str) -> Result<()> {
    if plugins.is_empty() {
        return Ok(());
    }
    let url = download_url.trim_end_matches('/');
    let mut manifest = filled_in("deploy/packages/krew.yaml", &[("@VERSION@", VERSION), ("@URL@", url)])?;
    for (System { os, arch, .. }, program) in plugins {
        let scratch = tempfile::tempdir()?;
        let file = program.file_name().context("a program needs a name")?;
        files::copy(program, &scratch.path().join(file), PROGRAM)?;
        licences::write_to(scratch.path())?;
        // krew's index looks for this very name.
        files::write(&scratch.path().join("LICENSE"), LICENCE, DATA)?;
        let name = format!("{NAME}-{VERSION}-{os}-{arch}");
        let sha256 = files::sha256(&files::read(&release.write_tarball(&name, scratch.path())?)?);
        manifest += &format!(
            "    - selector:
        matchLabels: {{os: {os}, arch: {arch}}}
      uri: {url}/{name}.tar.gz
      sha256: \"{sha256}\"
      bin: {}\n",
            file.display()
        );
    }
    // krew wants the file to have the plugin's name.
    files::write(&release.directory.join("portleak.yaml"), manifest, DATA)
}
