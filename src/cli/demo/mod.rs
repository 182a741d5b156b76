//! `execfs demo`.

mod stage;

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use nix::errno::Errno;

use super::output::{self, Style, paint};
use crate::model::{Context, Error, Result, Uid, reason};
use stage::Stage;

const DRIVER: &str = "nodeagent~uds/uds";
const SCRIPT: &str = "example~disk/disk";
const STRANGER: Uid = Uid(1234);

/// Show the whole job, for real, on a temporary directory
///
/// Installs a driver that only root may run, mounts execfs over it, runs it as two users, and shows
/// the log. It needs root, so it goes through sudo if it has to. It leaves nothing behind.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  execfs demo")]
pub struct Args {}

pub fn run(_: Args) -> Result<ExitCode> {
    if !nix::unistd::geteuid().is_root() {
        let binary = env::current_exe().cannot("find this program")?;
        output::warn("the demo mounts a filesystem, which needs root, so it goes through sudo");
        let error = Command::new("sudo").arg("--").arg(&binary).arg("demo").exec();
        return Err(Error::failed(format!("cannot run sudo: {}", reason(error)))
            .next(format!("run `{} demo` as root", binary.display())));
    }
    let mut stage = Stage::new()?;
    let played = play(&mut stage);
    let interruption = stage.interruption();
    drop(stage);
    match interruption {
        Some(signal) => Ok(ExitCode::from(128 + signal as u8)),
        None => played.map(|()| ExitCode::SUCCESS),
    }
}

/// The demo's driver is a copy of this program, since the host may have no shell.
pub fn as_driver() -> Option<Result<ExitCode>> {
    Path::new(&env::args_os().next()?).ends_with(DRIVER).then(|| {
        output::line(r#"{"status":"Success","capabilities":{"attach":false}}"#)
            .map(|()| ExitCode::SUCCESS)
    })
}

fn play(stage: &mut Stage) -> Result<()> {
    heading(stage, "1. An installer leaves a driver that only root may run.")?;
    stage.install(DRIVER, &std::fs::read("/proc/self/exe").cannot("read this program")?)?;
    let before = stage.on_disk(DRIVER)?;
    output::line(format_args!("   {before}  {}", stage.plugins().join(DRIVER).display()))?;

    heading(stage, "2. The controller manager runs as nobody (uid 65534), and is refused.")?;
    attempt(stage, Uid::NOBODY, DRIVER, Some(Errno::EACCES))?;

    heading(stage, "3. With execfs mounted, that user can run it. Other users still cannot.")?;
    output::line(format_args!("   # execfs mount {}", stage.plugins().display()))?;
    stage.mount()?;
    attempt(stage, Uid::NOBODY, DRIVER, None)?;
    attempt(stage, STRANGER, DRIVER, Some(Errno::EACCES))?;

    heading(
        stage,
        "4. A second driver exists and is granted, yet it fails as if it were missing.",
    )?;
    stage.install(SCRIPT, b"#!/bin/sh\r\necho '{\"status\":\"Success\"}'\r\n")?;
    attempt(stage, Uid::NOBODY, SCRIPT, Some(Errno::ENOENT))?;

    heading(stage, "5. The log has every attempt, with the true cause of each failure.")?;
    output::line("   # execfs log")?;
    stage.unmount()?;
    stage.show_log()?;

    heading(stage, "6. On disk, the driver has the mode, owner and change time that it had.")?;
    let after = stage.on_disk(DRIVER)?;
    output::line(format_args!("   {after}  {}", stage.plugins().join(DRIVER).display()))?;
    if after != before {
        return Err(surprise("the driver has changed on disk"));
    }
    output::line("\nOn a real host, start with `execfs doctor`, and then `execfs install DIR`.")
}

fn heading(stage: &mut Stage, text: &str) -> Result<()> {
    stage.go_on()?;
    output::line(format_args!("\n{}", paint(Style::Heading, text)))
}

/// Runs `driver init` as `user`, and checks that the kernel's answer is the one announced.
fn attempt(stage: &Stage, user: Uid, driver: &str, expected: Option<Errno>) -> Result<()> {
    let mut command = Command::new(stage.plugins().join(driver));
    command.arg("init").uid(user.0).gid(user.0).current_dir("/");
    let (as_expected, answer) = match command.output() {
        Ok(ran) => (
            expected.is_none() && ran.status.success(),
            paint(Style::Good, String::from_utf8_lossy(&ran.stdout).trim_end()),
        ),
        Err(error) => (
            error.raw_os_error().map(Errno::from_raw) == expected,
            paint(Style::Bad, reason(error)),
        ),
    };
    output::line(format_args!("   uid {user:<5} $ {driver} init\n   {answer}"))?;
    if as_expected { Ok(()) } else { Err(surprise("that is not the answer that was expected")) }
}

fn surprise(what: &str) -> Error {
    Error::failed(what).next("run `execfs doctor` to check this host")
}
