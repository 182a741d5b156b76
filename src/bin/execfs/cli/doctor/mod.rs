//! `execfs doctor`.

mod report;
mod summary;
mod watch;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use super::{output, status};
use crate::doctor::{self, Checklist, DoctorOptions, Severity};
use crate::host::origin::Origin;
use crate::host::timeout;
use crate::model::{Context, Error, Pid, RawName, Result};
use crate::plugin::Kind;
use crate::sys::atomic_write;

/// Find out why a plugin does not run
///
/// Finds the kubelet, the controller manager and the container runtime, judges every FlexVolume
/// driver, CNI plugin and credential provider as they see it, and checks the host and any mount. It
/// needs no mount, changes nothing, and runs no plugin unless --probe is given. In a privileged pod
/// with the host's PID namespace, it examines the host.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  execfs doctor
  execfs doctor /var/lib/kubelet/volumeplugins --json
  execfs doctor --probe

Exit status: 0 no fault was found, though there may be warnings, 1 a fault was found, 2 bad usage,
or it runs in a pod that cannot reach its host.")]
pub struct Args {
    /// The plugin directory, as the host names it [default: those that the consumers read]
    dir: Option<PathBuf>,

    /// Check only this kind of plugin [default: that of the consumer which reads DIR, or else all]
    #[arg(long)]
    kind: Option<Kind>,

    /// Take this process for the consumer, whatever it is called
    #[arg(long, hide_short_help = true)]
    pid: Option<Pid>,

    /// Run each driver's `init` and each CNI plugin's VERSION as its consumers, and check the reply
    #[arg(long)]
    probe: bool,

    /// How long --probe waits for each plugin
    #[arg(long, value_name = "SECONDS", default_value_t = 10, requires = "probe")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=3600), hide_short_help = true)]
    timeout: u64,

    /// Print all that a bug report needs, as one JSON object
    #[arg(long, group = "format")]
    json: bool,

    /// Print one line: the worst fault's cause and file, and how many more there are
    #[arg(long, group = "format")]
    brief: bool,

    /// Print the findings as metrics
    #[arg(long, group = "format", hide_short_help = true)]
    prometheus: bool,

    /// Also write these metrics and those of `status` to this file, for node_exporter
    #[arg(long, value_name = "FILE", hide_short_help = true)]
    textfile: Option<PathBuf>,

    /// Run until stopped, and print the report again whenever it changes
    #[arg(long, conflicts_with = "probe")]
    watch: bool,

    /// How long --watch waits before it looks again
    #[arg(long, value_name = "SECONDS", default_value_t = 5, requires = "watch")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86400), hide_short_help = true)]
    interval: u64,
}

pub fn run(args: &Args, origin: &Origin) -> Result<ExitCode> {
    if !nix::unistd::geteuid().is_root() {
        output::warn("only root sees other users' processes and every file; run this through sudo");
    }
    if !args.looks_in_this_process() {
        return watch::run(args);
    }
    let result = args.examine();
    let written = args.write_textfile(result.as_ref().ok());
    if args.is_round() {
        return watch::finish_round(args, result.as_ref(), written.err())
            .map(|()| ExitCode::SUCCESS);
    }
    output::text(args.render(result.as_ref())?)?;
    written?;
    let list = result?;
    let mut commands = list.findings.iter().flat_map(|finding| &finding.remedy.commands);
    if args.is_for_a_person() && commands.next().is_some() {
        origin.how_to_run_commands().inspect(|how| output::note(how));
    }
    let has_fault = list.findings.iter().any(|finding| finding.severity == Severity::Fault);
    Ok(output::exit_status(!has_fault))
}

/// For a doctor that cannot even start to look.
pub fn report_failure(args: &Args, error: &Error) -> Result<()> {
    match args.is_round() {
        true => watch::finish_round(args, Err(error), None),
        false => output::text(args.render(Err(error))?),
    }
}

impl Args {
    pub fn looks_in_this_process(&self) -> bool {
        !self.watch || self.is_round()
    }

    fn is_round(&self) -> bool {
        self.watch && std::env::var_os(watch::ROUND_VARIABLE).is_some()
    }

    fn examine(&self) -> Result<Checklist> {
        doctor::run(&DoctorOptions {
            kind: self.kind,
            directory: self.dir.as_deref().map(timeout::resolve),
            pid: self.pid,
            probe: self.probe.then_some(Duration::from_secs(self.timeout)),
        })
    }

    fn is_for_a_person(&self) -> bool {
        !(self.json || self.brief || self.prometheus)
    }

    /// What goes to stdout. A monitor reads nothing else, so its formats also tell of an error.
    fn render(&self, result: Result<&Checklist, &Error>) -> Result<String> {
        match result {
            _ if self.brief => Ok(summary::brief(result) + "\n"),
            _ if self.prometheus => Ok(summary::metrics(result.ok())),
            Ok(list) if self.json => Ok(format!("{}\n", report::json(list))),
            Ok(list) => output::collect(|out| report::write(out, list)),
            Err(_) => Ok(String::new()),
        }
    }

    fn write_textfile(&self, list: Option<&Checklist>) -> Result<()> {
        let write = |file: &Path| {
            let page = status::metrics()? + &summary::metrics(list);
            // The rename keeps half a file from being scraped.
            let written = atomic_write::replace(file, 0o644, page.as_bytes());
            written.cannot(format_args!("write {}", RawName::new(file))).map_err(|error| {
                Error::usage(error).next("name a file in node_exporter's textfile directory")
            })
        };
        self.textfile.as_deref().map_or(Ok(()), write)
    }
}
