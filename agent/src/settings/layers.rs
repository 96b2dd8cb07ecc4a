//! Each setting's text, and where it came from.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::{Result, anyhow, bail, ensure};

use super::table::{SETTINGS, Setting, Shape};
use crate::model::text;

const MAX_LIST: usize = 1000;

#[derive(Debug)]
pub(super) enum Origin {
    Default,
    File {
        path: String,
        line: usize,
    },
    /// A variable or a flag, by its name.
    Named(String),
}

#[derive(Debug)]
struct Given {
    values: Vec<String>,
    origin: Origin,
}

#[derive(Debug, Default)]
pub(super) struct Layers(BTreeMap<&'static str, Given>);

impl Layers {
    pub fn set(&mut self, setting: &Setting, values: Vec<String>, origin: Origin) {
        let values = match setting.shape {
            Shape::One { .. } => values,
            Shape::List { begins_value } => {
                values.iter().flat_map(|list| split(list, begins_value)).collect()
            }
        };
        let values = values.iter().map(|value| value.trim().to_owned()).collect();
        self.0.insert(setting.key, Given { values, origin });
    }

    /// Lays the variables and the flags over the file, and fills the rest with defaults.
    pub fn under(
        mut self,
        variables: &BTreeMap<String, String>,
        flags: impl Fn(&str) -> Vec<String>,
    ) -> Result<Self> {
        refuse_misspelt(variables)?;
        for setting in SETTINGS {
            let flagged = flags(setting.key);
            let variable = variables.get(&setting.variable()).filter(|value| !value.trim().is_empty());
            if !flagged.is_empty() {
                self.set(setting, flagged, Origin::Named(format!("--{}", setting.long_flag())));
            } else if let Some(value) = variable {
                self.set(setting, vec![value.clone()], Origin::Named(setting.variable()));
            } else if !self.0.contains_key(setting.key) {
                let values = match setting.shape {
                    Shape::One { default } => vec![default.to_owned()],
                    Shape::List { .. } => Vec::new(),
                };
                self.set(setting, values, Origin::Default);
            }
        }
        Ok(self)
    }

    pub fn origin(&self, key: &str) -> &Origin {
        self.0.get(key).map_or(&Origin::Default, |given| &given.origin)
    }

    pub fn list<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>> {
        let given = self.0.get(key).ok_or_else(|| anyhow!("there is no setting {key}"))?;
        let place = match &given.origin {
            Origin::Default => "default".to_owned(),
            Origin::File { path, line } => format!("{path}, line {line}: {key}"),
            Origin::Named(name) => name.clone(),
        };
        ensure!(given.values.len() <= MAX_LIST, "{place}: there are more than {MAX_LIST} values; give fewer");
        given
            .values
            .iter()
            .map(|value| parse(value).map_err(|problem| anyhow!("{place}: {problem}")))
            .collect()
    }

    pub fn one<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<T> {
        self.list(key, parse)?.pop().ok_or_else(|| anyhow!("{key} has no value; give it one"))
    }

    pub fn describe(&self) -> String {
        let mut out = String::new();
        for setting in SETTINGS {
            let Some(given) = self.0.get(setting.key) else { continue };
            let quote = |value: &String| serde_json::Value::from((setting.spell)(value)).to_string();
            let values = Vec::from_iter(given.values.iter().map(quote)).join(", ");
            let value = if setting.is_list() { format!("[{values}]") } else { values };
            let origin = match &given.origin {
                Origin::Default => "default",
                Origin::File { .. } => "config file",
                Origin::Named(name) => name,
            };
            let _ = writeln!(out, "{:<48} # {origin}", text::plain(&format!("{} = {value}", setting.key)));
        }
        out
    }
}

/// Kubernetes sets variables such as PORTLEAK_PORT itself, so only a near miss is a mistake.
fn refuse_misspelt(variables: &BTreeMap<String, String>) -> Result<()> {
    for name in variables.keys() {
        let mut known = SETTINGS.iter().map(Setting::variable);
        if let Some(meant) = known.find(|known| strsim::damerau_levenshtein(known, &name.to_uppercase()) == 1)
        {
            bail!("there is no variable {name}; the nearest is {meant}");
        }
    }
    Ok(())
}

fn split(list: &str, begins_value: fn(&str) -> bool) -> Vec<String> {
    if list.trim().is_empty() {
        return vec![String::new()];
    }
    let mut values: Vec<String> = Vec::new();
    for part in list.split(',').filter(|part| !part.trim().is_empty()) {
        match values.last_mut() {
            Some(value) if !begins_value(part) => *value = format!("{value},{part}"),
            _ => values.push(part.to_owned()),
        }
    }
    values
}
