//! Lets each question through once, and only while it is fresh.

use std::collections::BTreeMap;

use crate::model::digest;

/// How far the asker's clock may be from the node's.
const FRESH_SECONDS: u64 = 5 * 60;
const MAX_REMEMBERED: usize = 4096;

/// The questions that are still fresh, by digest, with when they were asked.
#[derive(Default)]
pub struct Replays(BTreeMap<String, u64>);

impl Replays {
    /// `encoded` must be the only way to write that sealed question.
    pub fn admit(&mut self, encoded: &str, asked: u64, now: u64) -> Result<(), &'static str> {
        let is_fresh = |asked: u64| asked.abs_diff(now) <= FRESH_SECONDS;
        self.0.retain(|_, asked| is_fresh(*asked));
        if asked == 0 {
            Err("the question has no time in it; upgrade kubectl portleak")
        } else if !is_fresh(asked) {
            Err("the question's time is over 5 minutes from the node's; set the clock that is wrong")
        } else if self.0.len() >= MAX_REMEMBERED {
            Err("the agent has had too many questions; ask again in 5 minutes")
        } else if self.0.insert(digest(encoded), asked).is_some() {
            Err("that very question has been put before; ask anew")
        } else {
            Ok(())
        }
    }
}
