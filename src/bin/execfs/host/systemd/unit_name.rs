//! The name of the unit that makes a mount.

pub fn instance(name: &str) -> String {
    format!("execfs@{name}.service")
}

/// The inverse of [`instance`].
pub fn name_of(instance: &str) -> Option<&str> {
    instance.strip_prefix("execfs@")?.strip_suffix(".service")
}
