//! `execfs demo`.

use std::process::ExitCode;

use super::output::{self, Style, paint};
use crate::demo::{self, DemoLine};
use crate::model::Result;

/// Show the whole job, for real, on a temporary directory
///
/// Installs a driver that only root may run, mounts execfs over it, runs it as two users, and shows
/// the log. It needs root, so it goes through sudo if it has to. It leaves nothing behind.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  execfs demo")]
pub struct Args {}

pub fn run(_: Args) -> Result<ExitCode> {
    if !nix::unistd::geteuid().is_root() {
        output::warn("the demo mounts a filesystem, which needs root, so it goes through sudo");
        demo::exec_with_sudo()?;
    }
    if let Some(signal) = demo::run(print)? {
        return Ok(ExitCode::from(128 + signal as u8));
    }
    output::line("\nOn a real host, run `execfs doctor`. It prints the commands that you need.")?;
    Ok(ExitCode::SUCCESS)
}

/// Prints the driver's reply, if this process is the demo's driver.
pub fn as_driver() -> Option<Result<ExitCode>> {
    demo::is_driver().then(|| output::line(demo::DRIVER_REPLY).map(|()| ExitCode::SUCCESS))
}

fn print(line: DemoLine) -> Result<()> {
    output::line(match line {
        DemoLine::Heading(text) => format!("\n{}", paint(Style::Heading, text)),
        DemoLine::Detail(text) => format!("   {text}"),
        DemoLine::Succeeded(text) => format!("   {}", paint(Style::Good, text)),
        DemoLine::Failed(text) => format!("   {}", paint(Style::Bad, text)),
    })
}
