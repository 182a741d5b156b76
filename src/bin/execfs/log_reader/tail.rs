//! The last N records, in bounded memory however large N is.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};

use crate::log::record::{Record, StartedBy};
use crate::model::reason;

/// Beyond this, the oldest records move to a temporary file.
const MAX_BYTES: usize = 8 << 20;

/// A record as text, which takes less memory.
type Line = (String, Option<StartedBy>);

#[derive(Default)]
pub struct Tail {
    count: usize,
    lines: VecDeque<Line>,
    bytes: usize,
    /// The records just before those in `lines`, and their number.
    older: Option<(BufWriter<File>, usize)>,
}

impl Tail {
    pub fn new(count: usize) -> Self {
        Self { count, ..Self::default() }
    }

    pub fn push(&mut self, record: Record, line: &str) -> io::Result<()> {
        self.bytes += size_of::<Line>() + line.len();
        self.lines.push_back((line.to_owned(), record.started_by));
        while (self.lines.len() > self.count || self.bytes > MAX_BYTES)
            && let Some(oldest) = self.lines.pop_front()
        {
            self.bytes -= size_of::<Line>() + oldest.0.len();
            if self.lines.len() >= self.count {
                self.older = None;
                continue;
            }
            self.spill(&oldest).map_err(|error| {
                io::Error::other(format!("-n needs room in $TMPDIR: {}", reason(error)))
            })?;
        }
        Ok(())
    }

    fn spill(&mut self, line: &Line) -> io::Result<()> {
        let (file, count) = match &mut self.older {
            Some(older) => older,
            None => self.older.insert((BufWriter::new(tempfile::tempfile()?), 0)),
        };
        *count += 1;
        serde_json::to_writer(&mut *file, line)?;
        file.write_all(b"\n")
    }

    pub fn drain(self, mut visit: impl FnMut(Record, &str) -> io::Result<()>) -> io::Result<()> {
        let mut visit = |(line, started_by): Line| {
            let mut record = Record::parse(&line)?;
            record.set_started_by(started_by);
            visit(record, &line)
        };
        if let Some((file, count)) = self.older {
            let mut file = file.into_inner()?;
            file.rewind()?;
            let surplus = (count + self.lines.len()).saturating_sub(self.count);
            for json in BufReader::new(file).lines().skip(surplus) {
                visit(serde_json::from_str(&json?)?)?;
            }
        }
        self.lines.into_iter().try_for_each(visit)
    }
}
