//! Python's string methods. `minijinja-contrib` has most, but lacks these or counts their places in bytes.

use minijinja::value::from_args;
use minijinja::{Error, ErrorKind, State, Value};

pub(super) fn call(state: &State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let library = || minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args);
    let Some(text) = value.as_str() else { return library() };
    let part = || from_args(args).map(|(part,): (&str,)| part);
    Ok(match method {
        "find" | "rfind" | "index" | "rindex" => {
            let byte = if method.starts_with('r') { text.rfind(part()?) } else { text.find(part()?) };
            match byte {
                Some(byte) => text[..byte].chars().count().into(),
                None if method.ends_with("find") => (-1).into(),
                None => return Err(Error::new(ErrorKind::InvalidOperation, "substring not found")),
            }
        }
        "count" => text.matches(part()?).count().into(),
        "removeprefix" => text.strip_prefix(part()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(part()?).unwrap_or(text).into(),
        "partition" => {
            let separator = part()?;
            Value::from_iter(text.split_once(separator).map_or([text, "", ""], |(a, b)| [a, separator, b]))
        }
        "rpartition" => {
            let separator = part()?;
            Value::from_iter(text.rsplit_once(separator).map_or(["", "", text], |(a, b)| [a, separator, b]))
        }
        "rsplit" => {
            let (separator, most): (&str, Option<isize>) = from_args(args)?;
            let count = most.and_then(|most| usize::try_from(most).ok()).map_or(usize::MAX, |most| most + 1);
            let mut parts: Vec<&str> = text.rsplitn(count, separator).collect();
            parts.reverse();
            Value::from_iter(parts)
        }
        _ => return library(),
    })
}
