//! The programs that the deployment's checks and tests run. They live in the cache.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::shell::{self, Run};
use crate::{paths, tools};

/// Debian's Alertmanager does not start without the templates in this directory.
pub const TEMPLATES: &str = "/usr/share/prometheus/alertmanager";

pub fn helm() -> Result<PathBuf> {
    Ok(tools::conda("helm", &["kubernetes-helm=4.2.0"])?.join("helm"))
}

/// From Debian's stable release, so that CI gives the same answer next week.
pub fn promtool() -> Result<PathBuf> {
    Ok(tools::unpacked("promtool", "trixie", &["promtool"])?.join("bin/promtool"))
}

/// The directory with `prometheus`, `prometheus-alertmanager` and `etcd`. They come from Debian testing,
/// which has Prometheus 3: it is stricter than 2 about what it scrapes.
pub fn servers() -> Result<PathBuf> {
    let programs =
        tools::unpacked("servers", "forky", &["prometheus", "prometheus-alertmanager", "etcd-server"])?
            .join("bin");
    // Two clusters start at once, and `install` fails on a file that appears while it runs.
    let _lock = paths::lock("alertmanager-templates")?;
    for template in ["default.tmpl", "email.tmpl"] {
        let wanted = Path::new(TEMPLATES).join(template);
        if !wanted.exists() {
            let unpacked = programs.join("../share/prometheus/alertmanager").join(template);
            shell::as_root("install")?.args(["-D", "-m", "644"]).args([unpacked, wanted]).read()?;
        }
    }
    Ok(programs)
}
