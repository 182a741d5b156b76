//! `execfs unmount`

use std::process::ExitCode;

use super::options::WhichMount;
use super::{output, restarts};
use crate::daemon;
use crate::host::unmount::{self, Unmounted};
use crate::model::{RawName, Result};

/// Uncover the real directory, also under a dead mount
///
/// Containers that hold the mount keep it, and the daemon exits when the last of them is gone.
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  execfs unmount /var/lib/kubelet/volumeplugins")]
pub struct Args {
    #[command(flatten)]
    mount: WhichMount,

    /// Also cut off whoever still uses the mount, and unmount what is mounted on it
    #[arg(long)]
    force: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    daemon::require_root("unmount")?;
    let unrecorded = || unmount::unrecorded(args.mount.dir.as_deref()?);
    let record = args.mount.pick().or_else(|error| unrecorded().ok_or(error))?;
    let Unmounted { restarts, is_still_served } = unmount::unmount(&record, args.force)?;
    output::print(|out| {
        writeln!(out, "Unmounted {}.", RawName::new(&record.mountpoint))?;
        if is_still_served && !args.force {
            writeln!(
                out,
                "The daemon goes on serving those who use the mount, and exits after the last."
            )?;
        }
        restarts::write(out, &restarts)
    })?;
    Ok(ExitCode::SUCCESS)
}
