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
    Ok(debian("promtool", "trixie", &["promtool"])?.join("promtool"))
}

/// The directory with `prometheus`, `prometheus-alertmanager` and `etcd`. They come from Debian testing,
/// which has Prometheus 3: it is stricter than 2 about what it scrapes.
pub fn servers() -> Result<PathBuf> {
    let programs = debian("servers", "forky", &["prometheus", "prometheus-alertmanager", "etcd-server"])?;
    for template in ["default.tmpl", "email.tmpl"] {
        let wanted = Path::new(TEMPLATES).join(template);
        if !wanted.exists() {
            let unpacked = programs.join("../share/prometheus/alertmanager").join(template);
            shell::as_root("install")?.args(["-D", "-m", "644"]).args([unpacked, wanted]).read()?;
        }
    }
    Ok(programs)
}

/// Unpacks Debian packages and returns their /usr/bin. Installing them would start servers on every address.
fn debian(name: &str, suite: &str, packages: &[&str]) -> Result<PathBuf> {
    let packages = packages.join(",");
    let directory =
        paths::cached(&format!("debian-{name}"), &format!("{packages} of {suite}"), |directory| {
            tools::apt(&["mmdebstrap", "debian-archive-keyring"])?;
            let archive = directory.join("packages.tar");
            shell::as_root("mmdebstrap")?
                // Testing's index expires within a week, so a mirror's copy may be past its date.
                .args(["--quiet", "--variant=extract", r#"--aptopt=Acquire::Check-Valid-Until "false""#])
                .args([&format!("--include={packages}"), suite])
                .arg(&archive)
                .args(tools::debian_mirror()?)
                .run_as_step(&format!("Fetching {packages} from Debian"))?;
            shell::command("tar")
                .current_dir(directory)
                .arg("-xf")
                .arg(&archive)
                .args(["./usr/bin", "./usr/share"])
                .read()?;
            Ok(std::fs::remove_file(archive)?)
        })?;
    Ok(directory.join("usr/bin"))
}
