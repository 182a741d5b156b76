//! The options that `log` and `suggest` share: which log, which time and which users.

use std::path::{Path, PathBuf};

use jiff::{Timestamp, Zoned};

use crate::audit::RunningCall;
use crate::cli::output;
use crate::config;
use crate::daemon_client;
use crate::host::locate::NamedDir;
use crate::log_reader::{Filter, time_arg};
use crate::model::{Error, RawName, Result, Uid};

#[derive(clap::Args)]
pub struct Selection {
    /// The source or the mount point; may be left out if there is only one mount, or to have `log`
    /// read every log
    dir: Option<PathBuf>,

    /// Read this log and its rotated files; - is standard input
    #[arg(long, conflicts_with = "dir")]
    file: Option<PathBuf>,

    /// From this time on: "2026-01-31 18:17", 09:30, yesterday, -1h, "10 min ago"
    #[arg(short = 'S', long, value_name = "TIME", value_parser = time, allow_hyphen_values = true)]
    since: Option<Timestamp>,

    /// Up to this time
    #[arg(short = 'U', long, value_name = "TIME", value_parser = time, allow_hyphen_values = true)]
    until: Option<Timestamp>,

    /// Only this caller, a name or a number; may be repeated
    #[arg(long, value_parser = user, value_delimiter = ',')]
    user: Vec<Uid>,

    /// Only calls from or for these pods: NAMESPACE/NAME or NAME, as a glob; may be repeated
    #[arg(long, value_name = "GLOB")]
    pod: Vec<glob::Pattern>,
}

impl Selection {
    pub fn filter(&self) -> Result<Filter> {
        if self.until.is_some() && self.since > self.until {
            return Err(Error::usage("--since is later than --until").next("swap the two"));
        }
        let users = self.user.clone();
        Ok(Filter {
            since: self.since,
            until: self.until,
            users,
            pods: self.pod.clone(),
            ..Filter::default()
        })
    }

    pub fn named_dir(&self) -> NamedDir {
        NamedDir::new(self.dir.as_deref())
    }

    pub fn logs(&self) -> Result<Vec<PathBuf>> {
        match &self.file {
            Some(file) => Ok(vec![file.clone()]),
            None => self.named_dir().logs(output::warn),
        }
    }

    /// The calls that the daemon of `log` sees running now. Only root may ask it.
    pub fn running(&self, log: &Path, filter: &Filter) -> Vec<RunningCall> {
        let is_present = self.until.is_none() && self.file.is_none();
        let mount = is_present.then(|| self.named_dir().mount_with_log(log)).flatten();
        let Some(mount) = mount else { return Vec::new() };
        let mut calls =
            daemon_client::status(mount.device).map(|status| status.running).unwrap_or_default();
        calls.retain(|call| {
            filter.has_caller(Some(call.uid), call.workload.pod.as_ref())
                && filter.has_file(&RawName::new(&mount.mountpoint), &call.path)
        });
        calls
    }

    pub fn log(&self) -> Result<PathBuf> {
        self.file.clone().map_or_else(|| self.named_dir().log(output::warn), Ok)
    }
}

fn time(text: &str) -> Result<Timestamp, &'static str> {
    time_arg::parse(text, &Zoned::now())
        .ok_or("write it like \"2026-01-31 18:17:16\", 09:30, yesterday, -1h or \"10 min ago\"")
}

fn user(text: &str) -> Result<Uid, &'static str> {
    config::user_id(text.trim()).ok_or("this host has no such user; give the number")
}
