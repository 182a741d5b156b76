//! One consumer's calls, from the end of the exec log.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use lru::LruCache;

use crate::doctor::calls::{FailingCall, LoggedCalls, PluginCalls, RetryStorm};
use crate::doctor::snapshot::DirectoryScan;
use crate::host::consumer::{Consumer, ConsumerId, VolumeSource};
use crate::host::mount_status::HostMounts;
use crate::host::timeout::FILE_TIMEOUT;
use crate::log::failure::LoggedCause;
use crate::log::record::{Event, ExecId, Record};
use crate::log_reader::driver::{DriverState, FailureSummary};
use crate::log_reader::summary::SummaryBuilder;
use crate::log_reader::{Filter, LogReader};
use crate::model::{Caller, Cause, Outcome, RawName, reason};
use crate::plugin::{self, Kind, reply};
use crate::sys::child;
use crate::sys::mount::health::Health;

const MAX_LOG_BYTES: u64 = 64 << 20;
const MAX_READ_TIME: Duration = Duration::from_secs(15);
const MAX_RUNNING: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// A `change` record can be this much later than the first calls of the new file.
const CHANGE_DELAY: SignedDuration = SignedDuration::from_secs(2);
/// So many calls within [`STORM_WINDOW`] are more than restarts and installs explain.
const STORM_CALLS: usize = 20;
/// Also how long after its last call a storm counts as over.
const STORM_WINDOW: SignedDuration = SignedDuration::from_mins(5);

pub fn read(
    kind: Kind,
    consumer: &Consumer,
    scan: &DirectoryScan,
    host: &HostMounts,
) -> LoggedCalls {
    let VolumeSource::Execfs(directory) = &consumer.backing else { return LoggedCalls::NoLog };
    let device = consumer.mount.as_ref().map(|own| own.device);
    let mount =
        host.mounts.iter().find(|mount| mount.device == device && mount.health == Health::Serving);
    let Some(mount) = mount.and_then(|mount| mount.record.as_ref()) else {
        return LoggedCalls::NoLog;
    };
    let Ok(below) = directory.strip_prefix(&mount.source) else { return LoggedCalls::NoLog };

    let read = || {
        let installed = scan.plugins().iter().filter(|plugin| plugin.is_installed).map(|plugin| {
            child::report_progress();
            let path = below.join(plugin.path.as_path());
            // The log may have no record of a change that was made while no daemon ran.
            let history = History::since(plugin.changed);
            (RawName::new(path), (plugin.path.clone(), history))
        });
        let mut reader = CallReader {
            kind,
            consumer: &consumer.label,
            plugins: installed.collect(),
            running: LruCache::new(MAX_RUNNING),
            last_reload: None,
            doctor: std::env::current_exe().unwrap_or_default(),
        };
        match reader.read(&mount.log) {
            Ok(()) => LoggedCalls::Read(reader.finish()),
            Err(reason) => LoggedCalls::Unreadable { reason },
        }
    };
    let unreadable = |reason| LoggedCalls::Unreadable { reason };
    match child::run_with_timeout(FILE_TIMEOUT, read) {
        Ok(calls) => calls.unwrap_or_else(|| unreadable("its disk does not answer".into())),
        Err(error) => unreadable(reason(error)),
    }
}

struct CallReader<'a> {
    kind: Kind,
    consumer: &'a ConsumerId,
    /// By the path in the log: the path in the plugin directory, and the calls.
    plugins: BTreeMap<RawName, (RawName, History)>,
    /// When each call of the consumer that has not ended began.
    running: LruCache<ExecId, Timestamp>,
    last_reload: Option<Timestamp>,
    /// The `exe` of a probe.
    doctor: PathBuf,
}

impl CallReader<'_> {
    fn read(&mut self, path: &Path) -> Result<(), String> {
        let deadline = Instant::now() + MAX_READ_TIME;
        let mut log = LogReader::open(path, false, drop).map_err(|error| error.message)?;
        log.skip_to_last(MAX_LOG_BYTES);
        let mut reported = Instant::now();
        let read = log.select(&Filter::default(), None, &mut |record, _| {
            self.add(&record);
            if reported.elapsed() > FILE_TIMEOUT / 10 {
                child::report_progress();
                reported = Instant::now();
            }
            if reported < deadline { Ok(()) } else { Err(io::ErrorKind::TimedOut.into()) }
        });
        read.map_err(|_| "reading it takes too long".into())
    }

    fn add(&mut self, record: &Record) {
        let began = match &record.event {
            Event::Exec(exec) if self.is_consumer(&exec.caller) => {
                if exec.diagnosis.outcome != Outcome::Failed {
                    self.running.put(exec.id.clone(), record.time);
                }
                Some(record.time)
            }
            Event::Exit(exit) => self.running.pop(&exit.id),
            Event::Reload { error: None, .. } => return self.last_reload = Some(record.time),
            _ => None,
        };
        let Some((_, history)) = record.path().and_then(|path| self.plugins.get_mut(path)) else {
            return;
        };
        if let Some(began) = began.filter(|&began| Some(began) >= history.since) {
            history.add(self.kind, record, began);
        } else if matches!(record.event, Event::Change(_))
            && history.last.is_some_and(|last| record.time.duration_since(last) > CHANGE_DELAY)
        {
            *history = History::since(record.time.checked_sub(CHANGE_DELAY).ok());
        }
    }

    fn is_consumer(&self, caller: &Caller) -> bool {
        let is_probe = caller
            .exe
            .as_ref()
            .is_some_and(|exe| exe.as_path().file_name() == self.doctor.file_name());
        !is_probe && self.consumer.may_be(caller.uid, &caller.workload)
    }

    fn finish(self) -> BTreeMap<RawName, PluginCalls> {
        let finish = |(path, history): (_, History)| (path, history.finish(self.last_reload));
        self.plugins.into_values().map(finish).collect()
    }
}

/// The calls of one plugin.
struct History {
    /// Calls that began earlier ran another file.
    since: Option<Timestamp>,
    last: Option<Timestamp>,
    summary: SummaryBuilder,
    /// The latest of the good ends of the retried verb, with no other call after them.
    retries: VecDeque<Timestamp>,
    retry_count: u64,
    last_load: Option<Timestamp>,
    /// The consumer has been seen to load the plugin, so no call since then is missing.
    is_loaded: bool,
    needs_manager: Option<bool>,
}

impl History {
    fn since(since: Option<Timestamp>) -> Self {
        Self {
            since,
            last: None,
            summary: SummaryBuilder::new(false),
            retries: VecDeque::new(),
            retry_count: 0,
            last_load: None,
            is_loaded: false,
            needs_manager: None,
        }
    }

    fn add(&mut self, kind: Kind, record: &Record, began: Timestamp) {
        self.last = Some(record.time);
        self.summary.add(record);
        let Some(verb) = record.verb() else { return };
        let is_retried = plugin::facts(kind).retried_verb == Some(verb);
        self.is_loaded |= is_retried;
        let has_failed = record.event.failure().is_some();
        if !is_retried || has_failed {
            self.retries.clear();
            self.retry_count = 0;
        }
        match record.event {
            Event::Exit(_) if is_retried && !has_failed => {
                self.retries.drain(..self.retries.len().saturating_sub(STORM_CALLS - 1));
                self.retries.push_back(record.time);
                self.retry_count += 1;
                self.last_load = Some(began);
            }
            Event::Exec(_) if self.is_loaded && !has_failed => {
                self.needs_manager =
                    self.needs_manager.max(reply::flexvolume::call_needs_manager(verb));
            }
            _ => {}
        }
    }

    fn finish(self, last_reload: Option<Timestamp>) -> PluginCalls {
        let storm = self.retries.front().zip(self.retries.back()).filter(|&(&first, &last)| {
            self.retries.len() == STORM_CALLS
                && last.duration_since(first) <= STORM_WINDOW
                && Timestamp::now().duration_since(last) <= STORM_WINDOW
        });
        let failures = self.summary.finish().drivers.into_iter().flat_map(|driver| driver.failures);
        PluginCalls {
            failing: failures.filter_map(|failure| failing_call(failure, last_reload)).collect(),
            last_load: self.last_load,
            storm: storm.map(|(_, &last)| RetryStorm { count: self.retry_count, last }),
            needs_manager: self.needs_manager,
        }
    }
}

fn failing_call(failure: FailureSummary, last_reload: Option<Timestamp>) -> Option<FailingCall> {
    (failure.state == DriverState::Failing).then_some(())?;
    let cause = match failure.cause {
        LoggedCause::Exec(
            cause @ (Cause::NotStarted | Cause::OomKilled | Cause::RefusedRead | Cause::TimeLimit),
        ) => Some(cause),
        LoggedCause::Exec(Cause::CpuLevel) if failure.is_exit => Some(Cause::CpuLevel),
        // The scan predicts these, and so knows whether they are over.
        LoggedCause::Exec(
            Cause::MissingLibrary | Cause::LibraryVersion | Cause::MissingCommand,
        ) => return None,
        _ if !failure.is_exit => return None,
        _ => None,
    };
    Some(FailingCall {
        verb: failure.verb,
        cause,
        status: failure.status,
        count: failure.repeats.count,
        last: failure.repeats.last,
        is_before_reload: Some(failure.repeats.last) < last_reload,
        detail: failure.detail.unwrap_or_default(),
        remedy: failure.remedy.unwrap_or_default(),
    })
}
