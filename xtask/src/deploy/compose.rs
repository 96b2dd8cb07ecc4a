//! The image, the Dockerfile's last stage and the Compose file, on real Docker in a guest.

use anyhow::{Result, ensure};

use super::programs;
use crate::guest::{Guest, Job};
use crate::{agent, image, paths, tools};

pub fn test(binary: &agent::Binary) -> Result<()> {
    let job = Job::new(&super::read("tests/compose/job.sh")?)?;
    image::write_for_guest(binary, &job.path().join("image.tar"))?;
    for path in ["deploy", "dashboards", "LICENSE-APACHE", "LICENSE-MIT", "agent-ebpf/LICENSE-GPL"] {
        job.add(&format!("checkout/{path}"), paths::repo(path))?;
    }
    job.add("docker-compose", tools::conda("compose", &["docker-compose=5.5.1"])?.join("docker-compose"))?;
    let servers = programs::servers()?;
    job.add("prometheus", servers.join("prometheus"))?;
    job.add("alertmanager", servers.join("prometheus-alertmanager"))?;
    job.add("templates", programs::TEMPLATES)?;

    let status = Guest::default().run(&job, |line| println!("{line}"))?;
    ensure!(status == 0, "the Compose test failed");
    println!("compose: 1 passed, 0 failed");
    Ok(())
}
