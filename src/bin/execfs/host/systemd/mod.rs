//! The execfs units of this host: their names, their files, and what systemd says about them.

pub mod install_root;
pub mod systemctl;

pub use install_root::InstallRoot;

/// The unit that makes the mount `name`.
pub fn unit_of(name: &str) -> String {
    format!("execfs@{name}.service")
}

/// The inverse of [`unit_of`].
pub fn mount_name_of(unit: &str) -> Option<&str> {
    unit.strip_prefix("execfs@")?.strip_suffix(".service")
}
