//! Combines a file's settings, the flags that override them, and the defaults.

use std::path::PathBuf;

use crate::model::{Error, RawName, Result, Uid};
use crate::plugin::Kind;
use crate::policy::{Access, Grant};

use super::accounts::Accounts;
use super::validate;

/// Of the file's format.
pub const VERSION: i64 = 1;
/// The grant that `allow` stands for.
pub const DEFAULT_GRANT: &str = "default";

/// The file and the flags combined, with defaults filled in and names resolved.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Config {
    pub name: String,
    #[serde(default)]
    pub kind: Kind,
    pub source: PathBuf,
    /// The same as `source` for a mount in place.
    pub mountpoint: PathBuf,
    pub log: PathBuf,
    pub passthrough: bool,
    pub caller_memory: bool,
    #[serde(default)]
    pub read_only: bool,
    pub context: Option<String>,
    pub grants: Vec<Grant>,
}

/// What the command line says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    pub config: Option<PathBuf>,
    pub source: Option<PathBuf>,
    pub mountpoint: Option<PathBuf>,
    pub allow: Vec<String>,
    pub pods: Vec<String>,
    pub name: Option<String>,
    pub kind: Option<Kind>,
    pub log: Option<PathBuf>,
    pub no_passthrough: bool,
    pub no_caller_memory: bool,
    pub read_only: bool,
    pub context: Option<String>,
}

/// What a file says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub name: Option<String>,
    pub kind: Option<Kind>,
    pub source: Option<PathBuf>,
    pub mountpoint: Option<PathBuf>,
    pub log: Option<PathBuf>,
    pub(super) passthrough: Option<bool>,
    pub(super) caller_memory: Option<bool>,
    pub(super) read_only: Option<bool>,
    pub(super) context: Option<String>,
    pub(super) allow: Vec<Uid>,
    pub(super) grants: Vec<Grant>,
}

pub fn default_log(name: &str) -> PathBuf {
    format!("/var/log/execfs/{name}.jsonl").into()
}

impl Settings {
    /// Overrides these settings with `flags`, whose paths are absolute, and fills in the defaults.
    pub fn complete(mut self, flags: &Flags, accounts: &mut dyn Accounts) -> Result<Config> {
        self.kind = flags.kind.or(self.kind);
        let kind = self.kind.unwrap_or_default();
        let protocol = kind.protocol();
        if !flags.allow.is_empty() {
            let users = flags.allow.iter().map(|user| validate::user(user, accounts));
            self.allow = users.collect::<Result<_>>()?;
        } else if flags.config.is_none() && protocol.usual_user != Uid::ROOT {
            self.allow = vec![protocol.usual_user];
        }
        let mut grants = self.grants()?;
        narrow_default(&mut grants, &flags.pods)?;

        let path = |flag: &Option<PathBuf>| flag.as_deref().map(validate::path).transpose();
        let name = flags.name.as_deref().map(validate::name).transpose()?;
        let name = name.or(self.name).unwrap_or_else(|| protocol.mount_name.into());
        let source = path(&flags.source)?.or(self.source).ok_or_else(|| no_source(flags))?;
        Ok(Config {
            mountpoint: path(&flags.mountpoint)?.or(self.mountpoint).unwrap_or(source.clone()),
            log: path(&flags.log)?.or(self.log).unwrap_or_else(|| default_log(&name)),
            passthrough: !flags.no_passthrough && self.passthrough.unwrap_or(true),
            caller_memory: !flags.no_caller_memory && self.caller_memory.unwrap_or(true),
            read_only: flags.read_only || self.read_only.unwrap_or(false),
            context: flags.context.as_deref().map(validate::context).transpose()?.or(self.context),
            name,
            kind,
            source,
            grants,
        })
    }

    /// The grants that are spelt out, and the one that `allow` stands for.
    pub fn grants(&self) -> Result<Vec<Grant>> {
        let mut grants = self.grants.clone();
        if self.allow.is_empty() {
            return Ok(grants);
        }
        let paths = self.kind.unwrap_or_default().protocol().default_paths();
        let access = Access::Execute;
        match grants.iter_mut().find(|grant| grant.name == DEFAULT_GRANT) {
            Some(grant) if grant.paths == paths && grant.access == access => {
                grant.users = distinct([&grant.users[..], &self.allow].concat());
            }
            Some(_) => {
                return Err(Error::usage(
                    "`allow` adds a grant named \"default\", and the file has a different one",
                )
                .next("rename the grant in the file"));
            }
            None => {
                grants.push(Grant::execute(
                    DEFAULT_GRANT.into(),
                    distinct(self.allow.clone()),
                    paths,
                ));
            }
        }
        let mut limits = validate::PolicyLimits::default();
        grants.iter().try_for_each(|grant| limits.add(grant))?;
        Ok(grants)
    }
}

/// Applies `--pod`.
pub fn narrow_default(grants: &mut [Grant], pods: &[String]) -> Result<()> {
    if pods.is_empty() {
        return Ok(());
    }
    let default = grants.iter_mut().find(|grant| grant.name == DEFAULT_GRANT).ok_or_else(|| {
        Error::usage("--pod narrows the grant \"default\", and there is none")
            .next("name its users with --allow, or put `pods` in a grant of the file")
    })?;
    default.workloads.pods = pods.iter().map(|pod| validate::pod(pod)).collect::<Result<_>>()?;
    Ok(())
}

fn no_source(flags: &Flags) -> Error {
    let error = Error::usage("no directory to serve was named");
    match &flags.config {
        Some(file) => error
            .next(format!("give the plugin directory, or set `source` in {}", RawName::new(file))),
        None => error.next("give the plugin directory, such as /var/lib/kubelet/volumeplugins"),
    }
}

/// Without repeats, in the order of first mention.
pub(super) fn distinct<T: Copy + Ord>(mut ids: Vec<T>) -> Vec<T> {
    let mut seen = std::collections::BTreeSet::new();
    ids.retain(|&id| seen.insert(id));
    ids
}
