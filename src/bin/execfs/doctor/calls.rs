//! What the exec log and the daemon say of real calls, as plain data.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::audit::RunningCall;
use crate::model::{Cause, RawName, Workload};

#[derive(Default, Serialize, Deserialize)]
pub enum LoggedCalls {
    /// No execfs mount logs its calls.
    #[default]
    NoLog,
    Unreadable {
        reason: String,
    },
    /// By the plugin's path in the plugin directory.
    Read(BTreeMap<RawName, PluginCalls>),
}

impl LoggedCalls {
    pub fn of(&self, plugin: &RawName) -> Option<&PluginCalls> {
        if let Self::Read(plugins) = self { plugins.get(plugin) } else { None }
    }
}

/// The calls of one plugin since it last changed.
#[derive(Default, Serialize, Deserialize)]
pub struct PluginCalls {
    /// One for each verb whose last call ended badly.
    pub failing: Vec<FailingCall>,
    pub storm: Option<RetryStorm>,
    /// When the last call began that loaded the plugin, as `init` does, and exited with 0.
    pub last_load: Option<Timestamp>,
    /// `None` if the calls do not show it.
    pub needs_manager: Option<bool>,
}

#[derive(Serialize, Deserialize)]
pub struct FailingCall {
    pub verb: Option<String>,
    /// `None` if only the exit status or the signal is known.
    pub cause: Option<Cause>,
    pub status: Option<i32>,
    pub count: u64,
    pub last: Timestamp,
    /// The policy has been reloaded since.
    pub is_before_reload: bool,
    pub detail: String,
    pub remedy: String,
}

pub struct HungCall {
    pub call: RunningCall,
    pub workload: Workload,
}

/// Calls of the verb that a consumer repeats until it accepts the reply.
#[derive(Serialize, Deserialize)]
pub struct RetryStorm {
    pub count: u64,
    pub last: Timestamp,
}
