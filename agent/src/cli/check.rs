//! `portleak run --check`

use std::path::Path;

use anyhow::{Result, anyhow, ensure};

use super::{Exit, screen};
use crate::notify::alerts::headers;
use crate::settings::Settings;
use crate::sources::systemd::{UNIT, Unit};

pub fn run(settings: &Settings) -> Result<Exit> {
    if let Some(file) = &settings.headers_file {
        check_headers(settings, file)?;
    }
    let history = settings.history.iter().map(|history| ("history_dir", &history.directory));
    for (key, directory) in history
        .chain([("state_dir", &settings.state_dir)])
        .filter(|(key, _)| settings.is_from_default_file(key))
    {
        let shown = directory.display();
        ensure!(
            Unit::read().is_none_or(|unit| unit.may_write(directory)),
            "{key}: {UNIT} may not write in {shown}; take the key out, or add ReadWritePaths={shown} with `systemctl edit portleak`"
        );
    }
    screen::print(&settings.describe()).map(|()| Exit::Fine)
}

/// A section for no webhook is no error, since nodes with different webhooks may share the file.
fn check_headers(settings: &Settings, file: &Path) -> Result<()> {
    let headers = headers::read(file).map_err(|problem| anyhow!(problem))?;
    let mut sections = Vec::from_iter(headers.into_iter().filter_map(|(section, ..)| section));
    sections.dedup();
    for section in sections {
        if !settings.webhooks.iter().chain(&settings.broken_webhooks).any(|url| section.is_for(&url.uri)) {
            screen::remark(&format!(
                "warning: line {} of {} names the host of no webhook, so its headers are never sent",
                section.line,
                file.display()
            ));
        }
    }
    Ok(())
}
