//! Keeps a record within the length of a line, whatever a caller puts in its names.

use super::record::Event;
use crate::model::{Caller, RawName, Workload};

/// With its newline. The limits below leave room for JSON to make six bytes of each byte of a name.
pub const MAX_LINE_BYTES: usize = 64 << 10;
const MAX_PATH_BYTES: usize = 4096;
const MAX_EXE_BYTES: usize = 1024;
const MAX_ID_BYTES: usize = 128;
const MAX_FILE_NAME_BYTES: usize = 255;
const MAX_SENTENCE_BYTES: usize = 2048;
const MAX_GROUPS: usize = 1024;
const CUT: &str = "…";

pub fn shorten(event: &mut Event) {
    match event {
        Event::Exec(exec) => {
            name(&mut exec.path, MAX_PATH_BYTES);
            caller(&mut exec.caller);
            exec.diagnosis.detail.iter_mut().chain(&mut exec.diagnosis.remedy).for_each(sentence);
        }
        Event::Exit(exit) => {
            name(&mut exit.path, MAX_PATH_BYTES);
            // A part of it would name another file.
            exit.refused_path.take_if(|path| path.as_bytes().len() > MAX_EXE_BYTES);
            let sentences =
                exit.explanation.iter_mut().map(|why| [&mut why.detail, &mut why.remedy]);
            sentences.flatten().for_each(sentence);
        }
        Event::Denied(denied) => {
            name(&mut denied.path, MAX_PATH_BYTES);
            caller(&mut denied.caller);
            [&mut denied.detail, &mut denied.remedy].into_iter().for_each(sentence);
        }
        Event::Change(change) => {
            name(&mut change.path, MAX_PATH_BYTES);
            change.caller.iter_mut().for_each(caller);
        }
        Event::Reload { error: Some(error), .. } => sentence(error),
        _ => {}
    }
}

fn caller(caller: &mut Caller) {
    // A part of the list would be taken for all of it, so it becomes unknown.
    caller.groups.take_if(|groups| groups.len() > MAX_GROUPS);
    caller.exe.iter_mut().for_each(|exe| name(exe, MAX_EXE_BYTES));
    let Workload { container, pod_uid, pod, container_name, unit } = &mut caller.workload;
    [container, pod_uid].into_iter().flatten().for_each(|id| name(id, MAX_ID_BYTES));
    [pod, container_name, unit]
        .into_iter()
        .flatten()
        .for_each(|text| name(text, MAX_FILE_NAME_BYTES));
}

fn name(text: &mut RawName, limit: usize) {
    if let Some((start, [_, ..])) = text.as_bytes().split_at_checked(limit) {
        *text = RawName::from_bytes(&[start, CUT.as_bytes()].concat());
    }
}

fn sentence(text: &mut String) {
    if text.len() > MAX_SENTENCE_BYTES {
        let end = (0..=MAX_SENTENCE_BYTES).rfind(|&end| text.is_char_boundary(end));
        text.replace_range(end.unwrap_or(0).., CUT);
    }
}
