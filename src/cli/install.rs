//! `execfs install`.

use std::process::ExitCode;

use crate::model::{Error, Result};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> Result<ExitCode> {
    Err(Error::failed("`install` is not available yet"))
}
