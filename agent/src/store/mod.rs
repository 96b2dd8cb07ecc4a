//! What is kept on disk: the state file and the history.

pub mod history;
mod private_files;
pub mod state;
