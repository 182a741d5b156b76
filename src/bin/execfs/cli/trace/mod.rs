//! `execfs trace`.

mod line;
mod text;

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use jiff::SignedDuration;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::log::words;
use super::output;
use crate::model::{Context, RawName, Result};
use crate::plugin::Kind;
use crate::sys::creds;
use crate::trace::{Call, CallVerdict, Tracer, directories};
use line::Line;
use text::Table;

const TICK_MS: u8 = 100;

/// Watch plugin calls live, with the real errno and each plugin's reply
///
/// Follows every call of a plugin in DIR, from any container, and judges its reply as the consumer
/// does. It needs root and BPF, but no mount and no restart.
///
/// Output is shown only for a FlexVolume or a CNI call, with its secrets masked. Of any other call,
/// such as a credential provider's, it shows the sizes, and stderr after a failure. It shows no
/// argument but the verb, no environment and no input, and nothing of any other process.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  execfs trace
  execfs trace /opt/cni/bin --failed
  execfs trace /var/lib/kubelet/volumeplugins --duration 5m --json

Exit status: 0 it traced, whatever it saw, 1 it could not, 2 bad usage.")]
pub struct Args {
    /// The plugin directory, as the host names it [default: every one on this host]
    dir: Option<PathBuf>,

    /// Trace only the directories of this kind; with a directory, say that it holds providers
    ///
    /// Each call shows its own kind, so this is needed only for a provider that no running kubelet
    /// names. It never makes more output visible.
    #[arg(long, hide_short_help = true)]
    kind: Option<Kind>,

    /// When to end, such as 30s or 5m; Ctrl-C ends it sooner
    #[arg(long, default_value = "60s", value_parser = duration)]
    duration: Duration,

    /// Print only the calls that went wrong
    #[arg(long)]
    failed: bool,

    /// Print one JSON object for each call, with the output of healthy calls too
    #[arg(long)]
    json: bool,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = text.parse().or_else(|_| format!("{text}s").parse::<SignedDuration>());
    let duration = parsed.ok().filter(SignedDuration::is_positive).map(|time| time.unsigned_abs());
    duration.ok_or("give a length of time, such as 30s, 5m or 1h")
}

pub fn run(args: Args) -> Result<ExitCode> {
    // This process sees the replies of providers, and the secrets of every call.
    creds::forbid_core_dumps().cannot("forbid core dumps")?;
    let (directories, providers) = directories::select(args.dir.as_deref(), args.kind)?;
    let names = Vec::from_iter(directories.iter().map(|dir| RawName::new(&dir.path).to_string()));
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block().cannot("block signals")?;
    let signals = SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC);
    let signals = signals.cannot("wait for signals")?;
    let mut tracer = Tracer::start(directories, providers)?;
    let began = Instant::now();
    let seconds = args.duration.as_secs_f64();
    output::note(format!("ready: tracing {} for {seconds} s; Ctrl-C ends it", names.join(", ")));

    let mut table = Table::new(names.len() > 1);
    let mut print = |calls: Vec<(Call, CallVerdict)>, is_last: bool| {
        output::print(|out| {
            for (call, verdict) in calls {
                let line = Line::new(&call, verdict);
                table.count(&line);
                if args.failed && line.is_ok {
                    table.end_repeats(out, &line)?;
                    continue;
                }
                match args.json {
                    true => words::json_line(out, &serde_json::to_string(&line)?)?,
                    false => table.add(out, line)?,
                }
            }
            table.write_repeats(out, is_last)
        })
    };
    while began.elapsed() < args.duration
        && !output::is_closed()
        && matches!(signals.read_signal(), Ok(None))
    {
        let mut ready =
            [tracer.wakeup(), signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        _ = poll(&mut ready, TICK_MS);
        print(tracer.ended_calls()?, false)?;
    }
    let traced = began.elapsed();
    let (ended, running, dropped) = tracer.finish();
    print(ended, true)?;
    let summary = table.summary(traced, &running, dropped);
    if args.json {
        output::note(summary);
    } else {
        output::line(format_args!("\n{summary}"))?;
    }
    Ok(ExitCode::SUCCESS)
}
