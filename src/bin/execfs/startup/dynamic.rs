//! The dynamic section of an ELF file: what it asks of the loader, and the versions that it defines.

use object::elf;

use crate::exec::format::Contents;
use crate::exec::format::elf::{Program, Segment};
use crate::model::RawName;

const MAX_SECTION: usize = 16 << 10;
/// For all the strings of one file. Each entry of a list has a string, so this ends every loop.
const STRING_BUDGET: usize = 64 << 10;
const STRING_OVERHEAD: usize = 32;
const NAME_MAX: usize = 256;
const PATH_MAX: usize = 4096;

#[derive(Debug, Default)]
pub struct Dynamic {
    pub needed: Vec<RawName>,
    pub soname: Option<RawName>,
    /// `None` if there is a `runpath`, which overrides it.
    pub rpath: Option<RawName>,
    pub runpath: Option<RawName>,
    /// `DF_1_NODEFLIB`.
    pub skips_default_directories: bool,
    /// Each library, with the symbol versions that it must define.
    pub required_versions: Vec<(RawName, Vec<RawName>)>,
    pub defined_versions: Vec<RawName>,
}

struct Reader<'a, C: ?Sized> {
    file: &'a C,
    /// The offset of the string table.
    strings: u64,
    budget: usize,
}

/// `None` if the section is missing, damaged, or larger than that of any real program.
pub fn parse(program: &Program, file: &(impl Contents + ?Sized)) -> Option<Dynamic> {
    let section = program.segments(elf::PT_DYNAMIC).next()?;
    let bytes = file.read_long(section.offset, MAX_SECTION.min(section.file_size as usize)).ok()?;
    let word = if program.architecture.is_64_bit { 8 } else { 4 };
    let entries = bytes.chunks_exact(2 * word).map(|entry| entry.split_at(word));
    let entries = entries.map(|(tag, value)| (number(tag), number(value)));
    let entries = entries.take_while(|&(tag, _)| tag != u64::from(elf::DT_NULL));
    let values = |tag: u32| {
        entries.clone().filter(move |entry| entry.0 == u64::from(tag)).map(|entry| entry.1)
    };
    let offset_of = |address: u64| {
        program.segments(elf::PT_LOAD).find_map(|segment: &Segment| {
            let within =
                address.checked_sub(segment.address).filter(|&offset| offset < segment.file_size);
            segment.offset.checked_add(within?)
        })
    };

    let strings = offset_of(values(elf::DT_STRTAB).last()?)?;
    let mut reader = Reader { file, strings, budget: STRING_BUDGET };
    let mut dynamic = Dynamic::default();
    for (tag, value) in entries.clone() {
        match u32::try_from(tag).ok()? {
            elf::DT_NEEDED => dynamic.needed.push(reader.string(value, NAME_MAX)?),
            elf::DT_SONAME => dynamic.soname = Some(reader.string(value, NAME_MAX)?),
            elf::DT_RUNPATH => dynamic.runpath = Some(reader.string(value, PATH_MAX)?),
            elf::DT_RPATH if values(elf::DT_RUNPATH).next().is_none() => {
                dynamic.rpath = Some(reader.string(value, PATH_MAX)?);
            }
            elf::DT_FLAGS_1 => {
                dynamic.skips_default_directories = value & u64::from(elf::DF_1_NODEFLIB) != 0;
            }
            elf::DT_VERNEED => dynamic.required_versions = reader.required(offset_of(value)?)?,
            elf::DT_VERDEF => dynamic.defined_versions = reader.defined(offset_of(value)?)?,
            _ => {}
        }
    }
    Some(dynamic)
}

/// An unsigned number of up to eight bytes, in the host's byte order.
pub fn number(bytes: &[u8]) -> u64 {
    let append = |number: u64, byte: &u8| number << 8 | u64::from(*byte);
    match cfg!(target_endian = "big") {
        true => bytes.iter().fold(0, append),
        false => bytes.iter().rev().fold(0, append),
    }
}

impl<C: Contents + ?Sized> Reader<'_, C> {
    fn string(&mut self, index: u64, limit: usize) -> Option<RawName> {
        let bytes = self.file.read(self.strings.checked_add(index)?, limit).ok()?;
        let length = memchr::memchr(0, &bytes)?;
        self.budget = self.budget.checked_sub(length + STRING_OVERHEAD)?;
        Some(RawName::from_bytes(&bytes[..length]))
    }

    /// Reads a list whose entries have `SIZE` bytes, and end with the distance to the next.
    fn list<const SIZE: usize, T>(
        &mut self,
        mut offset: u64,
        mut item: impl FnMut(&mut Self, u64, [u8; SIZE]) -> Option<T>,
    ) -> Option<Vec<T>> {
        let mut items = Vec::new();
        loop {
            let entry: [u8; SIZE] = (*self.file.read(offset, SIZE).ok()?).try_into().ok()?;
            items.push(item(self, offset, entry)?);
            match number(&entry[SIZE - 4..]) {
                0 => return Some(items),
                distance => offset += distance,
            }
        }
    }

    /// `Elf_Verneed` entries, each with a list of `Elf_Vernaux`.
    fn required(&mut self, offset: u64) -> Option<Vec<(RawName, Vec<RawName>)>> {
        self.list(offset, |reader, offset, need: [u8; 16]| {
            let library = reader.string(number(&need[4..8]), NAME_MAX)?;
            let first = offset + number(&need[8..12]);
            let versions = reader.list(first, |reader, _, version: [u8; 16]| {
                let is_weak = number(&version[4..6]) & u64::from(elf::VER_FLG_WEAK) != 0;
                let name = reader.string(number(&version[8..12]), NAME_MAX)?;
                Some((!is_weak).then_some(name))
            })?;
            Some((library, versions.into_iter().flatten().collect()))
        })
    }

    /// `Elf_Verdef` entries, each named by its first `Elf_Verdaux`.
    fn defined(&mut self, offset: u64) -> Option<Vec<RawName>> {
        self.list(offset, |reader, offset, definition: [u8; 20]| {
            let name = number(&reader.file.read(offset + number(&definition[12..16]), 4).ok()?);
            reader.string(name, NAME_MAX)
        })
    }
}
