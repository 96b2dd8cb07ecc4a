//! Names of processes, containers and rules are untrusted. These functions keep them text.

use std::borrow::Cow;

/// Longer names are cut, so that no outsider decides how much memory a record takes.
pub const MAX_NAME_BYTES: usize = 255;

/// A name from outside, as bounded UTF-8.
pub fn name(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    text[..text.floor_char_boundary(MAX_NAME_BYTES)].to_owned()
}

/// Controls, line separators and the marks that hide or reorder text.
fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

pub fn is_printable_ascii(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}

/// `text` on one line, with whatever a terminal would obey spelled out as an escape.
pub fn plain(text: &str) -> Cow<'_, str> {
    if is_printable_ascii(text) || !text.contains(is_unprintable) {
        return Cow::Borrowed(text);
    }
    let spell = |c: char| if is_unprintable(c) { c.escape_default().to_string() } else { c.to_string() };
    Cow::Owned(text.chars().map(spell).collect())
}

/// `word` as one shell argument on one line.
pub fn shell_word(word: &str) -> Cow<'_, str> {
    if !word.is_empty()
        && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./:,=@+".contains(&byte))
    {
        return Cow::Borrowed(word);
    }
    if !word.contains(is_unprintable) {
        return Cow::Owned(format!("'{}'", word.replace('\'', r"'\''")));
    }
    // With every other byte in octal, a shell that lacks $'…' still reads one harmless word.
    let spell = |byte: u8| match byte {
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    Cow::Owned(format!("$'{}'", word.bytes().map(spell).collect::<String>()))
}

/// JSON in which nothing that a terminal obeys is left raw. serde_json escapes only the C0 controls.
pub fn json_for_terminal(json: &str) -> Cow<'_, str> {
    let is_raw = |c: char| c != '\n' && is_unprintable(c);
    if json.bytes().all(|byte| byte < 0x7f) {
        return json.into();
    }
    json.chars().map(|c| if is_raw(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() }).collect()
}

/// The candidate that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored = candidates.into_iter().map(|candidate| (strsim::jaro(word, candidate), candidate));
    scored
        .filter(|(score, _)| *score > 0.7)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// `*` stands for any text.
pub fn matches_pattern(pattern: &str, text: &str) -> bool {
    // Most names differ in their first byte, and every process of every look is asked about.
    if !pattern.starts_with('*') && pattern.as_bytes().first() != text.as_bytes().first() {
        return false;
    }
    let Some((head, tail)) = pattern.split_once('*') else { return pattern == text };
    let (middle, tail) = tail.rsplit_once('*').unwrap_or(("", tail));
    let rest = text.strip_prefix(head).and_then(|rest| rest.strip_suffix(tail));
    rest.and_then(|rest| middle.split('*').try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)))
        .is_some()
}

/// "1 port", "2 ports".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: [&str; 7] = ["web", "", "a b", "it's", "$(id)`id`;\"", "two\nlines'", "\x1b[31m\u{202e}é"];

    #[test]
    fn a_shell_reads_each_word_back_unchanged() {
        for word in HOSTILE {
            let script = format!("printf %s {}", shell_word(word));
            assert!(!script.contains(is_unprintable), "{script:?}");
            let output = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, word.as_bytes());
        }
    }

    #[test]
    fn plain_text_holds_nothing_that_a_terminal_obeys() {
        assert_eq!(plain("a\n\x1b[2Jé\u{202e}"), r"a\n\u{1b}[2Jé\u{202e}");
    }

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, text) in
            [("web", "web"), ("ci-*", "ci-7"), ("*", ""), ("a*b*c", "a-b-c"), ("*b*", "abc")]
        {
            assert!(matches_pattern(pattern, text), "{pattern} {text}");
        }
        for (pattern, text) in [("web", "web2"), ("ab*bc", "abc"), ("a*x*c", "a-b-c")] {
            assert!(!matches_pattern(pattern, text), "{pattern} {text}");
        }
    }

    #[test]
    fn a_long_name_is_cut_between_characters() {
        assert_eq!(name("é".repeat(200).as_bytes()).len(), 254);
    }
}
