//! The process that serves a mount, and how other commands find it and talk to it.
//!
//! `run.rs` shows its life from start to exit. Other commands use only the public modules.

mod components;
pub mod control;
pub mod diagnostics;
#[cfg(test)]
mod fuzz;
mod new_mount;
pub mod own_files;
mod preflight;
pub mod registry;
mod reload;
mod run;
mod server;
pub mod state;
pub mod stop_post;
pub mod submounts;
mod takeover;
mod takeover_check;
pub mod unmount;

pub use preflight::require_root;
pub use run::run;
