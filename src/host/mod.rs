//! Kubernetes and systemd on this host.

pub mod consumer;
pub mod doctor;
pub mod health;
pub mod holders;
pub mod install;
mod mount_table;
pub mod platform;
pub mod standpoint;
