//! The arguments and the environment that a consumer was started with.

use std::collections::HashMap;
use std::path::Path;

use super::units;
use crate::host::mount_users;
use crate::proc::Process;

pub struct Invocation {
    pub arguments: Vec<String>,
    /// It may hold secrets.
    pub environment: HashMap<String, String>,
}

impl Invocation {
    /// This may hang: both are in the process's memory, which may be paged from a stalled mount.
    pub fn of(process: &Process) -> Self {
        let arguments = arguments(process);
        Self::behind_title(process, &arguments).unwrap_or_else(|| {
            let variables = strings(process, "environ");
            let pairs = variables.iter().filter_map(|variable| variable.split_once('='));
            // Of two variables with one name, Go takes the first.
            let environment = pairs.rev().map(|(name, value)| (name.into(), value.into()));
            Self { environment: environment.collect(), arguments }
        })
    }

    /// k3s overwrites both with a title such as "/usr/local/bin/k3s server". Its unit still has them.
    fn behind_title(process: &Process, shown: &[String]) -> Option<Self> {
        let is_k3s = |program: &str| {
            Path::new(program)
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"k3s"))
        };
        let [title] = shown else { return None };
        title.split(' ').next().filter(|program| is_k3s(program))?;
        let service = mount_users::service(process).filter(|_| process.container().id.is_none())?;
        units::invocation_of(&service)
            .filter(|unit| unit.arguments.first().is_some_and(|program| is_k3s(program)))
    }
}

/// As the process shows them. This may hang too.
pub fn arguments(process: &Process) -> Vec<String> {
    strings(process, "cmdline")
}

fn strings(process: &Process, file: &str) -> Vec<String> {
    let bytes = process.read(file).unwrap_or_default();
    String::from_utf8_lossy(&bytes).trim_end_matches('\0').split('\0').map(String::from).collect()
}
