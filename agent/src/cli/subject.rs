//! What `why` and `history` are asked about, as people type it.

use anyhow::{Result, anyhow, ensure};

use crate::model::{PortPattern, Protocol, Subject, Surroundings};
use crate::sources::systemd;

/// A short id may be all digits, but no port has twelve.
const SHORT_ID: usize = 12;
const SCHEMES: [(&str, u16); 10] = [
    ("http", 80),
    ("ws", 80),
    ("https", 443),
    ("wss", 443),
    ("ssh", 22),
    ("postgres", 5432),
    ("postgresql", 5432),
    ("mysql", 3306),
    ("redis", 6379),
    ("mongodb", 27017),
];

/// No container's name has a colon or a comma.
fn is_port(word: &str) -> bool {
    let number = word.trim().split('/').next().unwrap_or_default();
    word.contains([':', ','])
        || (number.len() < SHORT_ID && number.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-'))
}

/// Whether a first word that is no command can only be meant for `why`.
pub fn is_for_why(word: &str) -> bool {
    !word.is_empty() && !word.starts_with('-') && (is_port(word) || word.contains(['.', '/']))
}

/// The host and the port of a URL, or else the word as it is. A URL may have a password, so no message quotes it.
fn without_url(word: &str) -> Result<String> {
    let Some((scheme, rest)) = word.split_once("://") else { return Ok(word.to_owned()) };
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let place = authority.rsplit('@').next().unwrap_or_default();
    let protocol = Protocol::from_name(scheme).unwrap_or(Protocol::Tcp);
    let usual =
        SCHEMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(scheme)).map(|(_, port)| port.to_string());
    let (host, port) = match place.rsplit_once(':').filter(|_| !place.ends_with(']')) {
        Some((host, port)) => (host, port.parse::<u16>().ok().map(|port| port.to_string())),
        None => (place, usual),
    };
    let port = port.ok_or_else(|| anyhow!("the URL has no port that portleak can tell; give the port"))?;
    // A name is not looked up: it stands for this host.
    let is_address = host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok();
    Ok(format!("{}:{port}/{protocol}", if is_address || is_localhost(place) { host } else { "" }))
}

fn is_localhost(place: &str) -> bool {
    place.split(':').next().is_some_and(|host| host.eq_ignore_ascii_case("localhost"))
}

/// Also says whether it is `localhost`, which a client of the host's dials in either family.
pub fn parse(words: &[String]) -> Result<(Subject, bool)> {
    let words: Vec<String> = words.iter().map(|word| without_url(word)).collect::<Result<_>>()?;
    if let Some(name) = words.iter().find(|word| !is_port(word)) {
        ensure!(words.len() == 1, "{name} is no port; give either ports, or the name of one container");
        return Ok((Subject::Container(name.clone()), false));
    }
    let parse = |word: &str| {
        let pattern: PortPattern =
            word.parse().map_err(|problem| anyhow!("invalid value '{word}': {problem}"))?;
        Ok(PortPattern { address: pattern.address.filter(|_| !is_localhost(word)), ..pattern })
    };
    let each = || words.iter().flat_map(|word| word.split(','));
    Ok((Subject::of_ports(each().map(parse).collect::<Result<_>>()?), each().all(is_localhost)))
}

/// What a name that is no container's stands for: a Compose service, or a systemd unit.
pub fn resolve(name: &str, surroundings: &Surroundings) -> Option<Subject> {
    let residents = surroundings.residents.iter().filter(|it| {
        it.compose
            .as_ref()
            .is_some_and(|own| *own.service == *name || format!("{}/{}", own.project, own.service) == name)
    });
    let ids = Vec::from_iter(residents.map(|it| &it.owner.id));
    if let [only] = ids[..] {
        return Some(Subject::Container(only.to_string()));
    }
    let is_its = |unit: &String| *unit == name || unit.strip_suffix(".service") == Some(name);
    let claims = surroundings.ports.ports.iter().filter(|claim| {
        claim.owner.as_ref().is_some_and(|owner| ids.contains(&&owner.id))
            || claim.holders.iter().flat_map(|it| &it.unit).any(is_its)
    });
    let mut ports = Vec::from_iter(claims.map(|claim| claim.ports().first_port()));
    let sockets = systemd::socket_units()
        .into_iter()
        .filter(|it| is_its(&it.name) || it.service.as_ref().is_some_and(is_its));
    ports.extend(sockets.map(|unit| unit.port));
    ports.sort();
    ports.dedup();
    (!ports.is_empty()).then(|| Subject::of_ports(ports.into_iter().map(Into::into).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_stands_for_its_port() {
        let read =
            |word: &str| parse(&[word.to_owned()]).map(|(subject, is_local)| (subject.to_string(), is_local));
        for (word, meaning, is_local) in [
            ("localhost:9000", "port 9000", true),
            ("http://LOCALHOST/a,b", "port 80/tcp", true),
            ("https://shop.example/cart?x=1:2", "port 443/tcp", false),
            ("postgres://me:secret@[::1]", "port [::1]:5432/tcp", false),
            ("udp://192.0.2.1:53", "port 192.0.2.1:53/udp", false),
            ("api.service", "container api.service", false),
        ] {
            assert_eq!(read(word).unwrap(), (meaning.to_owned(), is_local));
        }
        assert!(!read("gopher://me:secret@host").unwrap_err().to_string().contains("secret"));
    }
}
