//! Hidden commands, which only the daemon and the packages run.

use std::path::Path;
use std::process::ExitCode;

use crate::model::{Context, Result};

pub fn run() -> Result<ExitCode> {
    crate::fs::helper::run().cannot("work for the daemon").map(|()| ExitCode::SUCCESS)
}

pub fn write_stop_post() -> Result<ExitCode> {
    crate::daemon::stop_post::write().cannot("write /run/execfs/stop-post")?;
    Ok(ExitCode::SUCCESS)
}

pub fn write_log(log: &Path) -> Result<ExitCode> {
    crate::log::write::process::run(log).cannot("write the log").map(|()| ExitCode::SUCCESS)
}
