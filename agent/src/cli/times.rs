//! Times as people write them.

use std::ops::RangeInclusive;

use chrono::{DateTime, Days, NaiveDate, NaiveDateTime, NaiveTime, TimeZone};

use crate::settings::values::refuse_capital_m;

/// In milliseconds since 1970. `03:12` is all of that minute, and the last such one.
pub fn parse<Zone: TimeZone>(text: &str, now: &DateTime<Zone>) -> Result<RangeInclusive<u64>, String> {
    let text = text.trim();
    refuse_capital_m(text)?;
    let local =
        |time: NaiveDateTime| Some(now.timezone().from_local_datetime(&time).earliest()?.timestamp_millis());
    let on_the_clock = |format: &str| {
        let with_date = NaiveDateTime::parse_from_str(&text.replace('T', " "), &format!("%F {format}")).ok();
        let today = NaiveTime::parse_from_str(text, format).ok().map(|time| now.date_naive().and_time(time));
        let last = today.and_then(|today| {
            if today > now.naive_local() { today.checked_sub_days(Days::new(1)) } else { Some(today) }
        });
        local(with_date.or(last)?)
    };
    let ago = || {
        let duration = humantime::parse_duration(text.trim_end_matches("ago").trim()).ok()?;
        now.timestamp_millis().checked_sub(duration.as_millis().try_into().ok()?)
    };
    let starts = [
        (DateTime::parse_from_rfc3339(text).ok().map(|time| time.timestamp_millis()), 1),
        (on_the_clock("%T"), 1),
        (on_the_clock("%R"), 60),
        (NaiveDate::parse_from_str(text, "%F").ok().and_then(|day| local(day.into())), 24 * 60 * 60),
        (ago(), 1),
    ];
    let found = starts.into_iter().find_map(|(start, seconds)| Some((start?.max(0) as u64, seconds)));
    found.map(|(start, seconds)| start..=start + seconds * 1000 - 1).ok_or_else(|| {
        format!("\"{text}\" is no time; write it like 03:12, \"2026-03-01 03:12\", 2026-03-01T03:12:00Z, or 2h for two hours ago")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_in_the_zone_of_the_clock() {
        let now = DateTime::parse_from_rfc3339("2026-03-01T10:00:00+02:00").unwrap();
        for (text, start, seconds) in [
            ("03:12", "2026-03-01T01:12:00Z", 60),
            ("23:59:30", "2026-02-28T21:59:30Z", 1),
            ("2026-02-01 03:12", "2026-02-01T01:12:00Z", 60),
            ("2026-02-01T03:12:05", "2026-02-01T01:12:05Z", 1),
            ("2026-02-01T03:12:05Z", "2026-02-01T03:12:05Z", 1),
            ("2026-02-01", "2026-01-31T22:00:00Z", 86_400),
            ("90m ago", "2026-03-01T06:30:00Z", 1),
        ] {
            let start = DateTime::parse_from_rfc3339(start).unwrap().timestamp_millis() as u64;
            assert_eq!(parse(text, &now), Ok(start..=start + seconds * 1000 - 1), "{text}");
        }
        assert!(
            ["", "25:00", "yesterday", "90M", "9999999999999y"].iter().all(|text| parse(text, &now).is_err())
        );
    }
}
