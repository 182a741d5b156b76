//! `execfs uninstall`.

use std::path::PathBuf;
use std::process::ExitCode;

use super::install::InstallOptions;
use crate::install::{self, UninstallRequest};
use crate::model::Result;

/// Remove the service, and uncover the real directory
///
/// Removes only what `install` made, and never a plugin, a policy or a log. It lists who needs a
/// restart. Containers that hold the mount are served until the last of them has gone.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  execfs uninstall
  execfs uninstall /var/lib/kubelet/volumeplugins --force")]
pub struct Args {
    /// The source or the mount point; may be left out if only one mount is installed
    dir: Option<PathBuf>,

    /// Pick the mount by its name
    #[arg(long)]
    name: Option<String>,

    /// Stop the daemon now. Containers that hold the mount get errors until they restart
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    options: InstallOptions,
}

pub fn run(Args { dir, name, force, options }: Args) -> Result<ExitCode> {
    let request = UninstallRequest { dir: dir.as_deref(), name: name.as_deref(), force };
    let report = install::uninstall(&options.root()?, &request)?;
    let outcome = match &report.unit {
        Some(unit) if report.serving => format!(
            "{unit} is uninstalled. It goes on until nothing holds the mount; --force stops it now."
        ),
        Some(unit) => format!("{unit} is uninstalled."),
        None if report.changed => "What was left of an earlier install is gone.".into(),
        None => "There is nothing to uninstall.".into(),
    };
    options.print(&report, &outcome)
}
