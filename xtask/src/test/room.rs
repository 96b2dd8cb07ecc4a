//! Whether the disk can take the wide run, which would otherwise find out after hours.

use anyhow::{Result, ensure};

use crate::{files, paths};

/// Each directory's share, with what is there already.
pub fn check_for_the_wide_run() -> Result<()> {
    let needs = [(paths::target(""), 15 << 30), (paths::cache("")?, 15 << 30)];
    let mut by_disk = std::collections::BTreeMap::new();
    for (directory, bytes) in needs {
        let used = files::disk_usage(&directory)?;
        let wanted = by_disk.entry(rustix::fs::stat(&directory)?.st_dev).or_insert(0);
        *wanted += u64::saturating_sub(bytes, used);
        let disk = rustix::fs::statvfs(&directory)?;
        let free = disk.f_bavail * disk.f_frsize;
        ensure!(
            free >= *wanted,
            "the wide run needs {} GiB more on the disk of {}, which has {}; make room, or set \
             CARGO_TARGET_DIR and XDG_CACHE_HOME",
            wanted.div_ceil(1 << 30),
            directory.display(),
            free >> 30
        );
    }
    Ok(())
}
