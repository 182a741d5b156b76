//! The code that runs as the root daemon. The commands are in `src/bin/execfs`, so the daemon cannot
//! call them. This library is not a public API: see `docs/architecture.md`.
//!
//! Each module uses only those after it in this order: daemon, watch, fs, pipeline, audit, log,
//! config, exec, plugin, policy, proc, sys, model.

#![doc(hidden)]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod audit;
pub mod config;
pub mod daemon;
pub mod exec;
pub mod fs;
#[cfg(test)]
mod fuzz;
pub mod log;
pub mod model;
pub mod pipeline;
pub mod plugin;
pub mod policy;
pub mod proc;
#[cfg(test)]
mod sample_records;
#[allow(unsafe_code)]
pub mod sys;
mod watch;
