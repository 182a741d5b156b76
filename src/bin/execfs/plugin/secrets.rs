//! Masks the secrets of a call in whatever is shown of its output.
//!
//! A value is secret if its name suggests so: in the call's options, arguments or environment, or
//! in the output itself. A plugin may print a secret quoted, wrapped or cut short, so each run of
//! [`PIECE`] bytes from a secret is masked, and not only the whole.

use std::collections::HashSet;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use memchr::memmem;
use serde_json::{Map, Value};

const MASK: &[u8] = b"[masked]";
const PIECE: usize = 8;
/// A shorter secret is masked only where it is a whole word.
const SHORTEST_INSIDE_WORD: usize = 4;
const LONGEST_NAME: usize = 128;

/// The kubelet gives a FlexVolume driver each key of the volume's Secret, in base64, as an option.
const SECRET_OPTION: &str = "kubernetes.io/secret/";
const NAME_PARTS: [&str; 7] =
    ["secret", "token", "passw", "passphrase", "credential", "authorization", "cookie"];
const NAME_ENDINGS: [&str; 7] = ["key", "keyid", "keydata", "pass", "_pwd", "auth", "dsn"];
/// These say where a secret is kept, which an error message must be able to show.
const LOCATION_ENDINGS: [&str; 4] = ["file", "path", "dir", "directory"];
/// `USE_TOKEN=true` is a switch.
const SWITCHES: [&str; 6] = ["0", "1", "true", "false", "yes", "no"];

#[derive(Clone, Default)]
pub struct Secrets {
    pieces: HashSet<Vec<u8>>,
    /// The call may have secrets that were not seen, so any text may be one.
    is_incomplete: bool,
}

impl Secrets {
    pub fn unknown() -> Self {
        Self { is_incomplete: true, ..Self::default() }
    }

    pub fn is_incomplete(&self) -> bool {
        self.is_incomplete
    }

    /// Adds those in a program's arguments and variables, each of which ends in a NUL.
    pub fn with_strings(mut self, strings: &[u8]) -> Self {
        let mut follows_secret_flag = false;
        for string in strings.split(|&byte| byte == 0) {
            match string.iter().position(|&byte| byte == b'=') {
                _ if follows_secret_flag => self.add(string),
                Some(at) if name_at_end(&string[..at]).len() == at && is_secret(&string[..at]) => {
                    self.add(&string[at + 1..]);
                }
                _ => self.add_options(string),
            }
            self = self.with_output(string);
            follows_secret_flag =
                string.starts_with(b"-") && !string.contains(&b'=') && is_secret(string);
        }
        self
    }

    /// Adds those that `text` itself names: `token=…`, `"password":"…"` and `://user:…@`.
    pub fn with_output(mut self, text: &[u8]) -> Self {
        // Skipping each value keeps the work linear, also for `token=token=token=…`.
        let mut value_end = 0;
        for at in memchr::memchr2_iter(b'=', b':', text) {
            if at >= value_end
                && let Some(value) = named_value(text, at).or_else(|| url_password(&text[at..]))
            {
                self.add(value);
                value_end = at + value.len();
            }
        }
        self
    }

    /// The first `limit` bytes of `text`, with a mark in place of each secret.
    pub fn mask(&self, text: &[u8], limit: usize) -> Vec<u8> {
        let is_word = |at: usize| text.get(at).is_some_and(u8::is_ascii_alphanumeric);
        let mut masked = Vec::new();
        // Where the secret that was last found ends.
        let mut secret_end = None;
        for (at, &byte) in text.iter().enumerate().take(limit) {
            let is_secret = |&length: &usize| {
                text.get(at..at + length).is_some_and(|piece| self.pieces.contains(piece))
                    && (length >= SHORTEST_INSIDE_WORD
                        || !is_word(at.wrapping_sub(1)) && !is_word(at + length))
            };
            let length = if self.is_incomplete { Some(1) } else { (1..=PIECE).rfind(is_secret) };
            if let Some(length) = length {
                if secret_end.is_none_or(|end| end < at) {
                    masked.extend(MASK);
                }
                secret_end = secret_end.max(Some(at + length));
            } else if secret_end.is_none_or(|end| end <= at) {
                masked.push(byte);
            }
        }
        masked
    }

    /// A FlexVolume driver gets its options as one JSON object.
    fn add_options(&mut self, argument: &[u8]) {
        let options: Map<String, Value> = serde_json::from_slice(argument).unwrap_or_default();
        for (name, value) in &options {
            let Some(value) = value.as_str().filter(|_| is_secret(name.as_bytes())) else {
                continue;
            };
            self.add(value.as_bytes());
            if name.starts_with(SECRET_OPTION) {
                self.add(&BASE64_STANDARD.decode(value).unwrap_or_default());
            }
        }
    }

    fn add(&mut self, secret: &[u8]) {
        let secret = secret.trim_ascii();
        if SWITCHES.iter().any(|switch| switch.as_bytes().eq_ignore_ascii_case(secret)) {
            return;
        }
        // A shell or a JSON encoder puts bytes of its own before these.
        let parts = secret.split(|byte| b"'\"\\\n".contains(byte));
        let parts = parts.filter(|part| part.len() >= SHORTEST_INSIDE_WORD);
        for part in parts.chain([secret]) {
            self.pieces.extend(part.windows(part.len().clamp(1, PIECE)).map(Vec::from));
        }
    }
}

fn is_secret(name: &[u8]) -> bool {
    let name = String::from_utf8_lossy(name).to_ascii_lowercase();
    let letters = name.replace(['_', '-'], "");
    let ends = |endings: &[&str]| {
        endings.iter().any(|ending| name.ends_with(ending) || letters.ends_with(ending))
    };
    let is_suggestive = NAME_PARTS.iter().any(|part| name.contains(part)) || ends(&NAME_ENDINGS);
    name.starts_with(SECRET_OPTION) || is_suggestive && !ends(&LOCATION_ENDINGS)
}

fn name_at_end(text: &[u8]) -> &[u8] {
    let is_in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_-./".contains(byte);
    let length = text.iter().rev().take(LONGEST_NAME).take_while(is_in_name).count();
    &text[text.len() - length..]
}

/// The value after the `=` or `:` at `at`, if the name before it suggests a secret.
fn named_value(text: &[u8], at: usize) -> Option<&[u8]> {
    let (mut before, mut after) = (&text[..at], &text[at + 1..]);
    if text[at] == b':' {
        // Only in JSON, which may itself be inside a string. "bad token: expired" is a sentence.
        before = before.trim_ascii_end().strip_suffix(b"\"")?;
        before = before.strip_suffix(b"\\").unwrap_or(before);
        after = Some(after.trim_ascii_start()).filter(|rest| matches!(rest, [b'"' | b'\\', ..]))?;
    }
    is_secret(name_at_end(before)).then_some(())?;
    let end =
        |value: &[u8], is_end: &dyn Fn(usize) -> bool| (0..value.len()).find(|&at| is_end(at));
    let (value, length) = match after {
        [b'\\', b'"', value @ ..] => (value, memmem::find(value, b"\\\"")),
        [quote @ (b'"' | b'\''), value @ ..] => {
            (value, end(value, &|at| value[at] == *quote && !value[..at].ends_with(b"\\")))
        }
        value => (value, end(value, &|at| b" \t\r\n;,&\"'".contains(&value[at]))),
    };
    Some(&value[..length.unwrap_or(value.len())])
}

/// `rest` starts at the colon after a URL's scheme.
fn url_password(rest: &[u8]) -> Option<&[u8]> {
    let authority = rest.strip_prefix(b"://")?.split(|byte| b"/ \n\"'".contains(byte)).next()?;
    let user = &authority[..memchr::memrchr(b'@', authority)?];
    Some(&user[memchr::memchr(b':', user)? + 1..])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(strings: &str, output: &str) -> String {
        let secrets = Secrets::default().with_strings(strings.as_bytes());
        let masked = secrets.with_output(output.as_bytes()).mask(output.as_bytes(), usize::MAX);
        String::from_utf8(masked).unwrap()
    }

    #[test]
    fn masks_a_secret_however_it_is_printed() {
        let option = r#"{"kubernetes.io/secret/keyfile":"aHVudGVyMg==","fsType":"ext4"}"#;
        for (strings, output, expected) in [
            (option, "aHVudGVyMg== hunter2 ext4", "[masked] [masked] ext4"),
            (r#"{"password":"a\u0026b-c-d"}"#, "got a&b-c-d", "got [masked]"),
            ("DB_PASS=hunter2\0A=b", "xhunter2x b", "x[masked]x b"),
            ("API_KEY=0123456789abcdefghij", "0123456789\nabcdefgh", "[masked]\n[masked]"),
            ("TOKEN=mama's4ever", r"+ x 'mama'\''s4ever'", r"+ x '[masked]'\''[masked]'"),
            ("TOKEN=ab", "about ab.", "about [masked]."),
            ("--token\0hunter2\0mount", "mount hunter2", "mount [masked]"),
            ("CNI_ARGS=A=b;Token=hunter2;C=d", "hunter2;C=d", "[masked];C=d"),
            ("HTTPS_PROXY=http://me:hunter2@proxy:1", "me hunter2", "me [masked]"),
            ("", r#"{"password": "a \" b-c-d"} b-c-d"#, r#"{"password": "[masked]"}[masked]"#),
            ("", r#""{\"token\":\"hunter2\"}""#, r#""{\"token\":\"[masked]\"}""#),
            ("", "+ secret='two words'", "+ secret='[masked]'"),
        ] {
            assert_eq!(shown(strings, output), expected, "{strings}");
        }
    }

    #[test]
    fn leaves_what_explains_a_failure() {
        let strings =
            "PWD=/var/lib\0USE_TOKEN=true\0TOKEN_FILE=/run/token\0TOKEN=\0--key-file\0a.pem";
        let output =
            r#"bad token: expired; /var/lib /run/token a.pem http://a:80/b@c {"auth":true}"#;
        assert_eq!(shown(strings, output), output);
    }

    #[test]
    fn a_limit_cuts_no_secret_open() {
        let secrets = Secrets::default().with_strings(b"TOKEN=hunter2");
        assert_eq!(secrets.mask(b"a hunter2", 5), b"a [masked]");
        assert_eq!(Secrets::unknown().mask(b"anything", 5), MASK);
    }
}
