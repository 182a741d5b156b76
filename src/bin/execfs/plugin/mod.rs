//! What the commands know about each kind of plugin, beyond the library's [`Protocol`].
//!
//! [`facts`] is a table of who runs a kind, and where. [`layout`] reads a plugin directory,
//! [`settings`] reads a consumer's flags and files, and [`reply`] judges how a call ended. Each
//! matches on [`Kind`], so the compiler lists what a new kind needs. [`logs`] reads a consumer's
//! own errors.

mod go_json;
mod kinds;
pub mod layout;
pub mod logs;
pub mod reply;
mod secrets;
pub mod settings;

use serde::{Deserialize, Serialize};

pub use execfs::plugin::*;
pub use kinds::facts;
pub use reply::{Reply, ReplyStream};
pub use secrets::Secrets;
pub use settings::{ConfigFiles, Configuration, ConsumerRole, PluginDirSetting};

use crate::log::record::printable;
use crate::model::Cause;

/// A way in which a plugin, or a file that belongs to it, breaks the protocol.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Defect {
    pub cause: Cause,
    pub detail: String,
    pub advice: String,
    pub command: Option<String>,
}

impl Defect {
    pub fn new(cause: Cause, detail: String, advice: impl Into<String>) -> Self {
        Self { cause, detail, advice: advice.into(), command: None }
    }

    fn with_command(self, command: String) -> Self {
        Self { command: Some(command), ..self }
    }
}

/// A consumer's error as one line that is safe to print: its start, with secrets masked.
fn quote(error: &str) -> String {
    const LONGEST: usize = 500;
    let line = Vec::from_iter(error.split_whitespace()).join(" ");
    let start = Secrets::default().with_output(line.as_bytes()).mask(line.as_bytes(), LONGEST);
    let more = if line.len() > LONGEST { "…" } else { "" };
    printable(&String::from_utf8_lossy(&start)) + more
}
