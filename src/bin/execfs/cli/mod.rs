//! The commands, one to a file. Each parses, calls and prints.

mod check;
mod demo;
mod doctor;
mod generate;
mod helper;
mod install;
mod log;
mod mount;
mod options;
mod output;
mod reload;
mod restarts;
mod status;
mod suggest;
mod trace;
mod uninstall;
mod unmount;
mod why;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::model::Result;

/// Find out why a FlexVolume driver, a CNI plugin or a kubelet credential provider fails, and let
/// named users run root-owned ones with no change on disk.
#[derive(Parser)]
#[command(
    version,
    max_term_width = 100,
    after_help = "\
Examples:
  execfs doctor                                    Find out why a plugin does not run
  execfs install /var/lib/kubelet/volumeplugins    Let uid 65534 run the drivers there
  execfs install /opt/cni/bin                      Log each call of a CNI plugin
  execfs log --summary                             See what ran, and what failed

Exit status: 0 fine, 1 a problem was found or the work failed, 2 bad usage or configuration."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Mount(mount::Args),
    Unmount(unmount::Args),
    Install(install::Args),
    Uninstall(uninstall::Args),
    Log(log::Args),
    Why(why::Args),
    Doctor(doctor::Args),
    Trace(trace::Args),
    Status(status::Args),
    Check(check::Args),
    Reload(reload::Args),
    Suggest(suggest::Args),
    Demo(demo::Args),
    #[command(hide = true)]
    Generate(generate::Args),
    /// The daemon's own child process; not for running by hand
    #[command(hide = true)]
    Courier,
    /// Run by a package's upgrade; writes /run/execfs/stop-post
    #[command(hide = true)]
    WriteStopPost,
    /// Run by a daemon that stops; not for running by hand
    #[command(hide = true)]
    Restarts(restarts::Args),
    /// The same
    #[command(hide = true)]
    LogWriter {
        log: std::path::PathBuf,
    },
}

impl Command {
    fn run(self) -> Result<ExitCode> {
        match self {
            Self::Mount(args) => mount::run(args),
            Self::Unmount(args) => unmount::run(args),
            Self::Install(args) => install::run(args),
            Self::Uninstall(args) => uninstall::run(args),
            Self::Log(args) => log::run(args),
            Self::Why(args) => why::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Trace(args) => trace::run(args),
            Self::Status(args) => status::run(args),
            Self::Check(args) => check::run(args),
            Self::Reload(args) => reload::run(args),
            Self::Suggest(args) => suggest::run(args),
            Self::Demo(args) => demo::run(args),
            Self::Generate(args) => generate::run(args, Cli::command()),
            Self::Courier => helper::run(),
            Self::WriteStopPost => helper::write_stop_post(),
            Self::Restarts(args) => restarts::run(args),
            Self::LogWriter { log } => helper::write_log(&log),
        }
    }
}

pub fn main() -> ExitCode {
    demo::as_driver().unwrap_or_else(|| Cli::parse().command.run()).unwrap_or_else(|error| {
        output::error(&error);
        ExitCode::from(if error.is_usage { 2 } else { 1 })
    })
}
