//! Small pieces of wording that the views of the log share.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::LazyLock;

use jiff::tz::TimeZone;
use jiff::{Timestamp, civil};

use crate::audit::RunningCall;
use crate::cli::output::{Style, paint};
use crate::log::fold::Repeats;
use crate::log::record::ChangeKind;
use crate::model::{ErrnoName, RawName};

fn local(time: Timestamp) -> civil::DateTime {
    static ZONE: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);
    ZONE.to_datetime(time)
}

/// In local time, as `--since` takes it.
pub fn when(time: Timestamp) -> String {
    local(time).strftime("%F %T").to_string()
}

/// The same, without the date if it is that of `earlier`.
pub fn when_after(time: Timestamp, earlier: Timestamp) -> String {
    let is_same_day = local(time).date() == local(earlier).date();
    if is_same_day { local(time).strftime("%T").to_string() } else { when(time) }
}

/// In its two largest units.
pub fn duration(seconds: u64) -> String {
    match (seconds / 86_400, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60) {
        (0, 0, 0, seconds) => format!("{seconds}s"),
        (0, 0, minutes, seconds) => format!("{minutes}m {seconds}s"),
        (0, hours, minutes, _) => format!("{hours}h {minutes}m"),
        (days, hours, ..) => format!("{days}d {hours}h"),
    }
}

/// How long a call ran.
pub fn after(duration_ms: f64) -> String {
    match duration_ms {
        ..1000.0 => format!("after {duration_ms:.0}ms"),
        ..60_000.0 => format!("after {:.1}s", duration_ms / 1000.0),
        _ => format!("after {}", duration((duration_ms / 1000.0) as u64)),
    }
}

/// A line for each of the first few, those that are hung first.
pub fn running_calls(calls: &[RunningCall]) -> Vec<String> {
    const SHOWN: usize = 8;
    let describe = |call: &RunningCall| {
        let RunningCall { path, verb, pid, uid, seconds, workload } = call;
        let verb = verb.as_ref().map(|verb| format!(" {verb}")).unwrap_or_default();
        let pid = pid.map(|pid| format!(", pid {pid}")).unwrap_or_default();
        let place = workload.describe().map(|place| format!(" in {place}")).unwrap_or_default();
        let line = format!("{path}{verb}, by uid {uid}{place}{pid}, for {}", duration(*seconds));
        match call.is_hung() {
            true => paint(Style::Bad, format_args!("hung: {line}; see `execfs doctor`")),
            false => line,
        }
    };
    let mut calls = Vec::from_iter(calls);
    calls.sort_by_key(|call| !call.is_hung());
    let more = (calls.len() > SHOWN).then(|| format!("and {} more", calls.len() - SHOWN));
    calls.into_iter().take(SHOWN).map(describe).chain(more).collect()
}

pub fn occurrences(Repeats { count, first, last }: Repeats) -> String {
    match count {
        1 => format!("once, at {}", when(first)),
        _ => format!("{count} times, {} to {}", when(first), when_after(last, first)),
    }
}

/// A program by the last part of its path.
pub fn program(exe: &RawName) -> String {
    RawName::new(exe.as_path().file_name().unwrap_or_default()).to_string()
}

/// `no-permission (EACCES)`.
pub fn cause(cause: &impl Display, errno: &Option<ErrnoName>) -> String {
    errno.as_ref().map_or(cause.to_string(), |errno| format!("{cause} ({errno})"))
}

/// What has happened to a driver, in the words that follow its name.
pub fn change(change: ChangeKind, mode: &Option<String>) -> String {
    let what = match change {
        ChangeKind::Installed => "was installed",
        ChangeKind::Replaced => "was replaced",
        ChangeKind::Permissions => "had its permissions changed",
        ChangeKind::Removed => "was removed",
        ChangeKind::Unknown => "was changed",
    };
    mode.as_ref().map_or(what.into(), |mode| format!("{what} (mode {mode})"))
}

/// Writes valid JSON with the same meaning, and nothing in it for a terminal to act on.
pub fn json_line(out: &mut dyn Write, mut json: &str) -> io::Result<()> {
    while let Some((at, found)) = json.match_indices(RawName::is_terminal_unsafe).next() {
        out.write_all(&json.as_bytes()[..at])?;
        // Those below a space can only be between tokens, and the others only in strings.
        for c in found.chars().filter(|&c| c > ' ') {
            write!(out, "\\u{:04x}", u32::from(c))?;
        }
        json = &json[at + found.len()..];
    }
    writeln!(out, "{json}")
}
