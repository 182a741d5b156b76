//! `execfs demo`: a real mount on a temporary directory, with each result checked.

mod sandbox;

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::errno::Errno;
use nix::sys::signal::Signal;

use crate::model::{Context, Error, Result, Uid, reason};
use sandbox::Sandbox;

const DRIVER: &str = "nodeagent~uds/uds";
const SCRIPT: &str = "example~disk/disk";
const OTHER_USER: Uid = Uid(1234);

/// What the demo's driver prints.
pub const DRIVER_REPLY: &str = r#"{"status":"Success","capabilities":{"attach":false}}"#;

pub enum DemoLine {
    Heading(&'static str),
    Detail(String),
    Succeeded(String),
    Failed(String),
}

/// Whether this process is the demo's driver. That is a copy of execfs: the host may have no shell.
pub fn is_driver() -> bool {
    env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(DRIVER))
}

/// Replaces this process with `sudo execfs demo`, and returns only if that fails.
pub fn exec_with_sudo() -> Result<std::convert::Infallible> {
    let binary = env::current_exe().cannot("find this program")?;
    let error = Command::new("sudo").arg("--").arg(&binary).arg("demo").exec();
    Err(Error::failed(format!("cannot run sudo: {}", reason(error)))
        .next(format!("run `{} demo` as root", binary.display())))
}

/// Runs the demo and cleans up. Returns the signal that interrupted it, if one did.
pub fn run(print: fn(DemoLine) -> Result<()>) -> Result<Option<Signal>> {
    let mut demo = Demo { sandbox: Sandbox::new()?, print };
    let result = demo.run_steps();
    match demo.sandbox.interruption() {
        None => result.map(|()| None),
        signal => Ok(signal),
    }
}

struct Demo {
    sandbox: Sandbox,
    print: fn(DemoLine) -> Result<()>,
}

impl Demo {
    fn run_steps(&mut self) -> Result<()> {
        let plugins = self.sandbox.plugins();
        self.heading("1. An installer leaves a driver that only root may run.")?;
        let program = std::fs::read("/proc/self/exe").cannot("read this program")?;
        self.sandbox.install(DRIVER, &program)?;
        let before = self.sandbox.stat(DRIVER)?;
        self.detail(format!("{before}  {}", plugins.join(DRIVER).display()))?;

        self.heading("2. The controller manager runs as nobody (uid 65534), and is refused.")?;
        self.exec(Uid::NOBODY, DRIVER, Some(Errno::EACCES))?;

        self.heading("3. With execfs mounted, that user can run it. Other users still cannot.")?;
        self.detail(format!("# execfs mount {}", plugins.display()))?;
        self.sandbox.mount()?;
        self.exec(Uid::NOBODY, DRIVER, None)?;
        self.exec(OTHER_USER, DRIVER, Some(Errno::EACCES))?;

        self.heading(
            "4. A second driver exists and is granted, yet it fails as if it were missing.",
        )?;
        self.sandbox.install(SCRIPT, b"#!/bin/sh\r\necho '{\"status\":\"Success\"}'\r\n")?;
        self.exec(Uid::NOBODY, SCRIPT, Some(Errno::ENOENT))?;

        self.heading("5. The log has every attempt, with the true cause of each failure.")?;
        self.detail("# execfs log".into())?;
        self.sandbox.unmount()?;
        self.sandbox.show_log()?;

        self.heading("6. On disk, the driver has the mode, owner and change time that it had.")?;
        let after = self.sandbox.stat(DRIVER)?;
        self.detail(format!("{after}  {}", plugins.join(DRIVER).display()))?;
        if after == before { Ok(()) } else { Err(unexpected("the driver has changed on disk")) }
    }

    fn heading(&mut self, text: &'static str) -> Result<()> {
        match self.sandbox.interruption() {
            Some(signal) => Err(Error::failed(signal)),
            None => (self.print)(DemoLine::Heading(text)),
        }
    }

    fn detail(&self, text: String) -> Result<()> {
        (self.print)(DemoLine::Detail(text))
    }

    /// Runs `driver init` as `user`, and checks that execve fails with `expected`, or succeeds.
    fn exec(&self, user: Uid, driver: &str, expected: Option<Errno>) -> Result<()> {
        let mut command = Command::new(self.sandbox.plugins().join(driver));
        command.arg("init").uid(user.0).gid(user.0).current_dir("/");
        self.detail(format!("uid {user:<5} $ {driver} init"))?;
        let is_as_expected = match command.output() {
            Ok(output) => {
                let reply = String::from_utf8_lossy(&output.stdout).trim_end().into();
                (self.print)(DemoLine::Succeeded(reply))?;
                expected.is_none() && output.status.success()
            }
            Err(error) => {
                let errno = crate::sys::errno(error);
                (self.print)(DemoLine::Failed(reason(errno)))?;
                expected == Some(errno)
            }
        };
        if is_as_expected {
            Ok(())
        } else {
            Err(unexpected("that is not the answer that was expected"))
        }
    }
}

fn unexpected(what: &str) -> Error {
    Error::failed(what).next("run `execfs doctor` to check this host")
}
