//! `execfs suggest`.

use std::process::ExitCode;

use crate::model::{Error, Result};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> Result<ExitCode> {
    Err(Error::failed("`suggest` is not available yet"))
}
