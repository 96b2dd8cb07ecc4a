//! Throwaway QEMU guests. Probes, engines and firewall rules never touch the machine that runs the tests.

mod cluster;
mod docker;
mod extra;
mod foreign;
mod image;
mod job;
mod kvm;
mod running;

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

pub use self::cluster::Cluster;
pub use self::docker::Docker;
pub use self::extra::Extra;
use self::foreign::Foreign;
pub use self::image::{Image, Kernel};
pub use self::job::Job;
pub use self::running::Running;
use crate::arch::Arch;
use crate::{shell, tools};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Cgroups {
    #[default]
    V2,
    Hybrid,
    V1,
}

/// What to boot. A guest has no network unless `qemu_args` adds one, and its disks are thrown away.
#[derive(Clone, Debug)]
pub struct Guest {
    pub arch: Arch,
    pub kernel: Kernel,
    pub cgroups: Cgroups,
    /// No systemd, and so no engines and only cgroup v2, but a third of the time to boot.
    pub bare: bool,
    /// One CPU whose clock ticks a nanosecond for each instruction, so that timings repeat.
    pub count_instructions: bool,
    pub memory_mib: u32,
    pub time_limit: Duration,
    pub kernel_args: &'static str,
    pub qemu_args: Vec<OsString>,
}

impl Default for Guest {
    fn default() -> Self {
        Self {
            arch: Arch::default(),
            kernel: Kernel::default(),
            cgroups: Cgroups::default(),
            bare: false,
            count_instructions: false,
            memory_mib: 3072,
            time_limit: Duration::from_secs(1800),
            kernel_args: "",
            qemu_args: Vec::new(),
        }
    }
}

impl Guest {
    /// Linux 5.10 with hybrid cgroups. The job has to copy its `overlay` over the root, for Docker 20.10.
    pub fn with_old_docker(job: &Job) -> Result<Self> {
        Docker::V20_10
            .programs()?
            .into_iter()
            .try_for_each(|programs| job.add("overlay", programs).map(drop))?;
        Ok(Self {
            kernel: Kernel::V5_10,
            cgroups: Cgroups::Hybrid,
            kernel_args: Docker::V20_10.kernel_args(),
            ..Self::default()
        })
    }

    /// Runs the job to its end, hands over each line that it prints, and returns its exit status.
    pub fn run(&self, job: &Job, mut on_line: impl FnMut(&str)) -> Result<i32> {
        let mut running = self.start(job)?;
        while let Some(line) = running.next_line() {
            on_line(&line);
        }
        running.wait()
    }

    /// Boots the guest and leaves it running, for a caller that has work of its own meanwhile.
    pub fn start(&self, job: &Job) -> Result<Running> {
        let image = Image::get(self.arch)?;
        let work = tempfile::Builder::new().prefix("portleak-guest-").tempdir()?;
        let job_disk = work.path().join("job.img");
        job.write_disk(&job_disk)?;

        let (kernel, foreign) = (image.kernel(self.kernel)?, Foreign::of(self.arch));
        let mut qemu = match &foreign {
            None => self.amd64_machine(&kernel)?,
            Some(foreign) => foreign.machine(&image.initrd(self.kernel))?,
        };
        let drive = |id: &str, file: &Path| {
            let file = file.display().to_string().replace(',', ",,");
            format!("file={file},format=raw,if=none,snapshot=on,id={id}")
        };
        qemu.args(["-m", &self.memory_mib.to_string(), "-nodefaults", "-display", "none", "-no-reboot"])
            .arg("-kernel")
            .arg(kernel)
            .args(["-append", &self.kernel_command_line(foreign.map_or("ttyS0", |foreign| foreign.console))])
            .args(["-drive", &drive("root", &image.root_disk()), "-drive", &drive("job", &job_disk)])
            .args(&self.qemu_args);
        Running::start(qemu, work, self.time_limit)
    }

    fn amd64_machine(&self, kernel: &Path) -> Result<Command> {
        let program = tools::program("qemu-system-x86_64", "qemu-system-x86")?;
        // Five-level paging and vector instructions only slow emulation down, but a count of instructions
        // should be that of a current CPU.
        let machine = match self.count_instructions {
            true => "-cpu max,la57=off -smp 1 -icount shift=0",
            false if kvm::works(&program, kernel) => "-accel kvm -cpu host -smp 2",
            // One CPU does the most work for a core of the host. But QEMU 7.2 drops the guest's memory barriers
            // unless there is room for a second, and then a disk can miss a request and stall for good.
            false => "-cpu Nehalem -smp 1,maxcpus=2",
        };
        let mut qemu = shell::command(program);
        // These kernels have NVMe built in, so the root disk needs no initrd. The job's disk is not NVMe
        // too, because two of them sometimes swap their names.
        qemu.args(machine.split(' '))
            .args([
                "-device",
                "nvme,drive=root,serial=root",
                "-device",
                "virtio-blk-pci,drive=job,serial=job",
            ])
            .args(["-serial", "chardev:console", "-serial", "chardev:job"]);
        Ok(qemu)
    }

    fn kernel_command_line(&self, console: &str) -> String {
        let init = match (self.bare, self.cgroups) {
            (true, _) => "init=/usr/local/sbin/bare-init",
            (false, Cgroups::V2) => "",
            (false, Cgroups::Hybrid) => {
                "systemd.unified_cgroup_hierarchy=0 SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1"
            }
            (false, Cgroups::V1) => {
                "systemd.unified_cgroup_hierarchy=0 systemd.legacy_systemd_cgroup_controller=1 \
                 SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1"
            }
        };
        let shortcuts = if self.count_instructions { "" } else { "init_on_alloc=0" };
        // norandmaps: the emulator translates a program anew for each address that it is loaded at.
        // no_timer_check: on a busy machine the boot-time check of the timer interrupt fails, and panics.
        // portleak.guest is how the tests know that they may break things here.
        format!(
            "root=/dev/nvme0n1 rw rootwait console={console} quiet panic=-1 mitigations=off no_timer_check \
             cryptomgr.notests norandmaps portleak.guest=1 {shortcuts} {init} {}",
            self.kernel_args
        )
    }
}
