//! What goes out unasked: alerts and Kubernetes Events.

pub mod alerts;
pub mod kubernetes;
