//! The config file, as people really save it.

use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use toml::de::{DeTable, DeValue};

use super::layers::{Layers, Origin};
use super::table::SETTINGS;
use crate::model::text;

pub(super) const DEFAULT_FILE: &str = "/etc/portleak/config.toml";
const MAX_BYTES: u64 = 1 << 20;

pub(super) fn read(path: &Path) -> Result<Layers> {
    let mut bytes = Vec::new();
    std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)).map_err(
        |error| {
            let next = if error.kind() == std::io::ErrorKind::PermissionDenied {
                "run as root"
            } else {
                "check --config"
            };
            anyhow!("cannot read the config file {}: {error}; {next}", path.display())
        },
    )?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "{} is over 1 MiB, so it is no config file; check --config",
        path.display()
    );
    parse(&bytes, &path.display().to_string())
}

pub(super) fn parse(bytes: &[u8], origin: &str) -> Result<Layers> {
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_damaged, "{origin} is not UTF-8 text; save it as UTF-8");
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let line_of = |offset: usize| 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
    let table = DeTable::parse(&text).map_err(|error| {
        let line = line_of(error.span().map_or(0, |span| span.start));
        let hint = hint(text.lines().nth(line - 1).unwrap_or_default());
        anyhow!("{origin}, line {line}: {}; {hint}", error.message().trim_end())
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let mut given = Layers::default();
    for (name, value) in entries {
        let line = line_of(name.span().start);
        let place = format!("{origin}, line {line}");
        let normal = name.get_ref().trim().to_lowercase().replace('-', "_");
        let Some(setting) = SETTINGS.iter().find(|setting| setting.key == normal) else {
            let name = text::name(name.get_ref().as_bytes());
            match text::nearest(&normal, SETTINGS.iter().map(|setting| setting.key)) {
                _ if matches!(value.get_ref(), DeValue::Table(_)) => {
                    bail!("{place}: the file has no sections; take out `{name}`")
                }
                Some(nearest) => bail!("{place}: there is no key `{name}`; the nearest is `{nearest}`"),
                None => bail!("{place}: there is no key `{name}`; `portleak run --check` lists them all"),
            }
        };
        let key = setting.key;
        let values = match value.get_ref() {
            DeValue::Array(items) if setting.is_list() => {
                items.iter().map(|item| scalar(item.get_ref())).collect()
            }
            one => scalar(one).map(|one| vec![one]),
        };
        let wanted = if setting.is_list() { "a list of texts in quotes" } else { "one text in quotes" };
        let values =
            values.ok_or_else(|| anyhow!("{place}: `{key}` has the wrong type; give it {wanted}"))?;
        if let Origin::File { line: first, .. } = given.origin(key) {
            bail!("{place}: `{key}` is already set in line {first}; keep one of the two");
        }
        given.set(setting, values, Origin::File { path: origin.to_owned(), line });
    }
    Ok(given)
}

fn scalar(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => Some(number.to_string()),
        DeValue::Boolean(switch) => Some(switch.to_string()),
        _ => None,
    }
}

fn hint(line: &str) -> String {
    let is_odd = |character: &char| !character.is_ascii_graphic() && !character.is_ascii_whitespace();
    match line.split('#').next().unwrap_or_default().chars().find(is_odd) {
        Some('“' | '”' | '‘' | '’') => "use straight quotes in place of the curly ones".to_owned(),
        Some(odd) if odd.is_whitespace() || text::plain(&odd.to_string()) != odd.to_string() => {
            format!("save it as UTF-8, without the invisible character U+{:04X}", u32::from(odd))
        }
        _ => "write each setting once, as in grace = \"10s\"".to_owned(),
    }
}
