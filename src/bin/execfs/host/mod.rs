//! Kubernetes and systemd on this host.

pub mod blindness;
pub mod consumer;
pub mod features;
pub mod locate;
pub mod mount_status;
pub mod mount_table;
pub mod mount_users;
pub mod origin;
pub mod platform;
pub mod process_context;
pub mod restarts;
pub mod stale_source;
pub mod systemd;
pub mod timeout;
pub mod unmount;
