//! For any file, reads are bounded and the diagnosis is safe for a terminal.

use std::borrow::Cow;
use std::cell::Cell;

use super::binfmt_misc::MiscHandler;
use super::contents::HEAD_SIZE;
use super::*;
use crate::exec::error::{ExecError, FailedPath, FileRole, Place};
use crate::fuzz::{self, assert_fit_to_show};
use crate::model::RawName;

/// A file that gives three reads of a page at most.
struct CountedReads<'a> {
    bytes: &'a [u8],
    reads: Cell<usize>,
}

fn counted(bytes: &[u8]) -> CountedReads<'_> {
    CountedReads { bytes, reads: Cell::new(0) }
}

impl Contents for CountedReads<'_> {
    fn size(&self) -> u64 {
        self.bytes.size()
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Cow<'_, [u8]>> {
        assert!(self.reads.replace(self.reads.get() + 1) < 3 && length <= 4096);
        self.bytes.read(offset, length)
    }
}

/// `name` is the part of the file that may be quoted: twice, at four bytes for each.
fn check_wording(problem: ExecError, role: FileRole, name: &RawName) {
    let subject = FailedPath { path: "a/driver".into(), place: Place::Mount };
    let diagnosis = subject.with_error(problem).with_role(&role).diagnosis(None);
    for sentence in [diagnosis.detail, diagnosis.remedy] {
        assert_fit_to_show(&sentence.unwrap(), 256 + 8 * name.as_bytes().len());
    }
}

fn check_error(error: Option<FormatError>) {
    if let Some(error) = error {
        check_wording(ExecError::Format(error), FileRole::Program, &RawName::default());
    }
}

#[test]
fn shebang() {
    let long = format!("{} x\n", "/a".repeat(126));
    fuzz::run(&["/bin/sh\necho\n", " \t/usr/bin/env sh\r\n", "\0", &long], |input| {
        let script = [b"#!", input].concat();
        let name = match identify(&counted(&script)).unwrap() {
            Format::Script(shebang) => shebang.interpreter,
            Format::Rejected(error) => return check_error(Some(error)),
            Format::Elf(program) => panic!("{program:?}"),
        };
        let mut words = input.split(|byte| b" \t".contains(byte));
        let word = words.find(|word| !word.is_empty()).unwrap_or_default();
        assert_eq!(word.split(|byte| b"\n\0".contains(byte)).next(), Some(name.as_bytes()));
        assert!(name.as_bytes().len() < HEAD_SIZE - 2);
        check_wording(ExecError::MissingFile, FileRole::Interpreter(name.clone()), &name);
    });
}

#[test]
fn elf() {
    let host = std::fs::read("/bin/sh").unwrap()[..1024].to_vec();
    let header: [u32; 13] =
        [0x464c_457f, 0x01_0101, 0, 0, 2 | 3 << 16, 1, 0, 52, 0, 0, 52 | 32 << 16, 2, 0];
    let segments: [u32; 17] = [1, 0, 0, 0, 120, 120, 5, 4096, 3, 116, 0, 0, 4, 4, 4, 1, 0x64_6c2f];
    let i386 = header.iter().chain(&segments).flat_map(|word| word.to_le_bytes()).collect();
    fuzz::run(&[host, i386], |input| {
        if let Ok(error) = elf::loader_error(Architecture::HOST, &counted(input)) {
            check_error(error);
        }
        let program = match identify(&counted(input)) {
            Ok(Format::Elf(program)) => program,
            Ok(Format::Rejected(error)) => return check_error(Some(error)),
            Ok(Format::Script(_)) | Err(_) => return,
        };
        // As a loader, the same file has the same segments.
        assert_eq!(elf::loader_error(program.architecture, input).unwrap(), program.error);
        if let Some(FormatError::Truncated { size, needed }) = program.error {
            assert!(size == input.size() && size < needed);
        }
        check_error(program.error);
        if let Some(name) = program.loader {
            assert!(name.as_bytes().len() < 4096 && !name.as_bytes().contains(&0));
            check_wording(ExecError::MissingFile, FileRole::Loader(name.clone()), &name);
        }
    });
}

#[test]
fn binfmt_misc() {
    let seeds = [
        "enabled\ninterpreter /bin/emu\nflags: OCF\noffset 1\nmagic 6e61\nmask ffdf\n",
        "enabled\ninterpreter /bin/java\nflags: \nextension .jar\n",
    ];
    fuzz::run(&seeds, |input| {
        let Some(handler) = MiscHandler::parse(input) else { return };
        assert!(input.starts_with(b"enabled\n"));
        assert!(!handler.interpreter.as_bytes().contains(&b'\n'));
        _ = handler.takes(&RawName::from_bytes(input), &input.head().unwrap());
        let name = handler.interpreter;
        check_wording(ExecError::MissingFile, FileRole::Interpreter(name.clone()), &name);
    });
}
