//! `execfs reload`

use std::process::ExitCode;

use super::options::WhichMount;
use super::output;
use crate::daemon_client;
use crate::model::{RawName, Result};

/// Apply the configuration file's grants to a running mount
///
/// They hold for the very next exec. A bad file leaves the old grants in force.
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  execfs check /etc/execfs/plugins.toml && execfs reload")]
pub struct Args {
    #[command(flatten)]
    mount: WhichMount,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let record = args.mount.pick()?;
    let mut reloaded = daemon_client::reload(record.device).map_err(|mut error| {
        if error.is_usage {
            error.message += " (the old policy stays in force)";
        }
        error
    })?;
    if record.config_file.is_none() {
        reloaded
            .warnings
            .push("the mount was started without --config, so there is no file to read".into());
    }
    if args.json {
        output::json(&reloaded)?;
    } else {
        reloaded.warnings.iter().for_each(output::warn);
        let count = reloaded.grants;
        let plural = if count == 1 { "" } else { "s" };
        output::line(format_args!(
            "Reloaded {}: {count} grant{plural} in force.",
            RawName::new(&record.mountpoint)
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}
