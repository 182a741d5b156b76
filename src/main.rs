//! execfs: see `docs/architecture.md`. Each module uses only those after it in this order:
//! cli, host, daemon, fs, audit, inspect, diagnose, policy, sys, model.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod audit;
mod cli;
mod daemon;
mod diagnose;
mod fs;
#[cfg(test)]
mod fuzz;
mod host;
mod inspect;
mod model;
mod policy;
#[allow(unsafe_code)]
mod sys;

fn main() -> std::process::ExitCode {
    cli::main()
}
