//! Alerts. `announcer` and `messages` make them from changes, `queues` deliver them to each `sink`, and `notifier`
//! joins the two.

pub mod announcer;
pub mod formats;
pub mod headers;
mod incidents;
pub mod messages;
pub mod notifier;
mod queues;
pub mod sink;
#[cfg(test)]
mod tests;
pub mod webhook;
