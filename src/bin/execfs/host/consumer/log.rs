//! The end of a consumer's own log: in the journal, in its pod's log, or in a file.
//!
//! Only the last [`MAX_LINES`] of the last [`MAX_AGE`] are read, so the size of the log does not
//! matter. A consumer retries what fails, so an error that still counts is near the end.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fmt, str};

use jiff::{SignedDuration, Timestamp, Zoned, civil};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Program;
use crate::host::systemd::InstallRoot;
use crate::host::timeout::{SCAN_TIMEOUT, in_child};
use crate::model::{Uid, word};
use crate::plugin::logs::{self, Event, Parser};
use crate::sys::child;

const POD_LOGS: &str = "/var/log/pods";
const MAX_LINES: usize = 2000;
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_AGE: SignedDuration = SignedDuration::from_hours(1);
/// The programs that k3s and RKE2 start write to these, through a pipe.
const RANCHER_LOGS: [(&str, &str); 2] =
    [("kubelet", "agent/logs/kubelet.log"), ("containerd", "agent/containerd/containerd.log")];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum LogSource {
    /// Of this unit.
    Journal(String),
    File(PathBuf),
}

#[derive(Default, Serialize, Deserialize)]
pub struct ConsumerLog {
    /// Oldest first.
    pub events: Vec<(Timestamp, Event)>,
    /// Each start of the unit, oldest first.
    pub runs: Vec<Run>,
    /// Older lines of the last hour were left out.
    pub is_cut: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    pub first_line: Timestamp,
    pub last_line: Timestamp,
    pub last_error: Option<String>,
}

struct Line {
    time: Timestamp,
    /// systemd's id for one start of a unit.
    invocation: Option<String>,
    text: String,
}

impl LogSource {
    /// `None` if its output goes somewhere that cannot be read back, such as a terminal.
    pub fn of(Program { label, service, .. }: &Program) -> Option<Self> {
        let journal =
            || service.clone().filter(|_| InstallRoot::HOST.has_systemd()).map(Self::Journal);
        let file = || {
            let pid = label.pid.filter(|_| label.uid == Uid::ROOT)?;
            let exe = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
            // That is DATA/data/VERSION/bin/PROGRAM.
            let data = exe.ancestors().nth(4).filter(|data| exe.starts_with(data.join("data")));
            let own =
                RANCHER_LOGS.iter().find(|(name, _)| label.name.as_bytes() == name.as_bytes());
            let stderr = fs::read_link(format!("/proc/{pid}/fd/2")).ok();
            let stderr = stderr.filter(|path| path.is_absolute() && !path.starts_with("/dev"));
            data.zip(own).map(|(data, (_, log))| data.join(log)).or(stderr)
        };
        match &label.workload.pod {
            Some(pod) => {
                let (uid, container) =
                    (label.workload.pod_uid.as_ref()?, label.workload.container_name.as_ref()?);
                let dir = format!("{POD_LOGS}/{}_{uid}", pod.to_string().replace('/', "_"));
                Some(Self::File(Path::new(&dir).join(container.as_path())))
            }
            None => file().map(Self::File).or_else(journal),
        }
    }

    /// Of the controller manager's newest pod, for when it has no process.
    pub fn of_stopped_manager() -> Option<Self> {
        let newest = || {
            let is_manager = |pod: &fs::DirEntry| {
                pod.file_name()
                    .to_string_lossy()
                    .starts_with("kube-system_kube-controller-manager-")
            };
            let pods = fs::read_dir(POD_LOGS).ok()?.flatten().filter(is_manager);
            let logs = pods.map(|pod| pod.path().join("kube-controller-manager"));
            logs.max_by_key(|dir| fs::metadata(dir).and_then(|own| own.modified()).ok())
        };
        in_child(SCAN_TIMEOUT, newest).ok()?.map(Self::File)
    }

    /// The error quotes nothing from the log.
    pub fn read(&self) -> Result<ConsumerLog, String> {
        let read = || {
            let lines = match self {
                Self::Journal(unit) => journal_lines(unit),
                Self::File(path) => file_lines(path),
            };
            lines.map(summarize).map_err(crate::model::reason)
        };
        in_child(SCAN_TIMEOUT, read).map_err(crate::model::reason)?
    }
}

impl fmt::Display for LogSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Journal(unit) => write!(f, "the journal of {}", word(unit)),
            Self::File(path) => write!(f, "the log {}", word(path)),
        }
    }
}

fn is_recent(line: &Line) -> bool {
    Timestamp::now().duration_since(line.time) < MAX_AGE
}

/// Newest first.
fn journal_lines(unit: &str) -> io::Result<Vec<Line>> {
    // Unlike --unit, this match leaves out systemd's own lines, and uses one index.
    let mut command = Command::new("journalctl");
    command.args([
        "--quiet",
        "--reverse",
        "--all",
        "--output=json",
        &format!("--lines={MAX_LINES}"),
    ]);
    command
        .args(["--output-fields=MESSAGE,_SYSTEMD_INVOCATION_ID", &format!("_SYSTEMD_UNIT={unit}")]);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut journalctl = child::spawn_dependent(&mut command)?;
    let output = BufReader::new(journalctl.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
    let parse = |json: String| {
        let entry: Value = serde_json::from_str(&json).ok()?;
        let time =
            Timestamp::from_microsecond(entry["__REALTIME_TIMESTAMP"].as_str()?.parse().ok()?)
                .ok()?;
        // A message with a control character comes as an array of bytes.
        let bytes = || Vec::<u8>::deserialize(&entry["MESSAGE"]).ok();
        let text = entry["MESSAGE"].as_str().map(String::from);
        let text = text.or_else(|| Some(String::from_utf8_lossy(&bytes()?).into_owned()))?;
        Some(Line {
            time,
            invocation: entry["_SYSTEMD_INVOCATION_ID"].as_str().map(String::from),
            text,
        })
    };
    let mut lines = Vec::<Line>::new();
    for line in output.lines().map_while(Result::ok).filter_map(parse) {
        // The last run counts however old it is: it has the error with which the unit failed.
        if !is_recent(&line) && lines.len() >= MAX_LINES / 20 {
            break;
        }
        lines.push(line);
    }
    // If it had more to write, SIGPIPE has ended it.
    journalctl.wait()?;
    if lines.is_empty() {
        Err(io::Error::other("journalctl shows no line of it"))
    } else {
        Ok(lines)
    }
}

/// Newest first. A container's directory has one file for each of its starts.
fn file_lines(path: &Path) -> io::Result<Vec<Line>> {
    let start_number =
        |path: &PathBuf| path.file_name()?.to_str()?.strip_suffix(".log")?.parse::<u32>().ok();
    let entries = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let path = entries.max_by_key(start_number).unwrap_or(path.to_owned());
    let metadata = fs::metadata(&path)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let (mut file, mut tail) = (File::open(&path)?, Vec::new());
    file.seek(SeekFrom::Start(metadata.len().saturating_sub(MAX_FILE_BYTES)))?;
    file.take(MAX_FILE_BYTES).read_to_end(&mut tail)?;
    let (now, tail) = (Zoned::now(), String::from_utf8_lossy(&tail));
    let mut time = Timestamp::UNIX_EPOCH;
    let lines = tail.lines().map(|line| {
        let (own, text) = dated(line, &now).unwrap_or((time, line));
        time = own;
        Line { time, invocation: None, text: text.to_owned() }
    });
    Ok(Vec::from_iter(lines).into_iter().rev().take(MAX_LINES).collect())
}

/// The time of a line in a file, and its text.
fn dated<'a>(line: &'a str, now: &Zoned) -> Option<(Timestamp, &'a str)> {
    if logs::is_klog_header(line) {
        // klog gives local time, with no year.
        let in_year = |year| {
            let time = civil::DateTime::strptime(
                "%Y%m%d %H:%M:%S%.f",
                format!("{year}{}", line.get(1..21)?),
            );
            now.time_zone().to_timestamp(time.ok()?).ok().filter(|&time| time <= now.timestamp())
        };
        return Some((in_year(now.year()).or_else(|| in_year(now.year() - 1))?, line));
    }
    if let Some(rest) = line.strip_prefix("time=\"") {
        return Some((rest.split('"').next()?.parse().ok()?, line));
    }
    // A runtime writes `TIME STREAM TAG TEXT`.
    let mut words = line.splitn(4, ' ');
    Some((words.next()?.parse().ok()?, words.nth(2)?))
}

fn summarize(newest_first: Vec<Line>) -> ConsumerLog {
    let is_cut = newest_first.get(MAX_LINES - 1).is_some_and(is_recent);
    let mut lines = Vec::<Line>::new();
    for line in newest_first.into_iter().rev() {
        // klog indents the further lines of a value.
        match lines
            .last_mut()
            .filter(|_| line.text.starts_with('\t') || line.text.starts_with(" >"))
        {
            Some(first) => first.text.extend(["\n", &line.text]),
            None => lines.push(line),
        }
    }
    let mut parser = Parser::default();
    let mut events = Vec::new();
    for line in lines.iter().filter(|line| is_recent(line)) {
        events.extend(parser.events(&line.text).into_iter().map(|event| (line.time, event)));
    }
    let run = |lines: &[Line]| {
        let last_error = lines.iter().rev().find_map(|line| logs::exit_error(&line.text));
        Some(Run { first_line: lines.first()?.time, last_line: lines.last()?.time, last_error })
    };
    let runs = lines.chunk_by(|one, next| one.invocation == next.invocation).filter_map(run);
    ConsumerLog { events, runs: runs.collect(), is_cut }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_each_kind_of_line() {
        let now: Zoned = "2027-01-01T00:10:00+01:00[+01:00]".parse().unwrap();
        for line in [
            "E1231 23:59:00.000000     818 plugin.go:520] last year",
            "time=\"2026-12-31T22:59:00Z\" level=error",
            "2026-12-31T22:59:00.000000000Z stderr F text",
        ] {
            assert_eq!(dated(line, &now).unwrap().0.to_string(), "2026-12-31T22:59:00Z", "{line}");
        }
    }
}
