//! Text for people. Everything that goes through here is made plain, and fitted to 100 columns.

use std::borrow::Cow;
use std::time::SystemTime;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::model::{BlindSpot, State, Timestamp, text};

const WIDTH: usize = 100;
const LABEL_WIDTH: usize = 11;
const GAP: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Strong,
    Good,
    Warning,
    Bad,
}

impl From<State> for Tone {
    fn from(state: State) -> Self {
        match state {
            State::Healthy => Self::Plain,
            State::Releasing | State::Unknown => Self::Warning,
            State::Leaked => Self::Bad,
        }
    }
}

fn width(text: &str) -> usize {
    if text.is_ascii() { text.len() } else { text.width() }
}

/// The longest start of `text` that fits.
fn head(text: &str, room: usize) -> &str {
    let mut used = 0;
    let end = text.char_indices().find(|(_, character)| {
        used += character.width().unwrap_or(0);
        used > room
    });
    &text[..end.map_or(text.len(), |(index, _)| index)]
}

fn wrap(text: &str, room: usize) -> Vec<Cow<'_, str>> {
    // Names and options have hyphens, and must stay whole to be copied.
    textwrap::wrap(text, textwrap::Options::new(room).word_splitter(textwrap::WordSplitter::NoHyphenation))
}

pub type Row<const N: usize> = (Tone, [Cow<'static, str>; N]);

pub struct Screen {
    pub text: String,
    pub has_colour: bool,
    /// What ages are counted up to.
    now: Timestamp,
}

impl Screen {
    pub fn plain(now: SystemTime) -> Self {
        Self { text: String::new(), has_colour: false, now: now.into() }
    }

    /// `3m 5s`
    pub fn age(&self, then: Timestamp) -> String {
        Self::between(then, self.now)
    }

    pub fn time_until(&self, then: Timestamp) -> String {
        Self::between(self.now, then)
    }

    fn between(earlier: Timestamp, later: Timestamp) -> String {
        match later.unix_seconds().saturating_sub(earlier.unix_seconds()) {
            seconds @ ..60 => format!("{seconds}s"),
            seconds @ ..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
            seconds @ ..86_400 => format!("{}h {}m", seconds / 3600, seconds % 3600 / 60),
            seconds => format!("{}d {}h", seconds / 86_400, seconds % 86_400 / 3600),
        }
    }

    fn paint(&mut self, tone: Tone, plain: &str) {
        let code = match tone {
            _ if !self.has_colour => return self.text.push_str(plain),
            Tone::Plain => return self.text.push_str(plain),
            Tone::Strong => "1",
            Tone::Good => "32",
            Tone::Warning => "33",
            Tone::Bad => "1;31",
        };
        self.text.extend(["\x1b[", code, "m", plain, "\x1b[0m"]);
    }

    fn pad(&mut self, columns: usize) {
        const SPACES: &str = match str::from_utf8(&[b' '; WIDTH]) {
            Ok(spaces) => spaces,
            Err(_) => "",
        };
        self.text.push_str(&SPACES[..columns.min(WIDTH)]);
    }

    pub fn blank(&mut self) {
        self.text.push('\n');
    }

    /// One line of any length, for streams.
    pub fn line(&mut self, parts: &[(Tone, &str)]) {
        for (tone, part) in parts {
            self.paint(*tone, &text::plain(part));
        }
        self.blank();
    }

    pub fn paragraph(&mut self, tone: Tone, paragraph: &str) {
        for line in wrap(&text::plain(paragraph), WIDTH) {
            self.paint(tone, &line);
            self.blank();
        }
    }

    pub fn field(&mut self, label: &str, value: &str) {
        self.hanging(&[(Tone::Strong, label, LABEL_WIDTH)], value);
    }

    /// Fixed columns, and then text that wraps under itself.
    pub fn hanging(&mut self, columns: &[(Tone, &str, usize)], value: &str) {
        let indent: usize = columns.iter().map(|(.., room)| room).sum();
        for (tone, label, room) in columns {
            self.paint(*tone, label);
            self.pad(room.saturating_sub(width(label)));
        }
        for (index, line) in wrap(&text::plain(value), WIDTH - indent).into_iter().enumerate() {
            self.pad(if index == 0 { 0 } else { indent });
            self.text.extend([&line, "\n"]);
        }
    }

    /// Never wrapped, so that it can be pasted.
    pub fn command(&mut self, command: &str) {
        self.pad(LABEL_WIDTH + GAP);
        self.line(&[(Tone::Plain, command)]);
    }

    pub fn blind_spots(&mut self, spots: &[BlindSpot]) {
        // One cause often blinds several sources.
        for same in spots.chunk_by(|a, b| a.reason == b.reason) {
            let sources: Vec<&str> = same.iter().map(|spot| spot.source.as_str()).collect();
            self.hanging(
                &[(Tone::Warning, "Blind spot", LABEL_WIDTH)],
                &format!("{}: {}", sources.join(", "), same[0].reason),
            );
        }
    }

    pub fn table<const N: usize>(&mut self, header: [&'static str; N], rows: impl Iterator<Item = Row<N>>) {
        self.table_within(WIDTH, header, rows);
    }

    /// If it is too wide, the widest columns are cut.
    pub fn table_within<const N: usize>(
        &mut self,
        most: usize,
        header: [&'static str; N],
        rows: impl Iterator<Item = Row<N>>,
    ) {
        let measure = |cell: Cow<'static, str>| {
            if text::is_printable_ascii(&cell) {
                return (cell.len(), cell);
            }
            let cell = if let Cow::Owned(plain) = text::plain(&cell) { plain.into() } else { cell };
            (width(&cell), cell)
        };
        let rows = [(Tone::Strong, header.map(Cow::Borrowed))].into_iter().chain(rows);
        let rows: Vec<_> = rows.map(|(tone, cells)| (tone, cells.map(measure))).collect();
        let mut rooms: [usize; N] =
            std::array::from_fn(|column| rows.iter().map(|(_, cells)| cells[column].0).max().unwrap_or(0));
        while rooms.iter().sum::<usize>() + GAP * (N - 1) > most
            && let Some(widest) = rooms.iter_mut().max()
        {
            *widest -= 1;
        }
        self.text.reserve(rows.len() * WIDTH);
        for (tone, cells) in &rows {
            for (column, ((used, cell), room)) in cells.iter().zip(rooms).enumerate() {
                let cut = (*used > room).then(|| format!("{}…", head(cell, room - 1)));
                self.paint(*tone, cut.as_deref().unwrap_or(cell));
                self.pad(if column + 1 < N { room - cut.as_deref().map_or(*used, width) + GAP } else { 0 });
            }
            self.blank();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::tests::fuzz::config())]
        #[test]
        fn any_name_stays_plain_and_within_the_width(name in "[a-z \n\x1b\u{202e}é世]{0,300}") {
            let mut screen = Screen::plain(SystemTime::now());
            screen.paragraph(Tone::Bad, &name);
            screen.field("Owner", &name);
            screen.table(["A", "B", "C"], [(Tone::Plain, [name.clone().into(), "80".into(), name.clone().into()])].into_iter());
            for line in screen.text.lines() {
                prop_assert!(line.width() <= WIDTH && text::plain(line) == line, "{line:?}");
            }
        }
    }
}
