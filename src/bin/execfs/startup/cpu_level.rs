//! The x86-64 microarchitecture level that a program needs, and the one that this processor has.

use std::fmt;

use memchr::memmem;
use object::NativeEndian;
use object::elf::{self, FileHeader64};
use object::read::elf::NoteIterator;

use crate::exec::format::Contents;
use crate::exec::format::elf::Program;

/// Go's own tools look for its build information within this many bytes of a data segment.
const GO_DATA: usize = 64 << 10;
const MAX_SEGMENTS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CpuLevel(pub u32);

impl CpuLevel {
    #[cfg(target_arch = "x86_64")]
    pub fn of_host() -> Option<Self> {
        macro_rules! has_all {
            ($($feature:tt)+) => { $(std::arch::is_x86_feature_detected!($feature))&&+ };
        }
        let levels = [
            has_all!("cmpxchg16b" "popcnt" "sse3" "ssse3" "sse4.1" "sse4.2"),
            has_all!("avx" "avx2" "bmi1" "bmi2" "f16c" "fma" "lzcnt" "movbe"),
            has_all!("avx512f" "avx512bw" "avx512cd" "avx512dq" "avx512vl"),
        ];
        Some(Self(1 + levels.into_iter().take_while(|&has_level| has_level).count() as u32))
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn of_host() -> Option<Self> {
        None
    }

    /// From `GNU_PROPERTY_X86_ISA_1_NEEDED`, which glibc's loader enforces.
    pub fn in_note(program: &Program, file: &(impl Contents + ?Sized)) -> Option<Self> {
        let segment = program.segments(elf::PT_GNU_PROPERTY).next()?;
        let bytes = file.read(segment.offset, segment.file_size.min(1024) as usize).ok()?;
        let mut notes =
            NoteIterator::<FileHeader64<NativeEndian>>::new(NativeEndian {}, 8, &bytes).ok()?;
        let mut properties = notes.next().ok()??.gnu_properties(NativeEndian {})?;
        while let Some(property) = properties.next().ok()? {
            if property.pr_type() == elf::GNU_PROPERTY_X86_ISA_1_NEEDED {
                return Some(Self(1 + property.data_u32(NativeEndian {}).ok()?.checked_ilog2()?));
            }
        }
        None
    }

    /// From `GOAMD64`, which Go's runtime enforces.
    pub fn of_go(program: &Program, file: &(impl Contents + ?Sized)) -> Option<Self> {
        const SETTING: &[u8] = b"\nbuild\tGOAMD64=v";
        let data = program.segments(elf::PT_LOAD).filter(|segment| segment.flags & elf::PF_W != 0);
        data.take(MAX_SEGMENTS).find_map(|segment| {
            let bytes = file.read_long(segment.offset, GO_DATA).ok()?;
            let info = &bytes[memmem::find(&bytes, b"\xff Go buildinf:")?..];
            let digit = *info.get(memmem::find(info, SETTING)? + SETTING.len())?;
            char::from(digit).to_digit(10).map(Self)
        })
    }
}

impl fmt::Display for CpuLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "x86-64-v{}", self.0)
    }
}
