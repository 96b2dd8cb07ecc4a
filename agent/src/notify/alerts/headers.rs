//! Headers for webhook calls, from a file, so that no token is in a command line or a variable.

use std::net::Ipv6Addr;
use std::path::Path;

use hyper::Uri;
use hyper::header::{HeaderName, HeaderValue};
use hyper::http::uri::Authority;

const MAX_BYTES: u64 = 64 << 10;
const NO_HEADER: &str = "is no header; write it like Authorization: Bearer TOKEN";
const NO_SECTION: &str =
    "does not name one host; write it like [example.com] or [example.com:8443], with no path";

/// With the section that it is in, if any.
pub type Header = (Option<Section>, HeaderName, HeaderValue);

/// `[host]`, perhaps with a scheme or a port, which then must be the URL's too.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Section {
    pub line: usize,
    scheme: Option<String>,
    host: String,
    port: Option<u16>,
}

impl Section {
    fn parse(name: &str, line: usize) -> Option<Self> {
        let name = name.trim().to_lowercase();
        let name = if name.parse::<Ipv6Addr>().is_ok() { format!("[{name}]") } else { name };
        let (scheme, rest) = name.split_once("://").map_or((None, &*name), |(own, rest)| (Some(own), rest));
        let authority: Authority = rest.trim_end_matches('/').parse().ok()?;
        let host = authority.host();
        let port = authority.port_u16();
        let is_host = !host.is_empty() && host.chars().all(|c| c.is_alphanumeric() || "-_.:[]".contains(c));
        let is_whole = authority == *port.map_or(host.to_owned(), |port| format!("{host}:{port}"));
        (is_host && is_whole && matches!(scheme, None | Some("http" | "https"))).then(|| Self {
            line,
            scheme: scheme.map(str::to_owned),
            host: host.to_owned(),
            port,
        })
    }

    pub fn is_for(&self, url: &Uri) -> bool {
        let usual_port = if url.scheme_str() == Some("https") { 443 } else { 80 };
        url.host().is_some_and(|host| host.eq_ignore_ascii_case(&self.host))
            && self.scheme.as_deref().is_none_or(|scheme| url.scheme_str() == Some(scheme))
            && self.port.is_none_or(|port| port == url.port_u16().unwrap_or(usual_port))
    }
}

/// An error never quotes the file.
pub fn read(path: &Path) -> Result<Vec<Header>, String> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path).map(|file| std::io::Read::take(file, MAX_BYTES + 1));
    match file.and_then(|mut file| std::io::Read::read_to_end(&mut file, &mut bytes)) {
        Ok(length) if length as u64 > MAX_BYTES => {
            Err(format!("{} is over 64 KiB, so it is no file of headers", path.display()))
        }
        Ok(_) => parse(&encoding_rs::UTF_8.decode(&bytes).0)
            .map_err(|(line, problem)| format!("line {line} of {} {problem}", path.display())),
        Err(error) => Err(format!("cannot read the headers in {}: {error}", path.display())),
    }
}

fn parse(text: &str) -> Result<Vec<Header>, (usize, &'static str)> {
    let mut headers = Vec::new();
    let mut section = None;
    for (line, number) in text
        .lines()
        .map(str::trim)
        .zip(1_usize..)
        .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
    {
        if let Some(name) = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            section = Some(Section::parse(name, number).ok_or((number, NO_SECTION))?);
            continue;
        }
        let pair = line
            .split_once(':')
            .and_then(|(name, value)| Some((name.trim().parse().ok()?, value.trim().parse().ok()?)));
        let (name, value) = pair.ok_or((number, NO_HEADER))?;
        headers.push((section.clone(), name, value));
    }
    Ok(headers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_section_is_for_one_host() {
        let headers =
            parse("# ours\r\nAuthorization: Bearer a:b \r\n\r\n[Chat.example.com]\r\nX-Key:1").unwrap();
        let show = |(section, name, value): &Header| {
            format!("{:?} {name} {value:?}", section.as_ref().map(|it| &it.host))
        };
        let shown = Vec::from_iter(headers.iter().map(show));
        assert_eq!(shown, [r#"None authorization "Bearer a:b""#, r#"Some("chat.example.com") x-key "1""#]);
        assert_eq!(parse("A: b\nBearer secret").unwrap_err(), (2, NO_HEADER));
    }

    #[test]
    fn a_section_may_name_a_scheme_and_a_port() {
        for (name, url, is_for_it) in [
            ("a.test", "http://u:p@A.test:9093/x", true),
            ("a.test:9093", "http://a.test:9093/x", true),
            ("a.test:9093", "http://a.test:9094/x", false),
            ("a.test:443", "https://a.test/x", true),
            ("HTTP://a.test/", "http://a.test:9093/x", true),
            ("https://a.test", "http://a.test/x", false),
            ("::1", "http://[::1]:9093/", true),
            ("[::1]:9093", "http://[::1]:9093/", true),
            ("a.test", "http://b.a.test/", false),
        ] {
            assert_eq!(Section::parse(name, 1).unwrap().is_for(&url.parse().unwrap()), is_for_it, "{name}");
        }
        for name in ["", "*.test", "a.test,b.test", "a.test/x", "a.test:99999", "u@a.test", "ftp://a.test"] {
            assert_eq!(parse(&format!("[{name}]")).unwrap_err(), (1, NO_SECTION), "{name}");
        }
    }
}
