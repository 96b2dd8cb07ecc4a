//! Which ports the NAT tables forward.
//!
//! `walk` follows a table as every packet at once would, with the profiles to say whose chains are whose,
//! and `ranking` merges the tables.

mod commands;
pub mod foreign;
pub mod leaf;
mod packet;
pub mod plan;
pub mod ranking;
pub mod walk;
