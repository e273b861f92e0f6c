//! Python's string methods. `minijinja-contrib` has most, but lacks these or gives other results.

use minijinja::value::{Kwargs, from_args};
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
        "split" | "rsplit" => {
            let (separator, most, named): (Option<&str>, Option<isize>, Kwargs) = from_args(args)?;
            let (separator, most) = (separator.or(named.get("sep")?), most.or(named.get("maxsplit")?));
            named.assert_all_used()?;
            let count = most.and_then(|most| usize::try_from(most).ok()).map_or(usize::MAX, |most| most + 1);
            Value::from_iter(split(text, separator, count, method == "rsplit"))
        }
        "splitlines" if args.is_empty() => {
            let is_break = |letter| "\n\r\x0b\x0c\x1c\x1d\x1e\u{85}\u{2028}\u{2029}".contains(letter);
            Value::from_iter(text.replace("\r\n", "\n").split_terminator(is_break))
        }
        "isspace" | "isdigit" | "isnumeric" | "isalpha" | "isalnum" if text.is_empty() => false.into(),
        "islower" => (text.contains(char::is_lowercase) && !text.contains(char::is_uppercase)).into(),
        "isupper" => (text.contains(char::is_uppercase) && !text.contains(char::is_lowercase)).into(),
        _ => return library(),
    })
}

/// Splits `text` into at most `count` parts. With no separator, any run of white space counts as one.
fn split<'a>(mut text: &'a str, separator: Option<&str>, count: usize, from_right: bool) -> Vec<&'a str> {
    let mut parts: Vec<&str> = match (separator, from_right) {
        (Some(separator), false) => text.splitn(count, separator).collect(),
        (Some(separator), true) => text.rsplitn(count, separator).collect(),
        (None, _) => Vec::from_iter((1..=count).map_while(|nth| {
            let rest = if from_right { text.trim_end() } else { text.trim_start() };
            let cut = match from_right {
                true => rest.rsplit_once(char::is_whitespace).map(|(rest, word)| (word, rest)),
                false => rest.split_once(char::is_whitespace),
            };
            let word;
            (word, text) = cut.filter(|_| nth < count).unwrap_or((rest, ""));
            (!word.is_empty()).then_some(word)
        })),
    };
    if from_right {
        parts.reverse();
    }
    parts
}

#[cfg(test)]
mod tests {
    use minijinja::Environment;

    #[test]
    fn results_are_pythons() {
        let mut environment = Environment::new();
        environment.set_unknown_method_callback(super::call);
        for truth in [
            "' a  b c '.split() == ['a', 'b', 'c'] and ''.split() == [] and ''.split(',') == ['']",
            "' a  b c '.split(maxsplit=1) == ['a', 'b c '] and ' a  b c '.rsplit(none, 1) == [' a  b', 'c']",
            "'a,b,c'.rsplit(',', maxsplit=1) == ['a,b', 'c'] and 'a,b,c'.split(',', 1) == ['a', 'b,c']",
            "'a\\rb\\r\\n\\nc\\n'.splitlines() == ['a', 'b', '', 'c']",
            "not ''.isspace() and ' '.isspace() and 'a1'.islower() and 'A 1'.isupper() and not '1'.isupper()",
        ] {
            assert!(environment.compile_expression(truth).unwrap().eval(()).unwrap().is_true(), "{truth}");
        }
    }
}
