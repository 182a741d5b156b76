//! The commands. Each parses, calls and prints.

mod check;
mod demo;
mod doctor;
mod generate;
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
mod unmount;
mod why;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::StyledStr;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::children;
use crate::host::origin::Origin;
use crate::model::RawName;
use crate::model::{Context, Result};

/// The commands as `--help` lists them. clap has no headings for commands.
const JOBS: [(&str, &[&str]); 5] = [
    ("Find a fault, with no mount", &["doctor", "why", "trace"]),
    ("Serve a plugin directory", &["install", "uninstall", "mount", "unmount"]),
    ("See what a mount has done", &["status", "log"]),
    ("Change who may run what", &["suggest", "check", "reload"]),
    ("Try it out", &["demo"]),
];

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

Exit status: 0 fine, 1 a problem was found or the work failed, 2 bad usage or configuration, or
the command runs in a pod that cannot reach its host."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// In a pod, act on the pod and not on its host; EXECFS_HERE=1 does the same
    #[arg(long, global = true, hide_short_help = true, display_order = 100)]
    here: bool,
}

#[derive(Subcommand)]
enum Command {
    Doctor(doctor::Args),
    Why(why::Args),
    Trace(trace::Args),
    Install(install::InstallArgs),
    Uninstall(install::UninstallArgs),
    Mount(mount::Args),
    Unmount(unmount::Args),
    Status(status::Args),
    Log(log::Args),
    Suggest(suggest::Args),
    Check(check::Args),
    Reload(reload::Args),
    Demo(demo::Args),
    #[command(hide = true)]
    Generate(generate::Args),
    /// The daemon's own child process; not for running by hand
    #[command(hide = true)]
    Courier,
    /// The daemon's own child process; not for running by hand
    #[command(hide = true)]
    ExplainEnd,
    /// Run by a package's upgrade; writes /run/execfs/stop-post
    #[command(hide = true)]
    WriteStopPost,
    /// Run by a daemon that stops; not for running by hand
    #[command(hide = true)]
    Restarts(restarts::Args),
    /// The daemon's own child process; not for running by hand
    #[command(hide = true)]
    LogWriter {
        log: PathBuf,
    },
    /// The daemon's own child process; not for running by hand
    #[command(hide = true)]
    CopyInventory {
        to: PathBuf,
    },
}

impl Command {
    /// Whether it acts on the host when it is run in a pod. `arguments` are the command's own.
    fn is_about_the_host(&self, arguments: &ArgMatches) -> bool {
        match self {
            Self::Doctor(args) => args.looks_in_this_process(),
            Self::Why(_)
            | Self::Trace(_)
            | Self::Unmount(_)
            | Self::Status(_)
            | Self::Reload(_) => true,
            Self::Install(_) | Self::Uninstall(_) => !arguments.contains_id("root"),
            Self::Log(_) | Self::Suggest(_) => !arguments.contains_id("file"),
            Self::Mount(_)
            | Self::Check(_)
            | Self::Demo(_)
            | Self::Generate(_)
            | Self::Courier
            | Self::ExplainEnd
            | Self::WriteStopPost
            | Self::Restarts(_)
            | Self::CopyInventory { .. }
            | Self::LogWriter { .. } => false,
        }
    }

    fn run(self, origin: &Origin) -> Result<ExitCode> {
        let success = |()| ExitCode::SUCCESS;
        match self {
            Self::Doctor(args) => doctor::run(&args, origin),
            Self::Why(args) => why::run(args),
            Self::Trace(args) => trace::run(args),
            Self::Install(args) => install::install(args, origin),
            Self::Uninstall(args) => install::uninstall(args, origin),
            Self::Mount(args) => mount::run(args),
            Self::Unmount(args) => unmount::run(args),
            Self::Status(args) => status::run(args),
            Self::Log(args) => log::run(args),
            Self::Suggest(args) => suggest::run(args),
            Self::Check(args) => check::run(args),
            Self::Reload(args) => reload::run(args),
            Self::Demo(args) => demo::run(args),
            Self::Generate(args) => generate::run(args, Cli::command()),
            Self::Courier => children::courier::run().cannot("work for the daemon").map(success),
            Self::ExplainEnd => {
                crate::startup::bad_end::answer_daemon().cannot("explain a bad end").map(success)
            }
            Self::WriteStopPost => {
                crate::daemon::stop_post::write().cannot("write /run/execfs/stop-post").map(success)
            }
            Self::Restarts(args) => restarts::run(args),
            Self::CopyInventory { to } => children::copy_inventory(&to)
                .cannot(format_args!("save the list of plugins in {}", RawName::new(&to)))
                .map(success),
            Self::LogWriter { log } => {
                children::log_writer::run(&log).cannot("write the log").map(success)
            }
        }
    }
}

pub fn main() -> ExitCode {
    demo::as_driver().unwrap_or_else(parse_and_run).unwrap_or_else(|error| {
        output::error(&error);
        ExitCode::from(if error.is_usage { 2 } else { 1 })
    })
}

fn parse_and_run() -> Result<ExitCode> {
    let parser = Cli::command();
    let template = help_template(&parser);
    let matches = parser.help_template(template).get_matches();
    let Cli { command, here } =
        Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let stays_here = here || env::var_os("EXECFS_HERE").is_some_and(|value| value == "1");
    let origin = match matches.subcommand() {
        Some((_, arguments)) if !stays_here && command.is_about_the_host(arguments) => {
            Origin::enter_host()
        }
        _ => Ok(Origin::Here),
    };
    if let (Command::Doctor(args), Err(error)) = (&command, &origin) {
        doctor::report_failure(args, error)?;
    }
    command.run(&origin?)
}

fn help_template(parser: &clap::Command) -> StyledStr {
    let (heading, literal) = (parser.get_styles().get_header(), parser.get_styles().get_literal());
    let mut template = String::from("{about-with-newline}\n{usage-heading} {usage}\n");
    for (job, names) in JOBS {
        template += &format!("\n{heading}{job}:{heading:#}\n");
        for name in names {
            let about = parser.find_subcommand(name).and_then(clap::Command::get_about);
            let about = about.cloned().unwrap_or_default();
            template += &format!("  {literal}{name:11}{literal:#}{about}\n");
        }
    }
    format!("{template}\n{heading}Options:{heading:#}\n{{options}}{{after-help}}").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_help_lists_every_command_under_one_job() {
        let parser = Cli::command();
        let shown = parser.get_subcommands().filter(|command| !command.is_hide_set());
        let listed = JOBS.iter().flat_map(|(_, names)| names.iter().copied());
        assert_eq!(Vec::from_iter(listed), Vec::from_iter(shown.map(clap::Command::get_name)));
        parser.debug_assert();
    }
}
