//! Asking a container runtime for its status, through the Container Runtime Interface.
//!
//! This is one read-only gRPC call, the same that the kubelet makes every five seconds. A gRPC
//! client would bring an async runtime for it, so the few frames are written here. The references
//! are RFC 9113 and `runtime/v1/api.proto` in `k8s.io/cri-api`.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::socket::{getsockopt, sockopt};

use super::root::ProcessRoot;
use super::stat;
use crate::model::{Uid, reason};
use crate::plugin::settings::runtime::{Contact, CriAnswer};
use crate::proc::Process;
use crate::sys::file;

/// A healthy runtime takes some tens of milliseconds.
pub const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_REPLY: u32 = 4 << 20;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
const CONNECTION: u32 = 0;
const CALL: u32 = 1;

/// Asks only on a socket of root's on which `process` itself listens. This may hang.
pub fn ask(process: &Process, root: &ProcessRoot) -> CriAnswer {
    let not_asked =
        |why: String| CriAnswer { contact: Contact::NotAsked(why), ..CriAnswer::default() };
    if !process.shares_our_namespace("pid") {
        return not_asked("it runs in a container".into());
    }
    let Some(socket) = listening_socket(process) else {
        return not_asked("it listens on no socket for CRI".into());
    };
    let answer = match connect(process, root, &socket).and_then(|stream| status(&stream)) {
        Ok(Some(message)) => decode(&message),
        Ok(None) => CriAnswer { contact: Contact::Refused, ..CriAnswer::default() },
        Err(error)
            if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut) =>
        {
            CriAnswer { contact: Contact::TimedOut, ..CriAnswer::default() }
        }
        Err(error) => not_asked(reason(error)),
    };
    CriAnswer { socket: Some(socket), ..answer }
}

/// From the kernel, since the runtime's files may have changed and k3s hides the arguments.
fn listening_socket(process: &Process) -> Option<PathBuf> {
    const ACCEPTS_CONNECTIONS: &str = "00010000";
    let links = stat::descriptors(process).into_iter().map(|(_, link)| link.to_string());
    let own: BTreeSet<_> = links.collect();
    let table = process.read("net/unix").ok()?;
    let table = String::from_utf8_lossy(&table);
    let path = |line| match Vec::from_iter(str::split_ascii_whitespace(line))[..] {
        [_, _, _, ACCEPTS_CONNECTIONS, _, _, inode, path] => {
            own.contains(&format!("socket:[{inode}]")).then_some(path)
        }
        _ => None,
    };
    let paths = Vec::from_iter(table.lines().filter_map(path));
    // containerd has a second socket beside it, for its shims.
    let has_sibling = |path: &&&str| paths.contains(&&*format!("{path}.ttrpc"));
    let is_usual =
        |path: &&&str| path.ends_with("/crio.sock") || path.ends_with("/containerd.sock");
    paths.iter().find(has_sibling).or_else(|| paths.iter().find(is_usual)).map(PathBuf::from)
}

fn connect(process: &Process, root: &ProcessRoot, path: &Path) -> io::Result<UnixStream> {
    let socket = root.open_path(path)?;
    if file::stat(&socket)?.owner != Uid::ROOT {
        return Err(io::Error::other("root does not own its socket"));
    }
    let stream = UnixStream::connect(file::magic_link(&socket))?;
    // With socket activation, the peer is systemd.
    match getsockopt(&stream, sockopt::PeerCredentials)?.pid().cast_unsigned() {
        peer if peer == process.id.0 || peer == 1 => Ok(stream),
        _ => Err(io::Error::other("another process has replaced its socket")),
    }
}

/// The `StatusResponse`, or `None` if the call failed. The response's headers are not decoded: a
/// call that fails has no message, and the runtime's log has more to say about why.
fn status(mut stream: &UnixStream) -> io::Result<Option<Vec<u8>>> {
    let deadline = Instant::now() + TIMEOUT;
    stream.write_all(&request())?;
    let read = |buffer: &mut [u8]| {
        let left = deadline.saturating_duration_since(Instant::now());
        stream.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
        { stream }.read_exact(buffer)
    };
    let mut body = Vec::new();
    while Instant::now() < deadline {
        let mut header = [0; 9];
        read(&mut header)?;
        let [high, middle, low, kind, flags, id @ ..] = header;
        let mut payload = vec![0; u32::from_be_bytes([0, high, middle, low]) as usize];
        read(&mut payload)?;
        match (kind, u32::from_be_bytes(id)) {
            (SETTINGS, _) if flags & ACK == 0 => {
                { stream }.write_all(&frame(SETTINGS, ACK, CONNECTION, &[]))?
            }
            (DATA, CALL) if body.len() < MAX_REPLY as usize => body.extend(payload),
            // A message follows a compression flag and its length.
            (HEADERS, CALL) if flags & END_STREAM != 0 => return Ok(body.get(5..).map(Vec::from)),
            (DATA | RST_STREAM | GOAWAY, _) => {
                return Err(io::Error::other("it broke off the call"));
            }
            _ => {}
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

fn request() -> Vec<u8> {
    let fields = [
        (":method", "POST"),
        (":scheme", "http"),
        (":path", "/runtime.v1.RuntimeService/Status"),
        (":authority", "localhost"),
        ("content-type", "application/grpc"),
        ("te", "trailers"),
    ];
    // Each is an HPACK literal that is not indexed, and whose lengths fit in one byte.
    let literal = |(name, value): (&str, &str)| {
        [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
    };
    let verbose = [0, 0, 0, 0, 2, 0x08, 1];
    // So that the reply never waits for flow control.
    let window = MAX_REPLY.to_be_bytes();
    let initial_window_size = [&[0, 4], &window[..]].concat();
    [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(),
        frame(SETTINGS, 0, CONNECTION, &initial_window_size),
        frame(WINDOW_UPDATE, 0, CONNECTION, &window),
        frame(HEADERS, END_HEADERS, CALL, &fields.map(literal).concat()),
        frame(DATA, END_STREAM, CALL, &verbose),
    ]
    .concat()
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let [_, length @ ..] = (payload.len() as u32).to_be_bytes();
    [&length[..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

fn decode(response: &[u8]) -> CriAnswer {
    let text = |message, number| {
        String::from_utf8_lossy(fields(message, number).last().unwrap_or_default()).into_owned()
    };
    let mut conditions = fields(response, 1).flat_map(|status| fields(status, 1));
    let network = conditions.find(|condition| text(condition, 1) == "NetworkReady");
    let is_false =
        |condition: &&[u8]| fields(condition, 2).last().is_none_or(|status| status == [0]);
    CriAnswer {
        contact: Contact::Answered,
        socket: None,
        network_error: network.filter(is_false).map(|condition| text(condition, 4)),
        info: fields(response, 2).map(|entry| (text(entry, 1), text(entry, 2))).collect(),
    }
}

/// The bytes of each field with this number in a protobuf message.
fn fields(mut message: &[u8], number: u64) -> impl Iterator<Item = &[u8]> {
    let varint_size =
        |bytes: &[u8]| Some(bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1);
    let varint = move |bytes: &mut &[u8]| {
        let digits = bytes.split_off(..varint_size(bytes)?)?;
        Some(digits.iter().rfold(0, |value, digit| value << 7 | u64::from(digit & 0x7f)))
    };
    let next = move || {
        let key = varint(&mut message)?;
        let size = match key & 7 {
            0 => varint_size(message)?,
            1 => 8,
            2 => usize::try_from(varint(&mut message)?).ok()?,
            5 => 4,
            _ => return None,
        };
        Some((key >> 3, message.split_off(..size)?))
    };
    std::iter::from_fn(next).filter(move |&(own, _)| own == number).map(|(_, bytes)| bytes)
}
