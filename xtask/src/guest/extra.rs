//! Programs that too few cases need for them to be in the image.

use anyhow::Result;

use super::Job;
use super::cluster::Release;
use super::image::build_as_root;
use crate::arch::Arch;
use crate::{dist, first_release, tools};

const RECIPE: &str = include_str!("fetch-package.sh");

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Extra {
    #[default]
    None,
    Nomad,
    Runsc,
    Incus,
    Firewalld,
    /// ufw, fail2ban, ipset and ipvsadm
    Firewalls,
    Compose,
    /// No program, but a kernel that is locked down
    Lockdown,
    /// What `cargo xtask dist` wrote. On amd64 also the first release, rpm, a registry and skopeo
    Dist,
    /// The guest is the node of a cluster
    Kubernetes,
    #[value(name = "kubernetes-1.17")]
    Dockershim,
}

impl Extra {
    pub fn kubernetes(self) -> Option<Release> {
        match self {
            Self::Kubernetes => Some(Release::Newest),
            Self::Dockershim => Some(Release::Dockershim),
            _ => None,
        }
    }

    /// Adds its programs to a job that [`Job::python`] made.
    pub fn add_to(self, job: &Job, arch: Arch) -> Result<()> {
        let debian = |package: &str| {
            let title = format!("Fetching {package} from Debian");
            let directory = build_as_root(&format!("package-{package}"), RECIPE, &[package], &title)?;
            job.add("packages.tar", directory.join("files.tar")).map(drop)
        };
        match self {
            Self::None | Self::Lockdown | Self::Dockershim => Ok(()),
            // For kube-proxy's IPVS mode. A cluster brings the rest.
            Self::Kubernetes => debian("ipset"),
            Self::Nomad => {
                let nomad = tools::conda("nomad", &["nomad=1.11.3"])?.join("nomad");
                job.add("overlay/usr/local/bin/nomad", nomad).map(drop)
            }
            Self::Runsc => debian("runsc"),
            Self::Incus => debian("incus-base"),
            Self::Firewalld => debian("firewalld"),
            Self::Firewalls => debian("ufw,fail2ban,ipset,ipvsadm"),
            Self::Compose => {
                // Its case runs the manual's own recipe.
                job.add("docs/cli.md", crate::paths::repo("docs/cli.md"))?;
                debian("docker-compose")
            }
            Self::Dist if arch != Arch::Amd64 => job.add("dist", dist::directory()).map(drop),
            Self::Dist => {
                job.add("dist", dist::directory())?.add("first-release", first_release::build()?)?;
                debian("rpm,docker-registry,skopeo")
            }
        }
    }
}
