//! What `install` asks SELinux before it changes anything. A question that cannot be asked, as in a
//! dry run by an ordinary user, stops nothing.

use std::io;
use std::path::Path;

use crate::config::Config;
use crate::daemon::registry;
use crate::host::consumer::discover;
use crate::host::mount_status::HostMounts;
use crate::model::{Error, FileKind, Pid, RawName, Result};
use crate::sys::file;
use crate::sys::selinux::{self, Class, Label};

/// What the policies of Fedora and Debian give a FUSE mount that has no `context=`.
const FUSE_LABEL: &str = "system_u:object_r:fusefs_t:s0";

/// Returns a warning for each consumer that the mount's label would shut out.
pub fn check(config: &Config, binary: &Path) -> Result<Vec<String>> {
    if !selinux::is_enabled() {
        return Ok(Vec::new());
    }
    if let Ok(Some(why)) = binary_problem(binary) {
        let binary = RawName::new(binary);
        return Err(Error::failed(format!("SELinux would not let {binary} serve: {why}")).next(
            format!("run `chcon -t bin_t {}`; `mv` keeps a download's label", binary.shell()),
        ));
    }
    let context = config.context.as_deref().unwrap_or(FUSE_LABEL);
    match Label::parse(context.as_bytes()).and_then(|label| Ok((label.is_valid()?, label))) {
        Ok((true, label)) => shut_out_consumers(config, &label),
        Ok((false, label)) if config.context.is_some() => {
            Err(Error::usage(format!("the SELinux policy has no context {label}"))
                .next("correct --context, or load the module that defines it"))
        }
        _ => Ok(Vec::new()),
    }
}

/// The binary's label decides whether systemd may run it, and in which domain.
fn binary_problem(binary: &Path) -> io::Result<Option<String>> {
    let label = Label::of_file(file::open_path(binary)?)?;
    let systemd = Label::of_process(Pid(1))?;
    if systemd.denied(&label, Class::FILE, &["execute"])?.is_some() {
        return Ok(Some(format!("systemd may not execute its label, {label}")));
    }
    let daemon = systemd.transition(&label, Class::PROCESS, "".as_ref())?;
    let device = Label::of_file(file::open_path("/dev/fuse".as_ref())?)?;
    let denied = daemon.denied(&device, FileKind::CharDevice.into(), &["open", "read", "write"])?;
    Ok(denied.map(|_| {
        format!("with the label {label} it would run as {daemon}, which may not open /dev/fuse")
    }))
}

fn shut_out_consumers(config: &Config, mount: &Label) -> Result<Vec<String>> {
    let on_directories: &[_] = match config.kind.protocol().consumer_watches_directory {
        true => &["search", "read", "open", "watch"],
        false => &["search"],
    };
    let needs = [
        (Class::DIR, "directories", on_directories),
        (Class::FILE, "files", &["execute", "read", "open", "execute_no_trans"]),
    ];
    let source = registry::resolve(&config.source);
    let found = discover::all(config.kind, &HostMounts::gather(None)?).consumers;
    let consumers = found.into_iter().map(|process| process.consumer);
    let readers = consumers.filter(|consumer| consumer.source.as_ref() == Some(&source));
    let warnings = readers.filter_map(|consumer| {
        let own = Label::of_process(consumer.label.pid?).ok()?;
        needs.into_iter().find_map(|(class, what, permissions)| {
            let denied = own.denied(mount, class, permissions).ok()??;
            Some(format!(
                "SELinux shuts {} out of the mount: {own} lacks `{denied}` on {what} labelled \
                 {mount}. Give a --context that it may use, or allow that in the policy",
                consumer.label
            ))
        })
    });
    Ok(warnings.collect())
}
