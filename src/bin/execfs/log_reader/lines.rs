//! Splits a file into lines, in bounded memory and without copying them.

use std::io::{self, Read};
use std::ops::Range;

/// Longer than any that this release writes.
const LONGEST: usize = 4 * crate::log::truncate::MAX_LINE_BYTES;

pub struct Lines<R> {
    source: R,
    buffer: Vec<u8>,
    /// The part of the buffer that was read and not yet returned.
    pending: Range<usize>,
    /// The start of the pending line was too long to keep.
    overlong: bool,
    number: u64,
}

pub struct RawLine<'a> {
    /// From 1.
    pub number: u64,
    /// Without the newline; `None` if it was too long.
    pub bytes: Option<&'a [u8]>,
}

impl<'a> RawLine<'a> {
    /// Without a byte order mark, surrounding spaces, or the NULs that a crash can leave.
    pub fn text(&self) -> Option<&'a str> {
        let text = str::from_utf8(self.bytes?).ok()?;
        Some(text.trim_start_matches(['\u{feff}', '\0']).trim_ascii())
    }
}

impl<R: Read> Lines<R> {
    pub fn new(source: R) -> Self {
        Self { source, buffer: vec![0; LONGEST], pending: 0..0, overlong: false, number: 0 }
    }

    /// The next line that ends in a newline. After `None`, a file that grows may give more.
    pub fn next_line(&mut self) -> io::Result<Option<RawLine<'_>>> {
        loop {
            let pending = self.buffer.get(self.pending.clone()).unwrap_or_default();
            if let Some(length) = memchr::memchr(b'\n', pending) {
                return Ok(Some(self.take(length)));
            }
            self.buffer.copy_within(self.pending.clone(), 0);
            self.pending = 0..self.pending.len();
            if self.pending.len() == LONGEST {
                (self.pending, self.overlong) = (0..0, true);
            }
            match self.source.read(self.buffer.get_mut(self.pending.end..).unwrap_or_default()) {
                Ok(0) => return Ok(None),
                Ok(count) => self.pending.end += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// What follows the last newline, once no more is expected.
    pub fn rest(&mut self) -> Option<RawLine<'_>> {
        (self.overlong || !self.pending.is_empty()).then(|| self.take(self.pending.len()))
    }

    fn take(&mut self, length: usize) -> RawLine<'_> {
        let line = self.pending.start..self.pending.start + length;
        self.pending.start = self.pending.end.min(line.end + 1);
        self.number += 1;
        let is_whole = !std::mem::take(&mut self.overlong);
        RawLine { number: self.number, bytes: self.buffer.get(line).filter(|_| is_whole) }
    }
}
