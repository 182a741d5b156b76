//! The commands that a person runs. The daemon is in the library: see `docs/architecture.md`.
//!
//! Each module uses only the library and those after it in this order: cli, children, demo, doctor,
//! suggest, install, coverage, trace, host, startup, log_reader, plugin, policy_file, daemon_client,
//! run_as.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod children;
mod cli;
mod coverage;
mod daemon_client;
mod demo;
mod doctor;
#[cfg(test)]
#[path = "../../fuzz.rs"]
mod fuzz;
mod host;
mod install;
mod log_reader;
mod plugin;
mod policy_file;
mod run_as;
#[cfg(test)]
#[path = "../../sample_records.rs"]
mod sample_records;
mod startup;
mod suggest;
mod trace;

use execfs::{audit, config, daemon, exec, fs, log, model, policy, proc, sys};

fn main() -> std::process::ExitCode {
    cli::main()
}
