//! Reading the configuration again, and applying its grants.

use super::control::Reloaded;
use super::diagnostics::one_line;
use super::run::Daemon;
use crate::config::{self, Config, Loaded};
use crate::log::record::Event;
use crate::model::{Error, Result};
use crate::policy::Policy;

pub fn reload(daemon: &Daemon) -> Result<Reloaded> {
    let _lock = daemon.reload_lock.lock();
    let result = apply(daemon, config::load(&daemon.flags));
    let grants = daemon.state.lock().config.grants.len();
    match &result {
        Ok(_) => tracing::info!(grants, "reloaded the policy"),
        Err(error) => tracing::error!("the policy stays as it was: {}", one_line(error)),
    }
    daemon.log(Event::Reload { grants, error: result.as_ref().err().map(Error::to_string) });
    result
}

/// Puts the grants of `loaded` in force. The rest of it cannot change while the daemon runs.
pub fn apply(daemon: &Daemon, loaded: Result<Loaded>) -> Result<Reloaded> {
    *daemon.config_error.lock() = loaded.as_ref().err().map(Error::to_string);
    let Loaded { config, mut warnings } = loaded?;
    let before = daemon.state.lock().config.clone();
    warnings.extend(needs_restart(&before, &config));
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let grants = config.grants.len();
    if config.grants != before.grants {
        daemon.fs.set_policy(Policy::new(config.grants.clone()));
        let mut state = daemon.state.lock();
        state.config.grants = config.grants;
        state.save_change(daemon.record.device);
    }
    Ok(Reloaded { grants, warnings })
}

/// A warning for each changed setting that a reload cannot apply.
fn needs_restart(old: &Config, new: &Config) -> impl Iterator<Item = String> {
    const RESTART: &str = "a restart";
    const REMOUNT: &str = "a stop and a start";
    let keys = [
        ("name", old.name != new.name, RESTART),
        ("kind", old.kind != new.kind, RESTART),
        ("log", old.log != new.log, RESTART),
        ("passthrough", old.passthrough != new.passthrough, RESTART),
        ("caller_memory", old.caller_memory != new.caller_memory, RESTART),
        ("read_only", old.read_only != new.read_only, RESTART),
        ("source", old.source != new.source, REMOUNT),
        ("mountpoint", old.mountpoint != new.mountpoint, REMOUNT),
        ("context", old.context != new.context, REMOUNT),
    ];
    keys.into_iter()
        .filter(|&(_, changed, _)| changed)
        .map(|(key, _, when)| format!("the new `{key}` takes effect only after {when}"))
}
