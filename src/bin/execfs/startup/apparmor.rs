//! Profiles, and questions to the loaded AppArmor policy through securityfs.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::model::{Credentials, Gid, RawName, Uid};
use crate::sys::creds::CredentialsGuard;

pub const EXECUTE: u32 = 1;
pub const READ: u32 = 4;
pub const MAP: u32 = 0x1_0000;
const CLASS_FILE: u8 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    pub name: RawName,
    /// It allows every exec, and all else that no `deny` rule names.
    complains: bool,
}

impl Profile {
    /// From `/proc/PID/attr/apparmor/current`. `None` for a process that is not confined.
    pub fn parse(current: &[u8]) -> Option<Self> {
        let current = current.trim_ascii_end();
        let (name, mode) = current.split_at(memchr::memmem::rfind(current, b" (")?);
        let complains = mode == b" (complain)";
        (mode != b" (unconfined)").then(|| Self { name: RawName::from_bytes(name), complains })
    }

    /// Whether it gives all of `wanted` on the file at `path`.
    pub fn allows(&self, path: &Path, is_owner: bool, wanted: u32) -> io::Result<bool> {
        if self.complains && wanted == EXECUTE {
            return Ok(true);
        }
        let access = "/sys/kernel/security/apparmor/.access";
        let mut file = File::options().read(true).write(true).open(access)?;
        // The kernel applies the `owner` rules if, and only if, the fsuid that asks is 0.
        let other = Credentials::plain(Uid(65534), Gid(65534));
        let needs_other = !is_owner && nix::unistd::geteuid().is_root();
        let _guard = needs_other.then(|| CredentialsGuard::as_caller(&other)).transpose()?;
        let path = path.as_os_str().as_bytes();
        file.write_all(&[b"label\0", self.name.as_bytes(), &[0, CLASS_FILE], path].concat())?;
        let answer = io::read_to_string(file)?;
        let mask = |name: &str| {
            let digits =
                answer.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(" 0x"));
            digits
                .and_then(|hex| u32::from_str_radix(hex, 16).ok())
                .ok_or(io::ErrorKind::InvalidData)
        };
        // A `deny` rule shows as a permission that is left out, and whose refusal is not logged.
        let refused = wanted & (!mask("allow")? | mask("deny")?);
        Ok(refused & if self.complains { mask("quiet")? } else { u32::MAX } == 0)
    }
}
