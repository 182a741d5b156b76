//! `execfs install` and `execfs uninstall`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use super::options::MountOptions;
use super::{output, restarts};
use crate::host::origin::Origin;
use crate::host::systemd::InstallRoot;
use crate::install::{self, InstallReport, UninstallRequest};
use crate::model::Result;

/// Serve a plugin directory under systemd, or upgrade what is installed
///
/// Writes /etc/execfs/NAME.toml and the unit, then enables, starts and checks execfs@NAME.service,
/// and lists the containers and services that need a restart. An edited file is never overwritten,
/// and a failure is undone.
///
/// For a directory that has a policy already, it changes only the settings that you name, and prints
/// each change. --config replaces the whole policy. With no argument it upgrades every installed
/// mount: a daemon of the new binary takes over, and each policy stays as it is. From a pod, it first
/// copies the binary to the host.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  execfs install /var/lib/kubelet/volumeplugins --pod 'kube-system/kube-controller-manager-*'
  execfs install /opt/cni/bin --dry-run
  execfs install --config policy.toml --root /mnt/image
  execfs install")]
#[command(mut_arg("source", |source| source.help("The plugin directory [default: each one that is installed]")))]
pub struct InstallArgs {
    #[command(flatten)]
    mount: MountOptions,

    #[command(flatten)]
    options: InstallOptions,
}

/// Remove the service, and uncover the real directory
///
/// Removes only what `install` made, and never a plugin, a policy, a log or the binary. It lists who
/// needs a restart. Containers that hold the mount are served until the last of them has gone.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  execfs uninstall
  execfs uninstall /var/lib/kubelet/volumeplugins --force")]
pub struct UninstallArgs {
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

/// The options that `install` and `uninstall` share.
#[derive(clap::Args)]
struct InstallOptions {
    /// Print the steps, and take none
    #[arg(long)]
    dry_run: bool,

    /// Work on the files of the image at this directory, and start or stop nothing
    #[arg(long, value_name = "IMAGE", hide_short_help = true)]
    root: Option<PathBuf>,

    /// Print one JSON object, with `changed` and `needs_restart`
    #[arg(long)]
    json: bool,
}

pub fn install(InstallArgs { mount, options }: InstallArgs, origin: &Origin) -> Result<ExitCode> {
    let report =
        install::install(&options.root()?, origin, &mount.flags(), |cost| output::warn(cost))?;
    let outcome = |unit| match (report.serving, report.changed) {
        (true, true) => format!("{unit} is serving. `execfs log` shows what runs."),
        (true, false) => format!("{unit} is serving, and nothing had to change."),
        (false, true) => format!("{unit} will start when the image boots."),
        (false, false) => format!("{unit} is in the image, and nothing had to change."),
    };
    let outcomes: Vec<_> = report.units.iter().map(outcome).collect();
    options.print(&report, &outcomes.join("\n"), origin)
}

pub fn uninstall(args: UninstallArgs, origin: &Origin) -> Result<ExitCode> {
    let UninstallArgs { dir, name, force, options } = args;
    let request = UninstallRequest { dir: dir.as_deref(), name: name.as_deref(), force };
    let report = install::uninstall(&options.root()?, &request)?;
    let outcome = match &report.unit {
        Some(unit) if report.serving => format!(
            "{unit} is uninstalled. It runs until the last container has left the mount; --force stops it now."
        ),
        Some(unit) => format!("{unit} is uninstalled."),
        None if report.changed => "What was left of an earlier install is gone.".into(),
        None => "There is nothing to uninstall.".into(),
    };
    options.print(&report, &outcome, origin)
}

impl InstallOptions {
    fn root(&self) -> Result<InstallRoot> {
        InstallRoot::new(self.root.as_deref(), self.dry_run)
    }

    /// The steps, the changes to each policy, the `outcome`, and who needs a restart.
    fn print(&self, report: &InstallReport, outcome: &str, origin: &Origin) -> Result<ExitCode> {
        report.warnings.iter().for_each(output::warn);
        if self.json {
            return output::json(report).map(|()| ExitCode::SUCCESS);
        }
        let outcome = match (report.dry_run, report.changed) {
            (true, true) => "This was a dry run: none of these steps was taken.",
            _ => outcome,
        };
        output::print(|out: &mut dyn Write| -> io::Result<()> {
            report.steps.iter().try_for_each(|step| writeln!(out, "{step}"))?;
            report.kept.iter().try_for_each(|path| writeln!(out, "keep    {path}"))?;
            for change in &report.policy_changes {
                writeln!(out, "policy  {}", change.file)?;
                change.removed.iter().try_for_each(|line| writeln!(out, "        - {line}"))?;
                change.added.iter().try_for_each(|line| writeln!(out, "        + {line}"))?;
            }
            writeln!(out, "{outcome}")?;
            restarts::write(out, &report.restarts)
        })?;
        if !report.restarts.needs_restart.is_empty() {
            origin.how_to_run_commands().inspect(|how| output::note(how));
        }
        Ok(ExitCode::SUCCESS)
    }
}
