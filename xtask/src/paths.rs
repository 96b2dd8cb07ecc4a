//! Where the checkout and the download cache are.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

/// A path inside the checkout.
pub fn repo(relative: impl AsRef<Path>) -> PathBuf {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask).join(relative)
}

/// A path inside cargo's build directory.
pub fn target(relative: impl AsRef<Path>) -> PathBuf {
    repo(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into())).join(relative)
}

/// A path inside the cache, which outlives checkouts and is always safe to delete.
pub fn cache(relative: impl AsRef<Path>) -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .filter(|directory| !directory.is_empty())
        .map(PathBuf::from)
        .or_else(|| env::home_dir().map(|home| home.join(".cache")))
        .context("there is no home directory for the cache; set XDG_CACHE_HOME")?;
    let directory = base.join("portleak");
    fs::create_dir_all(&directory).with_context(|| format!("cannot create {}", directory.display()))?;
    Ok(directory.join(relative))
}

/// Waits until no other thread or command holds `name`, and holds it until the result is dropped.
pub fn lock(name: &str) -> Result<fs::File> {
    let file = fs::File::create(cache(format!("{name}.lock"))?)?;
    file.lock()?;
    Ok(file)
}

/// The cache's directory `name`, which `fill` fills unless it already has for this very `recipe`.
/// Commands that run side by side wait for each other, and an interrupted attempt is made again.
pub fn cached(name: &str, recipe: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let directory = cache(name)?;
    let _lock = lock(name)?;
    let stamp = directory.join(".recipe");
    if fs::read_to_string(&stamp).is_ok_and(|made_from| made_from == recipe) {
        return Ok(directory);
    }
    if directory.exists() {
        fs::remove_dir_all(&directory).with_context(|| format!("cannot remove {}", directory.display()))?;
    }
    fs::create_dir_all(&directory)?;
    fill(&directory)?;
    fs::write(stamp, recipe)?;
    Ok(directory)
}
