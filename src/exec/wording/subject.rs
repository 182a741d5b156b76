//! How a sentence names the file at fault.

use std::path::Path;

use crate::exec::error::{FailedPath, Place};
use crate::model::RawName;

impl FailedPath {
    pub fn name(&self) -> String {
        match (self.path.as_os_str().is_empty(), self.place) {
            (true, Place::Mount) => "the plugin directory".into(),
            _ => self.argument(),
        }
    }

    fn argument(&self) -> String {
        match self.path.as_os_str().as_encoded_bytes() {
            [] => ".".into(),
            [b'-', ..] => RawName::new(Path::new(".").join(&self.path)).shell(),
            _ => RawName::new(&self.path).shell(),
        }
    }

    /// `command` with this subject as its last argument, and where to run it.
    pub(super) fn command(&self, command: &str) -> String {
        let place = if self.place == Place::Mount { " in the plugin directory" } else { "" };
        format!("`{command} {}`{place}", self.argument())
    }
}
