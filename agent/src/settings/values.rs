//! One parser for each kind of value, wherever it was given. An error says how to write it.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;

use crate::model::{Api, Kind, Mode, Protocol, text};
use crate::notify::alerts::formats::Format;
use crate::notify::alerts::webhook::WebhookUrl;
use crate::sources::probes::Hook;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

fn quote(value: &str) -> String {
    format!("\"{}\"", text::name(value.as_bytes()))
}

pub fn listen(value: &str) -> Result<SocketAddr, String> {
    let parse = || {
        let (host, port) = value.rsplit_once(':')?;
        // A chart cannot know the family of the node's address, so it puts either in brackets.
        let address: IpAddr = match host.trim_start_matches('[').trim_end_matches(']') {
            "" => Ipv4Addr::UNSPECIFIED.into(),
            name if name.eq_ignore_ascii_case("localhost") => Ipv4Addr::LOCALHOST.into(),
            address => address.parse().ok()?,
        };
        Some(SocketAddr::new(address, port.parse().ok()?))
    };
    parse().ok_or_else(|| {
        format!(
            "{} is not an IP address and a port; write it like 127.0.0.1:19642 or [::]:19642",
            quote(value)
        )
    })
}

pub fn respell_listen(value: &str) -> String {
    listen(value).map(|address| address.to_string()).unwrap_or_default()
}

fn duration(value: &str, shortest: Duration) -> Result<Duration, String> {
    // In capitals, M would be months.
    let lower = value.to_lowercase();
    match humantime::parse_duration(&lower) {
        Ok(duration) if (shortest..=DAY).contains(&duration) => Ok(duration),
        Ok(_) => {
            Err(format!("{} is out of range; give from {} to 24h", quote(value), spell_duration(shortest)))
        }
        Err(_) => {
            let (number, unit) =
                lower.split_at(lower.find(|c: char| !c.is_ascii_digit()).unwrap_or(lower.len()));
            let units = [("seconds", "s"), ("minutes", "m"), ("hours", "h"), ("millis", "ms")];
            let meant = text::nearest(unit.trim(), units.map(|(long, _)| long));
            let unit = units.iter().find(|(long, _)| Some(*long) == meant).map_or("s", |(_, short)| short);
            let advice = match number.len() {
                1..=5 => format!("the nearest is \"{number}{unit}\""),
                _ => "write it like \"10s\", \"2m\" or \"500ms\"".to_owned(),
            };
            Err(format!("{} is not a duration; {advice}", quote(value)))
        }
    }
}

pub fn grace(value: &str) -> Result<Duration, String> {
    duration(value, Duration::ZERO)
}

pub fn interval(value: &str) -> Result<Duration, String> {
    duration(value, Duration::from_millis(100))
}

/// For a span that may be long, where `M` could be minutes or months.
pub fn refuse_capital_m(value: &str) -> Result<(), String> {
    match value.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        true => Err(format!("M in {} could be minutes or months; write min or months", quote(value))),
        false => Ok(()),
    }
}

pub fn age(value: &str) -> Result<Duration, String> {
    refuse_capital_m(value)?;
    let age = humantime::parse_duration(&value.to_lowercase())
        .ok()
        .filter(|age| (DAY / 24..=DAY * 3660).contains(age));
    age.ok_or_else(|| {
        format!("{} is not a time from an hour to ten years; write it like \"30d\"", quote(value))
    })
}

pub fn number(value: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    let number = value.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| {
        format!("{} is out of range; give a number from {} to {}", quote(value), range.start(), range.end())
    })
}

/// `on`, or for one kind `stale_forward=on`.
pub fn mode(value: &str) -> Result<(Option<Kind>, Mode), String> {
    let lower = value.to_lowercase().replace('-', "_");
    let (kind, mode) =
        lower.split_once('=').map_or((None, &*lower), |(kind, mode)| (Some(kind.trim()), mode.trim()));
    let named = |name: &str| {
        let names = Vec::from_iter(Kind::ALL.iter().map(|kind| kind.name())).join(", ");
        Kind::ALL
            .iter()
            .copied()
            .find(|kind| kind.name() == name)
            .ok_or(format!("there is no kind {}; choose from {names}", quote(name)))
    };
    let mode = match mode {
        "off" | "false" => Mode::Off,
        "dry_run" => Mode::DryRun,
        "on" | "true" => Mode::On,
        _ => {
            return Err(format!(
                "{} is no mode; write off, dry-run or on, or for one kind stale_forward=on",
                quote(value)
            ));
        }
    };
    Ok((kind.map(named).transpose()?, mode))
}

/// A kind's own mode beats the one for all, in whichever order they are given.
pub fn modes(given: &[(Option<Kind>, Mode)]) -> BTreeMap<Kind, Mode> {
    let last = |kind: Option<Kind>| given.iter().rfind(|(own, _)| *own == kind).map(|(_, mode)| *mode);
    let modes = Kind::ALL.iter().filter_map(|kind| Some((*kind, last(Some(*kind)).or(last(None))?)));
    modes.filter(|(_, mode)| *mode != Mode::Off).collect()
}

pub fn optional_file(value: &str) -> Result<Option<PathBuf>, String> {
    (!value.is_empty()).then(|| directory(value)).transpose()
}

pub fn group(value: &str) -> Result<Option<String>, String> {
    if value.contains([' ', ',', ':']) {
        return Err("give one group's name or number".to_owned());
    }
    Ok(Some(value.to_owned()).filter(|name| !name.is_empty()))
}

pub fn spell_duration(duration: Duration) -> String {
    match duration.subsec_millis() {
        0 => format!("{}s", duration.as_secs()),
        _ => format!("{}ms", duration.as_millis()),
    }
}

pub fn respell_duration(value: &str) -> String {
    grace(value).map(spell_duration).unwrap_or_default()
}

pub fn directory(value: &str) -> Result<PathBuf, String> {
    if value.is_empty() {
        Err("it is empty; give a path, such as /run/portleak".to_owned())
    } else if value.starts_with('~') {
        Err(format!("only a shell knows the ~ in {}; give the full path", quote(value)))
    } else {
        Ok(value.into())
    }
}

pub fn directory_or_off(value: &str) -> Result<Option<PathBuf>, String> {
    let is_answer = ["yes", "no", "none", "null", "0", "1"].contains(&value.to_lowercase().as_str());
    match switch(value) {
        Ok(false) => Ok(None),
        Err(_) if !is_answer => directory(value).map(Some),
        _ => Err(format!("{} is no directory; give a path, or off", quote(value))),
    }
}

pub fn node_name(value: &str) -> String {
    if value.is_empty() {
        text::name(rustix::system::uname().nodename().to_bytes())
    } else {
        text::name(value.as_bytes())
    }
}

pub fn port_range(value: &str) -> Result<(RangeInclusive<u16>, Option<Protocol>), String> {
    let parse = || {
        let (numbers, protocol) = match value.split_once('/') {
            Some((numbers, protocol)) => (numbers, Some(Protocol::from_name(protocol.trim())?)),
            None => (value, None),
        };
        let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
        let range = first.trim().parse().ok()?..=last.trim().parse().ok()?;
        (!range.is_empty() && *range.start() > 0).then_some((range, protocol))
    };
    parse().ok_or_else(|| {
        format!("{} is not a port from 1 to 65535; write it like 80, 53/udp or 8000-8099/tcp", quote(value))
    })
}

/// One that can match no name would leave unprotected what it was meant to protect.
pub fn pattern(value: &str) -> Result<String, String> {
    let next = match value.chars().find(|c| !c.is_alphanumeric() && !"*-_.:@+".contains(*c)) {
        None if value.is_empty() => {
            return Err("a name is empty; give one, or a pattern such as ci-*".to_owned());
        }
        None if value.starts_with(".*") || value.contains("-.*") || value.contains("_.*") => {
            "it is no regular expression, so write * for .*".to_owned()
        }
        None => return Ok(value.to_owned()),
        Some('/') => "give the container's or the pod's name alone, without a /".to_owned(),
        Some(odd) => format!("take out {odd:?}: commas separate names, and only * is a wildcard"),
    };
    Err(format!("{} matches no name; {next}", quote(value)))
}

pub fn namespace(value: &str) -> Result<String, String> {
    let pattern = pattern(value)?;
    match value.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '*')) {
        true => Ok(pattern),
        false => Err(format!(
            "{} matches no namespace; use only a to z in lower case, digits, - and *",
            quote(value)
        )),
    }
}

/// Whether what follows a separator is another webhook, and not more of a URL.
pub fn begins_webhook(text: &str) -> bool {
    let text = text.trim().to_lowercase();
    text.contains("://") || text.starts_with("pagerduty=")
}

/// `URL` or `FORMAT=URL`, and for PagerDuty also `pagerduty=KEY`.
pub fn webhook(value: &str) -> Result<WebhookUrl, String> {
    let (format, value) =
        match value.split_once('=').filter(|(name, _)| name.bytes().all(|byte| byte.is_ascii_alphabetic())) {
            Some((name, rest)) => {
                let known = Format::NAMED.into_iter().find(|(own, _)| own.eq_ignore_ascii_case(name));
                (
                    known
                        .ok_or_else(|| {
                            format!(
                                "there is no format {}; choose from slack, teams, discord, pagerduty",
                                quote(name)
                            )
                        })?
                        .1,
                    rest,
                )
            }
            None => (Format::Json, value),
        };
    if value.split([';', '|']).skip(1).any(begins_webhook) {
        return Err("two webhooks are joined by ; or |; put a comma between them".to_owned());
    }
    let is_bare_key = format == Format::PagerDuty && !value.contains(['/', '@']);
    if is_bare_key && value.contains([',', ';', ' ']) {
        return Err("that is more than one PagerDuty key; write pagerduty=KEY for each".to_owned());
    }
    let url = WebhookUrl {
        uri: url(&if is_bare_key {
            format!("https://{value}@events.pagerduty.com/v2/enqueue")
        } else {
            value.to_owned()
        })?,
        format,
    };
    match format == Format::PagerDuty && url.routing_key().is_none() {
        true => Err("PagerDuty needs the integration key; write pagerduty=KEY, or pagerduty=https://KEY@HOST/v2/enqueue".to_owned()),
        false => Ok(url),
    }
}

/// Without its secret part.
pub fn respell_webhook(value: &str) -> String {
    webhook(value).map(|url| url.to_string()).unwrap_or_default()
}

fn url(value: &str) -> Result<hyper::Uri, String> {
    let has_good_port = |url: &hyper::Uri| {
        let authority = url.authority().map_or("", |authority| authority.as_str());
        url.port_u16().is_some() || url.host().is_some_and(|host| authority.ends_with(host))
    };
    let url = value.parse::<hyper::Uri>().ok().filter(|url| {
        matches!(url.scheme_str(), Some("http" | "https"))
            && url.host().is_some_and(|host| !host.is_empty())
            && has_good_port(url)
    });
    url.ok_or_else(|| {
        let start: String = value.split_inclusive('/').take(if value.contains("://") { 3 } else { 1 }).collect();
        let start = start.rsplit('@').next().unwrap_or_default();
        format!("the URL that begins {} is not an http or https URL; write it like https://hooks.example.com/path", quote(start))
    })
}

/// Whether what follows a comma is another engine, and not more of a path.
pub fn begins_engine(text: &str) -> bool {
    text.contains('=') || text.trim().starts_with('/')
}

pub fn engine(value: &str) -> Result<(Api, String), String> {
    let parse = || {
        let (kind, path) = value.split_once('=')?;
        let api = [Api::Docker, Api::Containerd, Api::Cri]
            .into_iter()
            .find(|api| api.source().eq_ignore_ascii_case(kind.trim()))?;
        let path = path.trim().trim_start_matches("unix://");
        let has_another = path.contains('=') && path.contains([' ', ';']);
        (path.starts_with('/') && !has_another).then(|| (api, path.to_owned()))
    };
    parse().ok_or_else(|| {
        format!(
            "{} names no engine; write docker=, containerd= or cri= and then the socket's absolute path, with a comma before the next",
            quote(value)
        )
    })
}

pub fn hook(value: &str) -> Result<Hook, String> {
    Hook::from_str(value, true).map_err(|_| {
        let names: Vec<String> = Hook::value_variants()
            .iter()
            .filter_map(|hook| Some(hook.to_possible_value()?.get_name().to_owned()))
            .collect();
        format!("there is no hook {}; choose from {}", quote(value), names.join(", "))
    })
}

pub fn log_level(value: &str) -> Result<log::LevelFilter, String> {
    value
        .parse()
        .map_err(|_| format!("there is no level {}; choose from error, warn, info, debug", quote(value)))
}

pub fn switch(value: &str) -> Result<bool, String> {
    match value.to_lowercase().as_str() {
        "enabled" | "true" | "on" => Ok(true),
        "disabled" | "false" | "off" => Ok(false),
        _ => Err(format!("{} is no choice; write enabled or disabled", quote(value))),
    }
}
