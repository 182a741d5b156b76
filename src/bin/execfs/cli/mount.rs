//! `execfs mount`

use std::io;
use std::process::{Command, ExitCode, Stdio};

use super::options::MountOptions;
use crate::daemon;
use crate::daemon::registry::MountRecord;
use crate::log::record::StopReason;
use crate::model::Result;

/// Serve a plugin directory in the foreground
///
/// SIGTERM and SIGINT flush the log and unmount. SIGHUP reloads the policy.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  execfs mount /var/lib/kubelet/volumeplugins       Let uid 65534 run the drivers, in place
  execfs mount /opt/plugins /mnt/plugins --allow 99
  execfs mount /opt/cni/bin --kind cni              Log each call, and grant nothing
  execfs mount --config /etc/execfs/plugins.toml")]
#[command(mut_arg("source", |source| source.required_unless_present("config")))]
pub struct Args {
    #[command(flatten)]
    options: MountOptions,

    /// Make DIR and MOUNTPOINT if they are missing
    #[arg(long, hide_short_help = true)]
    create: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (record, reason) = daemon::run(args.options.flags(), args.create)?;
    if reason != StopReason::Handover
        && let Err(error) = log_restarts(&record)
    {
        tracing::warn!("cannot list who needs a restart: {error}; run `execfs doctor`");
    }
    Ok(ExitCode::SUCCESS)
}

/// In a new process, since finding the consumers forks, and this one has threads.
fn log_restarts(record: &MountRecord) -> io::Result<()> {
    let mut command = Command::new("/proc/self/exe");
    command.arg("restarts").arg(serde_json::to_string(record)?).stderr(Stdio::inherit());
    let list = command.output()?.stdout;
    for line in String::from_utf8_lossy(&list).lines().filter(|line| !line.is_empty()) {
        tracing::warn!("{line}");
    }
    Ok(())
}
