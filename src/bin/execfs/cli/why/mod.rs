//! `execfs why`.

mod report;

use std::path::PathBuf;
use std::process::ExitCode;

use super::output;
use crate::host::process_context::ProcessContext;
use crate::model::{Cause, Pid, Result};
use report::Report;

/// Say whether a caller could run a file, and why
///
/// Walks PATH as the kernel would, through symlinks, interpreters, loaders and libraries, and
/// shows what allows or refuses each step. It runs nothing, and needs no execfs mount.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  execfs why /var/lib/kubelet/volumeplugins/nodeagent~uds/uds
  execfs why --user kube-apiserver --group plugins ./driver
  execfs why --pid $(pidof kube-controller-manager) /var/lib/kubelet/volumeplugins/nodeagent~uds/uds

Exit status: 0 it would run, 1 it would not or the result is unknown, 2 bad usage.")]
pub struct Args {
    /// The file, as the caller would name it
    path: PathBuf,

    /// Take the ids, security label, root, working directory and environment of this process
    #[arg(long, conflicts_with_all = ["user", "group"])]
    pid: Option<Pid>,

    /// The caller's user, by name or number
    #[arg(long, default_value = "65534")]
    user: String,

    /// The caller's group; repeat it for supplementary ones [default: those of the user's account]
    #[arg(long, hide_short_help = true)]
    group: Vec<String>,

    /// Print only the verdict, as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let context = match args.pid {
        Some(pid) => ProcessContext::of_pid(pid)?,
        None => ProcessContext::of_user(&args.user, &args.group)?,
    };
    let report: Report = context.predict(&args.path)?;
    if args.json {
        output::json(&report.diagnosis)?;
    } else {
        output::print(|out| report.write(out, &context.credentials, args.pid))?;
    }
    Ok(output::exit_status(report.diagnosis.cause == Cause::Ok))
}
