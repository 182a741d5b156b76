//! The list of who needs a restart, and `execfs restarts`, by which a stopping daemon gets it.

use std::io::{self, Write};
use std::process::ExitCode;

use super::output::{self, Style, paint};
use crate::daemon::registry::MountRecord;
use crate::host::mount_users::{BindState, MountUser};
use crate::host::restarts::Restarts;
use crate::model::{Context, Result};

#[derive(clap::Args)]
pub struct Args {
    /// The record of the mount that has ended, as JSON
    record: String,
}

pub fn run(Args { record }: Args) -> Result<ExitCode> {
    let record: MountRecord =
        serde_json::from_str(&record).map_err(io::Error::from).cannot("read the mount's record")?;
    let restarts = Restarts::after_stop(&record)?;
    output::print(|out| write(out, &restarts)).map(|()| ExitCode::SUCCESS)
}

pub fn write(out: &mut dyn Write, restarts: &Restarts) -> io::Result<()> {
    if !restarts.needs_restart.is_empty() {
        writeln!(out, "\n{}", paint(Style::Warning, "Restart these:"))?;
    }
    for holder in &restarts.needs_restart {
        writeln!(out, "  {holder} {}\n    {}", state(holder), holder.restart)?;
    }
    if !restarts.mounts_parent.is_empty() {
        writeln!(
            out,
            "\nThese mount a parent, and need a restart only if they use the directory:"
        )?;
    }
    let mut others = restarts.mounts_parent.iter();
    others.try_for_each(|holder| writeln!(out, "  {holder} {}", state(holder)))
}

fn state(holder: &MountUser) -> &'static str {
    match holder.hold {
        _ if holder.stale_watch => "has a stale inotify watch, and can miss a new driver",
        BindState::Attached => "still holds the mount",
        BindState::Bypassing => "started before the mount, and does not see it",
        BindState::Dead => "holds a dead mount, and gets errors",
    }
}
