//! Deserialises JSON with serde, and turns a failure into the path, the value and the expectation that an error names.

use serde::Deserialize;
use serde_json::Value;
use serde_path_to_error::Segment;

/// A value that is not what its field takes.
#[derive(Debug)]
pub struct Mismatch<'a> {
    /// The path of the field, such as `messages[0].role`.
    pub path: String,
    /// The value, which is null if it is absent.
    pub found: &'a Value,
    /// The words that complete "it must be". They never quote the value, so a log may have them.
    pub expected: String,
}

/// Deserialises `value`, which lies at `path` within its document.
///
/// A type that checks its own values, as with `#[serde(try_from)]`, gives what it expects as its error.
pub fn deserialize<'a, T: Deserialize<'a>>(value: &'a Value, path: &str) -> Result<T, Mismatch<'a>> {
    serde_path_to_error::deserialize(value).map_err(|error| Mismatch::new(value, path, &error))
}

impl<'a> Mismatch<'a> {
    fn new(mut found: &'a Value, path: &str, error: &serde_path_to_error::Error<serde_json::Error>) -> Self {
        let (mut path, message) = (path.to_owned(), error.inner().to_string());
        // serde reports a missing field at the object that lacks it.
        let missing = message.strip_prefix("missing field `").and_then(|rest| rest.strip_suffix('`'));
        let missing = missing.map(|key| Segment::Map { key: key.into() });
        for segment in error.path().iter().chain(&missing) {
            (path, found) = match segment {
                Segment::Seq { index } => (format!("{path}[{index}]"), &found[index]),
                Segment::Map { key } if path.is_empty() => (key.clone(), &found[key]),
                Segment::Map { key } => (format!("{path}.{key}"), &found[key]),
                Segment::Enum { .. } | Segment::Unknown => break,
            };
        }
        // serde's messages quote the value, and end with what is expected, in Rust's words and not JSON's.
        let expected = match message.rsplit_once(", expected ").map_or(&*message, |(_, expected)| expected) {
            _ if missing.is_some() => "given",
            "a boolean" => "true or false",
            "a borrowed string" => "a string",
            "a sequence" => "an array",
            "a map" | "fewer elements in array" => "an object",
            "u32" => "a whole number of up to 32 bits",
            other => other,
        };
        Self { path, found, expected: expected.into() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[derive(Debug, Deserialize)]
    #[serde(expecting = "an object")]
    struct Call<'a> {
        name: &'a str,
        flags: Option<Vec<bool>>,
    }

    #[test]
    fn a_mismatch_has_its_path_and_never_quotes_its_value() {
        let good = json!([{"name": "f", "flags": null}]);
        assert!(matches!(deserialize::<Vec<Call>>(&good, "").unwrap()[..], [Call { name: "f", flags: None }]));
        for (call, path, found, expected) in [
            (json!(7), "calls[0]", json!(7), "an object"),
            (json!({}), "calls[0].name", json!(null), "given"),
            (json!({"name": 7}), "calls[0].name", json!(7), "a string"),
            (json!({"name": "f", "flags": {}}), "calls[0].flags", json!({}), "an array"),
            (json!({"flags": [true, ", expected x"]}), "calls[0].flags[1]", json!(", expected x"), "true or false"),
        ] {
            let calls = json!([call]);
            let mismatch = deserialize::<Vec<Call>>(&calls, "calls").unwrap_err();
            assert_eq!((&*mismatch.path, mismatch.found, &*mismatch.expected), (path, &found, expected));
        }
    }
}
