//! `execfs log`.

#[cfg(test)]
mod fuzz;
mod report;
pub mod selection;
mod table;
pub mod words;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;

use super::output::{self, Style, paint};
use crate::audit::RunningCall;
use crate::host::locate::NamedDir;
use crate::log::failure::LoggedCause;
use crate::log_reader::driver::DriverSummary;
use crate::log_reader::listing::Listing;
use crate::log_reader::summary::Summary;
use crate::log_reader::{Filter, LogReader, PathFilter};
use crate::model::{Cause, RawName, Result};
use selection::Selection;

const POLL: Duration = Duration::from_millis(100);
const FOLLOW_LINES: usize = 10;

/// Show which execs were tried, by whom, and why any failed
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  execfs log --summary                       What is wrong here?
  execfs log --failed --since '1 hour ago'   Recent failures, each with its remedy
  execfs log -f --user 65534                 Watch the controller manager
  execfs log --file node7.jsonl --json       Read a log from another host")]
pub struct Args {
    #[command(flatten)]
    selection: Selection,

    /// For each driver and caller: counts, whether it is still failing, and the remedy
    #[arg(long, conflicts_with_all = ["follow", "lines"])]
    summary: bool,

    /// Show the last records, and then new ones as they come
    #[arg(short, long, conflicts_with = "until")]
    follow: bool,

    /// Only execs that failed or may have, and drivers that ended badly
    #[arg(long)]
    failed: bool,

    /// Only this file, what is below this directory, or what this glob matches; may be repeated
    #[arg(long)]
    path: Vec<PathBuf>,

    /// Only this cause, such as no-permission, exit-status or signal; may be repeated
    #[arg(long, value_delimiter = ',', hide_short_help = true)]
    cause: Vec<String>,

    /// Only the last N records [default with --follow: 10]
    #[arg(short = 'n', long, value_name = "N")]
    lines: Option<usize>,

    /// Print the records as JSON Lines, with no folding, or the summary as one object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let filter = Filter {
        paths: args.path.iter().map(|path| PathFilter::new(path)).collect(),
        causes: args.cause.iter().map(|code| cause(code)).collect(),
        failed_only: args.failed,
        // The table has no row for a driver that ends well.
        failed_exits_only: !args.json,
        ..args.selection.filter()?
    };
    let paths = args.selection.logs()?;
    let mut logs = Vec::new();
    let mut unread = Ok(());
    for path in &paths {
        match LogReader::open(path, args.follow, output::warn) {
            Ok(reader) => {
                let heading = (paths.len() > 1 && !args.json).then(|| heading(path));
                logs.push(LogToShow { path, heading, reader, listing: Listing::default() });
            }
            Err(error) if paths.len() == 1 => return Err(error),
            Err(error) => unread = Err(error),
        }
    }
    if args.summary {
        summarise(&args, &mut logs, &filter)?;
    } else {
        output::print(|out| list(&args, &mut logs, &filter, out))?;
    }
    logs.iter().try_for_each(|log| log.reader.check_complete())?;
    unread.map(|()| ExitCode::SUCCESS)
}

struct LogToShow<'a> {
    path: &'a Path,
    /// Only if there are several.
    heading: Option<String>,
    reader: LogReader,
    listing: Listing,
}

fn heading(log: &Path) -> String {
    let mount = NamedDir::new(None).mount_with_log(log).map(|mount| mount.mountpoint);
    paint(Style::Heading, format_args!("== {}", RawName::new(mount.as_deref().unwrap_or(log))))
}

fn summarise(args: &Args, logs: &mut [LogToShow], filter: &Filter) -> Result<()> {
    #[derive(Default, Serialize)]
    struct All {
        #[serde(flatten)]
        summary: Summary,
        running: Vec<RunningCall>,
    }
    let mut all = All::default();
    for log in logs {
        let running = args.selection.running(log.path, filter);
        let is_hung = |driver: &DriverSummary| {
            running.iter().filter(|call| call.is_hung()).any(|call| {
                call.path == driver.path
                    && Some(call.uid) == driver.uid
                    && call.workload.lasting_name() == driver.workload.lasting_name()
            })
        };
        let mut summary = log.reader.summarise(filter);
        summary.mark_hung(is_hung);
        if summary.first.is_none() {
            log.reader.check_complete()?;
        }
        if args.json {
            all.summary.merge(summary);
            all.running.extend(running);
            continue;
        }
        output::print(|out| {
            log.heading.iter().try_for_each(|heading| writeln!(out, "{heading}"))?;
            report::write(out, &summary, &running)
        })?;
    }
    match args.json {
        true => output::print(|out| words::json_line(out, &serde_json::to_string(&all)?)),
        false => Ok(()),
    }
}

/// A later release may have written causes that this one does not know, so none is refused.
fn cause(code: &str) -> LoggedCause {
    let cause = LoggedCause::parse(code.trim().to_lowercase().replace('_', "-"));
    if let LoggedCause::Exec(Cause::Other(_)) = cause {
        output::warn(format!("\"{cause}\" is no known cause; --summary shows those in the log"));
    }
    cause
}

/// One log after the other, and then whatever is added to any.
fn list(
    args: &Args,
    logs: &mut [LogToShow],
    filter: &Filter,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut last = args.lines.or((args.follow && filter.since.is_none()).then_some(FOLLOW_LINES));
    // The log of the last row.
    let mut shown = None;
    loop {
        let is_done = !args.follow || output::is_closed();
        for LogToShow { path, heading, reader, listing } in &mut *logs {
            let mut print = |out: &mut dyn Write, rows: Vec<_>| {
                if !rows.is_empty() && shown.replace(*path) != Some(*path) {
                    heading.iter().try_for_each(|heading| writeln!(out, "{heading}"))?;
                    table::heading(out)?;
                }
                table::rows(out, rows)
            };
            reader.select(filter, last, &mut |record, line| match args.json {
                true => words::json_line(out, line),
                false => print(out, listing.add(record)),
            })?;
            print(out, listing.take_due(is_done))?;
        }
        if is_done {
            break;
        }
        last = None;
        out.flush()?;
        std::thread::sleep(POLL);
    }
    if !args.json && shown.is_none() {
        output::note("no records match");
    }
    Ok(())
}
