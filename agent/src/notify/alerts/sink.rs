//! What a destination for alerts has to do. Queueing, retries and restarts are done for it.

use std::time::Duration;

use super::messages::Message;
use crate::model::Announcement;

/// The same changes, in the forms that a sink may choose from.
pub struct Bulletin<'a> {
    pub announcements: Vec<Announcement<'a>>,
    pub messages: Vec<Message>,
    /// The messages, with a flood cut short.
    pub chat: Vec<Message>,
}

pub trait Sink: Send + Sync {
    /// Its name in the log and in `doctor`.
    fn kind(&self) -> &'static str;
    /// Which one of its kind it is, without any secret.
    fn label(&self) -> String;
    /// The same in full. A digest of it finds the undelivered calls again after a restart.
    fn identity(&self) -> String;
    /// What to queue.
    fn bodies(&self, bulletin: &Bulletin) -> Vec<String>;
    /// One attempt, on a thread of its own.
    fn deliver(&self, body: &str) -> Result<(), Failure>;
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Failure {
    pub why: String,
    /// The receiver calls the request itself bad, so it is tried only a few times.
    pub is_rejection: bool,
    /// How long the receiver has asked to be left alone.
    pub retry_after: Duration,
}
