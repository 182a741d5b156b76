//! Asking systemd, through its own tools.

use std::collections::BTreeSet;
use std::process::{Command, Stdio};

use super::install_root::InstallRoot;
use super::mount_name_of;
use crate::model::{Context, Error, Result};

pub fn run(arguments: &[&str]) -> Result<String> {
    let output = Command::new("systemctl").args(arguments).stdin(Stdio::null()).output();
    let output = output.cannot("run systemctl")?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let said = said.lines().next().unwrap_or_default();
    Err(Error::failed(format!("`systemctl {}` failed: {said}", arguments.join(" "))))
}

/// The names of the instances that have a daemon, or are between two.
pub fn running(root: &InstallRoot) -> Result<BTreeSet<String>> {
    if !root.has_systemd() {
        return Ok(BTreeSet::new());
    }
    let states = "--state=active,activating,reloading,deactivating";
    let list =
        run(&["list-units", "--plain", "--full", "--no-legend", states, "execfs@*.service"])?;
    let names = list.lines().filter_map(|line| mount_name_of(line.split_whitespace().next()?));
    Ok(names.map(String::from).collect())
}
