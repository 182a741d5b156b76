//! The terms agreed with the kernel when the mount is made.

use std::io;

use fuser::{InitFlags, KernelConfig};

/// What the kernel offered, of the things that we can do without.
#[derive(Clone, Copy, Default)]
pub struct Kernel {
    pub passthrough: bool,
    pub resend: bool,
}

impl Kernel {
    /// A successor must come to the same terms, so they depend on nothing but the kernel's offer.
    pub(super) fn agree(config: &mut KernelConfig) -> io::Result<Self> {
        let offered = config.capabilities();
        let needed = InitFlags::FUSE_POSIX_ACL | InitFlags::FUSE_DONT_MASK;
        let welcome = InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_PASSTHROUGH;
        config
            .add_capabilities(needed | (welcome & offered))
            .map_err(|missing| io::Error::other(format!("the kernel lacks {missing:?}")))?;
        _ = config.set_max_stack_depth(1);
        _ = config.set_max_write(128 << 10);
        _ = config.set_max_background(1024);
        Ok(Self {
            passthrough: offered.contains(InitFlags::FUSE_PASSTHROUGH),
            resend: offered.contains(InitFlags::FUSE_HAS_RESEND),
        })
    }
}
