//! Which records a command is asked about.

use std::path::{Component, Path, PathBuf};

use jiff::Timestamp;

use super::driver::DriverState;
use super::summary::Summary;
use crate::log::failure::LoggedCause;
use crate::log::record::{Event, Record};
use crate::model::{Cause, RawName, Uid};

/// An empty list stands for all.
#[derive(Default)]
pub struct Filter {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub users: Vec<Uid>,
    pub pods: Vec<glob::Pattern>,
    pub paths: Vec<PathFilter>,
    pub causes: Vec<LoggedCause>,
    pub failed_only: bool,
    pub failed_exits_only: bool,
}

impl Filter {
    pub(super) fn selects(&self, record: &Record) -> bool {
        let event = &record.event;
        let must_fail =
            self.failed_only || self.failed_exits_only && matches!(event, Event::Exit(_));
        self.has_time(record)
            && self.has_caller_and_path(record)
            && (!must_fail || event.failure().is_some() || matches!(event, Event::Denied(_)))
            && (self.causes.is_empty() || event.cause().is_some_and(|cause| self.has_cause(&cause)))
    }

    /// A summary needs more records than it shows: a success or a reload may end a failure.
    pub(super) fn selects_for_summary(&self, record: &Record) -> bool {
        self.has_time(record)
            && match record.event {
                Event::Exec(_) | Event::Exit(_) => self.has_caller_and_path(record),
                Event::Change(_) => self.has_path(record),
                _ => true,
            }
    }

    /// Removes the drivers and failures that were not asked about.
    pub(super) fn narrow(&self, summary: &mut Summary) {
        let wants_ok = !self.failed_only && self.has_cause(&LoggedCause::Exec(Cause::Ok));
        summary.drivers.retain_mut(|driver| {
            let is_fine = driver.failures.is_empty() || driver.state == DriverState::Removed;
            driver.failures.retain(|failure| self.has_cause(&failure.cause));
            wants_ok && is_fine || !driver.failures.is_empty()
        });
    }

    fn has_cause(&self, cause: &LoggedCause) -> bool {
        self.causes.is_empty() || self.causes.contains(cause)
    }

    fn has_time(&self, record: &Record) -> bool {
        self.since.is_none_or(|since| record.time >= since)
            && self.until.is_none_or(|until| record.time <= until)
    }

    fn has_caller_and_path(&self, record: &Record) -> bool {
        let pods = [record.workload().and_then(|workload| workload.pod.as_ref()), record.for_pod()];
        pods.into_iter().any(|pod| self.has_caller(record.uid(), pod)) && self.has_path(record)
    }

    pub fn has_caller(&self, uid: Option<Uid>, pod: Option<&RawName>) -> bool {
        // A glob with no namespace is for the name alone.
        let is_named = |pod: &RawName| {
            let pod = pod.to_string();
            let name = pod.rsplit('/').next().unwrap_or_default();
            self.pods.iter().any(|glob| glob.matches(&pod) || glob.matches(name))
        };
        (self.users.is_empty() || uid.is_some_and(|uid| self.users.contains(&uid)))
            && (self.pods.is_empty() || pod.is_some_and(is_named))
    }

    fn has_path(&self, record: &Record) -> bool {
        self.paths.is_empty()
            || record.path().is_some_and(|path| self.has_file(&record.mount, path))
    }

    pub fn has_file(&self, mount: &RawName, path: &RawName) -> bool {
        self.paths.is_empty() || self.paths.iter().any(|filter| filter.matches(mount, path))
    }
}

/// A file, a directory or a glob: relative to the mount, or in full.
pub struct PathFilter {
    literal: PathBuf,
    glob: Option<glob::Pattern>,
}

impl PathFilter {
    pub fn new(path: &Path) -> Self {
        let literal: PathBuf =
            path.components().filter(|part| *part != Component::CurDir).collect();
        Self { glob: literal.to_str().and_then(|glob| glob::Pattern::new(glob).ok()), literal }
    }

    fn matches(&self, mount: &RawName, path: &RawName) -> bool {
        let base = if self.literal.has_root() { mount.as_path() } else { Path::new("") };
        let path = base.join(path.as_path());
        let fits = |path: &Path| self.glob.as_ref().is_some_and(|glob| glob.matches_path(path));
        path.starts_with(&self.literal) || path.ancestors().any(fits)
    }
}
