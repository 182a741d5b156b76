//! YAML as Kubernetes reads it: the first document only, turned into JSON. A key may be repeated,
//! `<<` merges mappings, and `yes` is a boolean. yaml-rust2's own loader does none of that.
//!
//! Another user may have written the text, so its depth and the growth by aliases are limited.

use std::collections::HashMap;
use std::str::Chars;

use serde_json::{Map, Value};
use yaml_rust2::Event;
use yaml_rust2::parser::Parser;
use yaml_rust2::scanner::TScalarStyle;

/// [`Loader::value`] calls itself once for each level.
const MAX_DEPTH: usize = 64;
/// Bytes of memory for each byte of text. A document with no alias needs about half at most.
const MAX_EXPANSION: usize = 2 * size_of::<Value>();

/// A mapping, or null if there is no document. The error quotes none of the text.
pub fn parse(text: &str) -> Result<Value, String> {
    // JSON is YAML too, but this YAML parser refuses some of its uses of tabs.
    if let Ok(object @ Value::Object(_)) = serde_json::from_str(text) {
        return Ok(object);
    }
    let mut loader = Loader {
        parser: Parser::new_from_str(text),
        anchors: HashMap::new(),
        size: 0,
        max_size: MAX_EXPANSION * (text.len() + 1),
    };
    match loader.value(0)? {
        document @ (None | Some(Value::Null | Value::Object(_))) => {
            Ok(document.unwrap_or_default())
        }
        Some(_) => Err("it is not a YAML mapping".into()),
    }
}

struct Loader<'a> {
    parser: Parser<Chars<'a>>,
    /// Each value with its size.
    anchors: HashMap<usize, (Value, usize)>,
    /// About how many bytes have been allocated.
    size: usize,
    max_size: usize,
}

impl Loader<'_> {
    /// The next value, or `None` at the end of a collection.
    fn value(&mut self, depth: usize) -> Result<Option<Value>, String> {
        if depth > MAX_DEPTH {
            return Err(format!("it is nested more than {MAX_DEPTH} deep"));
        }
        let size_before = self.size;
        let (anchor, value) = match self.event()? {
            Event::Scalar(text, style, anchor, tag) => {
                self.grow(text.len())?;
                let is_string =
                    style != TScalarStyle::Plain || tag.is_some_and(|tag| tag.suffix == "str");
                (anchor, if is_string { Value::String(text) } else { plain_scalar(text) })
            }
            Event::SequenceStart(anchor, _) => {
                let items = std::iter::from_fn(|| self.value(depth + 1).transpose());
                (anchor, Value::Array(items.collect::<Result<_, _>>()?))
            }
            Event::MappingStart(anchor, _) => (anchor, Value::Object(self.mapping(depth + 1)?)),
            Event::Alias(anchor) => {
                self.grow(self.anchors.get(&anchor).map_or(0, |&(_, size)| size))?;
                let (value, _) =
                    self.anchors.get(&anchor).ok_or("an alias is inside its anchor")?;
                (0, value.clone())
            }
            _ => return Ok(None),
        };
        self.grow(size_of::<Value>())?;
        if anchor != 0 {
            let size = self.size - size_before;
            self.grow(size)?;
            self.anchors.insert(anchor, (value.clone(), size));
        }
        Ok(Some(value))
    }

    fn mapping(&mut self, depth: usize) -> Result<Map<String, Value>, String> {
        let mut mapping = Map::new();
        while let Some(key) = self.value(depth)? {
            match (key, self.value(depth)?.unwrap_or_default()) {
                (key, Value::Object(merged)) if key == "<<" => mapping.extend(merged),
                // The first of several has precedence.
                (key, Value::Array(merged)) if key == "<<" => {
                    mapping.extend(
                        merged.iter().rev().filter_map(Value::as_object).flat_map(Map::clone),
                    );
                }
                (Value::String(key), value) => _ = mapping.insert(key, value),
                _ => {}
            }
        }
        Ok(mapping)
    }

    fn event(&mut self) -> Result<Event, String> {
        loop {
            match self.parser.next_token() {
                Ok((Event::StreamStart | Event::DocumentStart, _)) => {}
                Ok((event, _)) => return Ok(event),
                Err(error) => {
                    return Err(format!("line {} is not valid YAML", error.marker().line()));
                }
            }
        }
    }

    fn grow(&mut self, bytes: usize) -> Result<(), String> {
        self.size += bytes;
        if self.size > self.max_size { Err("its aliases expand too far".into()) } else { Ok(()) }
    }
}

/// No setting that execfs reads is a number, so a number stays text.
fn plain_scalar(text: String) -> Value {
    match text.as_str() {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => true.into(),
        "false" | "False" | "FALSE" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => false.into(),
        _ => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_what_the_kubelet_takes() {
        for text in [
            "key: /old\nkey: /dir",
            "base: &base {key: /dir}\n<<: *base",
            "<<: [{key: /dir}, {key: /old}]",
            "---\r\nkey: '/dir' # why\r\n---\r\nkey: [",
            "{\n\t\"key\":\t\"/dir\"\n}",
        ] {
            assert_eq!(parse(text).unwrap()["key"], "/dir", "{text}");
        }
        assert_eq!(parse("# nothing"), Ok(Value::Null));
        assert_eq!(parse("a: b\nkey: hunter2: c"), Err("line 2 is not valid YAML".into()));
        parse("key=/dir").unwrap_err();
    }

    #[test]
    fn aliases_and_nesting_work_up_to_a_limit() {
        let aliases = |levels: usize| {
            let level = |n| format!("a{}: &a{0} [{}]\n", n + 1, format!("*a{n},").repeat(9));
            format!("a0: &a0 /dir\n{}key: *a0", (0..levels).map(level).collect::<String>())
        };
        assert_eq!(parse(&aliases(1)).unwrap()["key"], "/dir");
        parse(&aliases(5)).unwrap_err();
        assert!(parse(&format!("a:\n{}", "- ".repeat(10))).unwrap()["a"].is_array());
        parse(&format!("a:\n{}", "- ".repeat(100_000))).unwrap_err();
    }
}
