//! Permission bits.

use std::fmt;
use std::ops::{BitAnd, BitOr, Sub};

/// One `rwx` triple.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Perms(u8);

impl Perms {
    pub const NONE: Self = Self(0);
    pub const READ: Self = Self(4);
    pub const WRITE: Self = Self(2);
    pub const EXECUTE: Self = Self(1);
    pub const READ_EXECUTE: Self = Self(5);
    pub const ALL: Self = Self(7);

    /// From the low three bits.
    pub const fn from_bits(bits: u32) -> Self {
        Self((bits & 7) as u8)
    }

    /// What open(2) needs with these flags.
    pub fn to_open(flags: i32) -> Self {
        match flags & libc::O_ACCMODE {
            libc::O_RDONLY if flags & libc::O_TRUNC == 0 => Self::READ,
            libc::O_WRONLY => Self::WRITE,
            _ => Self::READ | Self::WRITE,
        }
    }

    pub const fn bits(self) -> u32 {
        self.0 as u32
    }

    pub fn contains(self, other: Self) -> bool {
        self & other == other
    }
}

impl BitAnd for Perms {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Perms {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Sub for Perms {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl fmt::Display for Perms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        [(4, 'r'), (2, 'w'), (1, 'x')].into_iter().try_for_each(|(bit, letter)| {
            write!(f, "{}", if self.0 & bit == 0 { '-' } else { letter })
        })
    }
}

/// The twelve permission bits, without the file type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mode(u16);

impl Mode {
    pub const fn new(st_mode: u32) -> Self {
        Self((st_mode & 0o7777) as u16)
    }

    pub const fn bits(self) -> u32 {
        self.0 as u32
    }

    pub fn owner(self) -> Perms {
        Perms::from_bits(self.bits() >> 6)
    }

    /// The group's permissions, or the mask where there is an ACL.
    pub fn group(self) -> Perms {
        Perms::from_bits(self.bits() >> 3)
    }

    pub fn other(self) -> Perms {
        Perms::from_bits(self.bits())
    }

    pub fn with_group(self, group: Perms) -> Self {
        Self::new(self.bits() & !0o070 | group.bits() << 3)
    }

    pub fn has_execute_bit(self) -> bool {
        self.0 & 0o111 != 0
    }

    /// What chmod(1) needs so that the file runs for those who may read it. Plain `+x` would also let
    /// in users who have no access now.
    pub fn chmod_to_execute(self) -> &'static str {
        match [self.group(), self.other()].map(|perms| perms.contains(Perms::READ)) {
            [true, true] => "chmod +x",
            [true, false] => "chmod ug+x",
            [false, _] => "chmod u+x",
        }
    }

    /// Whether anyone but the owner might be able to write.
    pub fn is_writable_by_others(self) -> bool {
        self.0 & 0o022 != 0
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04o}", self.0)
    }
}
