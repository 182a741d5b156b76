//! `execfs log`.

use std::process::ExitCode;

use crate::model::{Error, Result};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> Result<ExitCode> {
    Err(Error::failed("`log` is not available yet"))
}
