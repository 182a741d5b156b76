//! Bounded reads of the headers of a file.

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// The kernel chooses a handler by this many bytes, padded with zeros.
pub const HEAD_SIZE: usize = 256;

pub type Head = [u8; HEAD_SIZE];

/// A file that can be read anywhere. No parser asks for more than a page at a time.
pub trait Contents {
    fn size(&self) -> u64;

    /// `length` bytes from `offset`, or fewer at the end of the file.
    fn read(&self, offset: u64, length: usize) -> io::Result<Cow<'_, [u8]>>;

    /// The same, for more than a page.
    fn read_long(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let length = self.size().saturating_sub(offset).min(length as u64) as usize;
        let mut bytes = Vec::with_capacity(length);
        for done in (0..length).step_by(READ_LIMIT) {
            bytes.extend_from_slice(
                &self.read(offset + done as u64, READ_LIMIT.min(length - done))?,
            );
        }
        Ok(bytes)
    }

    fn head(&self) -> io::Result<Head> {
        let mut head = [0; HEAD_SIZE];
        head.iter_mut().zip(&*self.read(0, HEAD_SIZE)?).for_each(|(to, from)| *to = *from);
        Ok(head)
    }
}

impl Contents for [u8] {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Cow<'_, [u8]>> {
        let rest = usize::try_from(offset).ok().and_then(|offset| self.get(offset..));
        let rest = rest.unwrap_or_default();
        Ok(rest.get(..length).unwrap_or(rest).into())
    }
}

/// No read is longer than this. An exec needs three at most: the file's start, its program headers
/// and its loader's name.
const READ_LIMIT: usize = 4096;

/// Enough for the first read to bring all three, in most programs.
const FIRST_READ: usize = 1024;

/// Reads by offset alone, since other threads use the same descriptor.
pub struct FileHeaders<'a> {
    file: &'a File,
    size: u64,
    start: Vec<u8>,
}

impl<'a> FileHeaders<'a> {
    pub fn of(file: &'a File) -> io::Result<Self> {
        let start = read_at(file, 0, FIRST_READ)?;
        let is_all = start.len() < FIRST_READ;
        let size = if is_all { start.len() as u64 } else { file.metadata()?.len() };
        Ok(Self { file, size, start })
    }
}

impl Contents for FileHeaders<'_> {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Cow<'_, [u8]>> {
        let end = offset.saturating_add(length as u64).min(self.size);
        if offset >= end || end <= self.start.size() {
            return self.start[..].read(offset, length);
        }
        read_at(self.file, offset, length.min(READ_LIMIT)).map(Cow::Owned)
    }
}

/// A regular file gives a short read only at its end.
fn read_at(file: &File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    let count = file.read_at(&mut bytes, offset)?;
    bytes.truncate(count);
    Ok(bytes)
}
