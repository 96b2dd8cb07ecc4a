//! The image and the Compose file, on real Docker in a guest.

use anyhow::{Result, ensure};

use super::programs;
use crate::guest::{Guest, Job};
use crate::{agent, image, paths, tools};

/// A job with the checkout, the image and this release of Compose.
fn job(script: &str, binary: &agent::Binary, compose: &str) -> Result<Job> {
    let job = Job::new(&super::read(script)?)?;
    image::write_for_guest(&binary.as_released()?, &job.path().join("image.tar"))?;
    for path in ["deploy", "dashboards"] {
        job.add(&format!("checkout/{path}"), paths::repo(path))?;
    }
    let program = tools::conda(&format!("compose-{compose}"), &[&format!("docker-compose={compose}")])?;
    job.add("docker-compose", program.join("docker-compose"))?;
    Ok(job)
}

pub fn test_old_docker(binary: &agent::Binary) -> Result<()> {
    let job = job("tests/compose/old-docker.sh", binary, "2.29")?;
    let status = Guest::with_old_docker(&job)?.run(&job, |line| println!("{line}"))?;
    ensure!(status == 0, "the Compose test on Docker 20.10 failed");
    Ok(())
}

pub fn test(binary: &agent::Binary) -> Result<()> {
    let job = job("tests/compose/job.sh", binary, "5.5.1")?;
    let servers = programs::servers()?;
    job.add("prometheus", servers.join("prometheus"))?;
    job.add("alertmanager", servers.join("prometheus-alertmanager"))?;
    job.add("templates", programs::TEMPLATES)?;

    let status = Guest::default().run(&job, |line| println!("{line}"))?;
    ensure!(status == 0, "the Compose test failed");
    println!("compose: 1 passed, 0 failed");
    Ok(())
}
