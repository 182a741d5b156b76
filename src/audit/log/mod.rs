//! The exec log: writing it without making anyone wait, and reading it back.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::record::Line;
use crate::model::{Cause, Outcome};

/// What one daemon has seen since it started, dropped records included.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub outcomes: BTreeMap<Outcome, u64>,
    pub causes: BTreeMap<Cause, u64>,
    pub failed_exits: u64,
    pub lost: u64,
    pub last_failure: Option<Line>,
    /// Why the log cannot be written at present.
    pub write_error: Option<String>,
}
