//! JSON as Go's `encoding/json` reads it into a struct.
//!
//! Values stay text. So a lone surrogate, a huge number or deep nesting is no error in a field that
//! nobody reads, and every repeat of a key is seen.

use serde::de::IgnoredAny;

#[derive(Clone, Copy)]
pub struct Json<'a>(&'a str);

impl<'a> Json<'a> {
    /// `None` unless `text` is exactly one value.
    pub fn parse(text: &'a str) -> Option<Self> {
        serde_json::from_str::<IgnoredAny>(text).ok().map(|_| Self(text.trim_ascii()))
    }

    pub fn is_null(self) -> bool {
        self.0 == "null"
    }

    pub fn is_bool(self) -> bool {
        matches!(self.0, "true" | "false")
    }

    pub fn is_false(self) -> bool {
        self.0 == "false"
    }

    pub fn is_i64(self) -> bool {
        self.0.parse::<i64>().is_ok()
    }

    pub fn is_string(self) -> bool {
        self.0.starts_with('"')
    }

    pub fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    /// `None` also for a string with a lone surrogate.
    pub fn string(self) -> Option<String> {
        serde_json::from_str(self.0).ok()
    }

    pub fn is_duration(self) -> bool {
        self.string().is_some_and(|text| is_duration(&text))
    }

    /// The keys and values of an object, in order.
    pub fn entries(self) -> impl Iterator<Item = (Self, Self)> {
        let mut parts = self.parts('{');
        std::iter::from_fn(move || Some((parts.next()?, parts.next()?)))
    }

    /// The elements of an array.
    pub fn items(self) -> impl Iterator<Item = Self> {
        self.parts('[')
    }

    fn parts(self, opening: char) -> impl Iterator<Item = Self> {
        let mut rest = self.0.strip_prefix(opening).unwrap_or_default();
        std::iter::from_fn(move || {
            let text = rest.trim_ascii_start().trim_start_matches([':', ',']).trim_ascii_start();
            let mut stream = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
            stream.next()?.ok()?;
            let value;
            (value, rest) = text.split_at_checked(stream.byte_offset())?;
            Some(Self(value))
        })
    }

    /// The value of `key` when Go reads the object into a map, whose keys are exact.
    pub fn exact(self, key: &str) -> Option<Self> {
        let own = self.entries().filter(|(own, _)| own.string().is_some_and(|own| own == key));
        own.last().map(|(_, value)| value)
    }

    /// What Go assigns to the field `name`, in order. It matches keys in any case.
    pub fn values(self, name: &str) -> impl Iterator<Item = Self> {
        // Unicode folds the long s and the Kelvin sign to ASCII.
        let fold = |key: String| key.replace('\u{17f}', "s").replace('\u{212a}', "k");
        self.entries()
            .filter(move |(key, _)| {
                key.string().is_some_and(|key| fold(key).eq_ignore_ascii_case(name))
            })
            .map(|(_, value)| value)
    }

    /// The value that the field ends with: null leaves a string, a number or a bool as it was.
    pub fn field(self, name: &str) -> Option<Self> {
        self.values(name).filter(|value| !value.is_null()).last()
    }
}

/// Whether Go's `time.ParseDuration` takes `text`: numbers that each have a unit, as in `1h0.5m`.
pub fn is_duration(text: &str) -> bool {
    let text = text.strip_prefix(['+', '-']).unwrap_or(text);
    let is_in_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut numbers = text.split(|c| !is_in_number(c)).filter(|number| !number.is_empty());
    let mut units = text.split(is_in_number).filter(|unit| !unit.is_empty());
    text == "0"
        || text.starts_with(is_in_number)
            && !text.ends_with(is_in_number)
            && numbers.all(|number| number.parse::<f64>().is_ok())
            && units.all(|unit| ["ns", "us", "µs", "μs", "ms", "s", "m", "h"].contains(&unit))
}
