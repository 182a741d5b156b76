//! `state.json`: what a daemon saves for the next one, beside the filesystem's own state files.

use std::io;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::registry;
use crate::audit::call::SavedCall;
use crate::config::Config;
use crate::model::Device;
use crate::sys::atomic_write;

/// Of this file, the journals, the backlog, and the names in systemd's store. A later release must go
/// on reading every earlier version.
///
/// Version 2 added narrowed grants, `read_only` and the backlog. Version 3 gave the backlog a second
/// header, and its notes checksums of paths.
const VERSION: u32 = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedState {
    pub mounted: Timestamp,
    pub takeovers: u64,
    #[serde(rename = "greeting")]
    pub init: InitExchange,
    /// The last one that loaded.
    pub config: Config,
    /// The daemon stopped cleanly, with every request answered.
    pub is_clean: bool,
    /// Each has a pidfd in systemd's store, named by its index here.
    pub running: Vec<SavedCall>,
    /// The last change could not be written.
    #[serde(skip)]
    pub is_unsaved: bool,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    state: T,
}

/// The kernel's INIT request, which it sends only once, and our reply.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InitExchange {
    pub request: Vec<u8>,
    pub reply: Vec<u8>,
}

fn path(device: Device) -> PathBuf {
    registry::directory(device).join("state.json")
}

impl SavedState {
    pub fn load(device: Device) -> io::Result<Self> {
        Self::parse(&std::fs::read(path(device))?)
    }

    pub fn parse(json: &[u8]) -> io::Result<Self> {
        match serde_json::from_slice::<Versioned<()>>(json)?.version {
            1..=VERSION => Ok(serde_json::from_slice(json)?),
            other => Err(io::Error::other(format!(
                "its state has version {other}, and this release reads up to version {VERSION}"
            ))),
        }
    }

    pub fn to_json(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&Versioned { version: VERSION, state: self })
    }

    /// If this fails it leaves no file: a takeover with an older one could bring back a grant.
    pub fn save_change(&mut self, device: Device) {
        self.is_unsaved = self.save(device).is_err();
        if self.is_unsaved {
            _ = std::fs::remove_file(path(device));
        }
        // The removal may have made enough room.
        if let Err(error) = self.save_if_unsaved(device) {
            tracing::error!(
                "cannot write {}, and will keep trying: {error}",
                path(device).display()
            );
        }
    }

    pub fn save_if_unsaved(&mut self, device: Device) -> io::Result<()> {
        if self.is_unsaved {
            self.save(device)?;
            self.is_unsaved = false;
        }
        Ok(())
    }

    pub fn save(&self, device: Device) -> io::Result<()> {
        atomic_write::replace(&path(device), 0o644, &self.to_json()?)
    }
}
