//! Whether KVM can run our guests.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use crate::shell::{self, Run};

/// A /dev/kvm proves little: it may be closed to this user, or be a nested kind that boots only kernels made
/// for it. So this boots `kernel` with no disk, and sees whether it gets as far as asking for one.
pub fn works(qemu: &Path, kernel: &Path) -> bool {
    static WORKS: OnceLock<bool> = OnceLock::new();
    *WORKS.get_or_init(|| {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let in_hardware = cpuinfo.split_whitespace().any(|flag| flag == "vmx" || flag == "svm");
        let boots = || {
            shell::command("timeout")
                .arg("10")
                .arg(qemu)
                .args(["-accel", "kvm", "-cpu", "host", "-m", "512", "-nodefaults", "-display", "none"])
                .args([
                    "-no-reboot",
                    "-serial",
                    "stdio",
                    "-append",
                    "console=ttyS0 quiet panic=-1",
                    "-kernel",
                ])
                .arg(kernel)
                .read()
                .is_ok_and(|console| console.contains("Unable to mount root"))
        };
        in_hardware && fs::File::options().read(true).write(true).open("/dev/kvm").is_ok() && boots()
    })
}
