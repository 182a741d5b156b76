//! `execfs install`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use super::options::MountOptions;
use super::{output, restarts};
use crate::host::systemd::InstallRoot;
use crate::install::{self, InstallReport};
use crate::model::Result;

/// Serve DIR under systemd, now and at every boot
///
/// Writes /etc/execfs/NAME.toml and the unit, then enables, starts and checks execfs@NAME.service,
/// and lists the containers and services that need a restart. A second run changes nothing, an
/// edited file is never overwritten, and a failure is undone. After an upgrade of the binary, run it
/// again: the new daemon takes over the mount.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  execfs install /var/lib/kubelet/volumeplugins
  execfs install /var/lib/kubelet/volumeplugins /run/flexvolume --read-only --dry-run
  execfs install /opt/cni/bin
  execfs install --config policy.toml --root /mnt/image")]
pub struct Args {
    #[command(flatten)]
    mount: MountOptions,

    #[command(flatten)]
    options: InstallOptions,
}

/// The options that `install` and `uninstall` share.
#[derive(clap::Args)]
pub struct InstallOptions {
    /// Print the steps, and take none
    #[arg(long)]
    dry_run: bool,

    /// Work on the files of the image at this directory, and start or stop nothing
    #[arg(long, value_name = "IMAGE")]
    root: Option<PathBuf>,

    /// Print one JSON object, with `changed` and `needs_restart`
    #[arg(long)]
    json: bool,
}

pub fn run(Args { mount, options }: Args) -> Result<ExitCode> {
    let report = install::install(&options.root()?, mount.flags(), |cost| output::warn(cost))?;
    let unit = report.unit.as_deref().unwrap_or_default();
    let outcome = match (report.serving, report.changed) {
        (true, true) => format!("{unit} is serving. `execfs log DIR` shows what runs."),
        (true, false) => format!("{unit} is serving, and nothing had to change."),
        (false, true) => format!("{unit} will start when the image boots."),
        (false, false) => format!("{unit} is in the image, and nothing had to change."),
    };
    options.print(&report, &outcome)
}

impl InstallOptions {
    pub fn root(&self) -> Result<InstallRoot> {
        InstallRoot::new(self.root.as_deref(), self.dry_run)
    }

    /// The steps, the `outcome`, and who needs a restart.
    pub fn print(&self, report: &InstallReport, outcome: &str) -> Result<ExitCode> {
        report.warnings.iter().for_each(output::warn);
        let outcome = match (report.dry_run, report.changed) {
            (true, true) => "This was a dry run: none of these steps was taken.",
            _ => outcome,
        };
        let write = |out: &mut dyn Write| -> io::Result<()> {
            report.steps.iter().try_for_each(|step| writeln!(out, "{step}"))?;
            report.kept.iter().try_for_each(|path| writeln!(out, "keep    {path}"))?;
            writeln!(out, "{outcome}")?;
            restarts::write(out, &report.restarts)
        };
        if self.json { output::json(report) } else { output::print(write) }?;
        Ok(ExitCode::SUCCESS)
    }
}
