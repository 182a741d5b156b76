//! The settings of the running kernel that affect an exec.

use std::fs;
use std::path::Path;

use crate::exec::format::binfmt_misc::MiscHandler;

/// The enabled binfmt_misc handlers, newest first, which is how the kernel tries them.
pub fn misc_handlers() -> Vec<MiscHandler> {
    let directory = Path::new("/proc/sys/fs/binfmt_misc");
    if !fs::read(directory.join("status")).is_ok_and(|status| status == b"enabled\n") {
        return Vec::new();
    }
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| MiscHandler::parse(&fs::read(entry.path()).ok()?)).collect()
}

/// Whether the kernel runs its processor's 32-bit programs, where that can be told.
pub fn runs_32_bit_programs() -> Option<bool> {
    if !cfg!(target_arch = "x86_64") {
        return None;
    }
    let command_line = fs::read_to_string("/proc/cmdline").ok()?;
    let mut options = command_line.split_ascii_whitespace().rev();
    let setting = options.find_map(|option| option.strip_prefix("ia32_emulation="));
    // The kernel parses the value with `kstrtobool`, which reads at most two letters.
    let is_off = match setting.unwrap_or_default().to_ascii_lowercase().as_bytes() {
        [b'0' | b'n' | b'f' | b'd', ..] | [b'o', b'f', ..] => true,
        [b'1' | b'y' | b't' | b'e', ..] | [b'o', b'n', ..] => false,
        _ => is_built_with("CONFIG_IA32_EMULATION_DEFAULT_DISABLED=y"),
    };
    // This setting exists only in a kernel that was built with the emulation.
    Some(!is_off && Path::new("/proc/sys/abi/vsyscall32").exists())
}

fn is_built_with(line: &str) -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let config = fs::read_to_string(format!("/boot/config-{}", release.trim_end()));
    config.is_ok_and(|config| config.lines().any(|own| own == line))
}

/// TOMOYO, which Debian's kernels run even with no policy, walks a program's path a second time.
pub fn resolves_path_twice() -> bool {
    Path::new("/sys/kernel/security/tomoyo").exists()
}

pub fn protects_symlinks() -> bool {
    fs::read("/proc/sys/fs/protected_symlinks").is_ok_and(|value| value != b"0\n")
}
