//! Prints template values as Python's `json.dumps` and `str` do.
//!
//! A model saw its tools in exactly that spelling during training. minijinja's own differs in spacing, escapes,
//! quotes and floats, and so would give other tokens.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

/// The deepest nesting that is printed. It is above what a JSON file can nest, and bounds values that contain
/// themselves.
const MAX_DEPTH: usize = 200;
const MAX_INDENT: usize = 64;

/// The `tojson` filter of transformers, which unlike Jinja's keeps key order and escapes no HTML.
pub(super) fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let ensure_ascii = ensure_ascii.or(options.get("ensure_ascii")?) == Some(true);
    let mut printer = Printer::new(Syntax::Json { ensure_ascii });
    printer.sort_keys = options.get::<Option<bool>>("sort_keys")? == Some(true);
    if let Some(indent) = options.get::<Option<Value>>("indent")? {
        printer.indent = Some(match (indent.as_str(), indent.as_usize()) {
            (Some(text), _) => text.into(),
            (_, Some(width @ ..=MAX_INDENT)) => " ".repeat(width),
            _ => return Err(invalid(format!("tojson cannot indent by {indent}"))),
        });
        printer.item_separator = ",".into();
    }
    if let Some(separators) = options.get::<Option<Vec<String>>>("separators")? {
        [printer.item_separator, printer.key_separator] =
            separators.try_into().map_err(|_| invalid("tojson takes two separators".into()))?;
    }
    options.assert_all_used()?;
    printer.print(value)
}

/// The text that `{{ value }}` writes, which is Python's `str(value)`.
pub(super) fn str(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::Seq | ValueKind::Map | ValueKind::Number => Printer::new(Syntax::Repr).print(value),
        _ => Ok(value.to_string()),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Syntax {
    Json { ensure_ascii: bool },
    Repr,
}

struct Printer {
    syntax: Syntax,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
    text: String,
}

impl Printer {
    fn new(syntax: Syntax) -> Self {
        let (item_separator, key_separator) = (", ".into(), ": ".into());
        Self { syntax, indent: None, item_separator, key_separator, sort_keys: false, text: String::new() }
    }

    fn print(mut self, value: &Value) -> Result<String, Error> {
        self.value(value, 0)?;
        Ok(self.text)
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.collection(value, depth)?,
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Number if value.is_integer() => self.text += &value.to_string(),
            ValueKind::Number => self.float(value.clone().try_into()?),
            _ if self.syntax == Syntax::Repr => self.text += &value.to_string(),
            ValueKind::None => self.text += "null",
            ValueKind::Bool => self.text += &value.is_true().to_string(),
            kind => return Err(invalid(format!("a value that is {kind} has no JSON form"))),
        }
        Ok(())
    }

    fn collection(&mut self, collection: &Value, depth: usize) -> Result<(), Error> {
        if depth == MAX_DEPTH {
            return Err(invalid("a value is nested too deeply to print".into()));
        }
        let is_map = collection.kind() == ValueKind::Map;
        let mut items: Vec<Value> = collection.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.text += &self.item_separator;
            }
            self.new_line(depth + 1);
            if is_map {
                self.key(item, depth + 1)?;
                self.value(&collection.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn key(&mut self, key: &Value, depth: usize) -> Result<(), Error> {
        let quote = if self.syntax == Syntax::Repr || key.kind() == ValueKind::String { "" } else { "\"" };
        self.text += quote;
        self.value(key, depth)?;
        self.text += quote;
        self.text += &self.key_separator;
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text += &indent.repeat(depth);
        }
    }

    fn string(&mut self, string: &str) {
        let json = self.syntax != Syntax::Repr;
        let ascii_only = self.syntax == Syntax::Json { ensure_ascii: true };
        let quote = if json || (string.contains('\'') && !string.contains('"')) { '"' } else { '\'' };
        self.text.push(quote);
        for c in string.chars() {
            match c {
                '\n' => self.text += "\\n",
                '\r' => self.text += "\\r",
                '\t' => self.text += "\\t",
                '\x08' if json => self.text += "\\b",
                '\x0C' if json => self.text += "\\f",
                _ if c == quote || c == '\\' => self.text.extend(['\\', c]),
                ..' ' | '\x7F'..='\u{A0}' | '\u{AD}' if !json => self.text += &format!("\\x{:02x}", u32::from(c)),
                _ if c < ' ' || (ascii_only && c > '~') => {
                    self.text.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
                }
                _ => self.text.push(c),
            }
        }
        self.text.push(quote);
    }

    fn float(&mut self, number: f64) {
        // `Debug` has Python's digits and turns to exponents at the same sizes, but spells them differently.
        let text = format!("{number:?}");
        self.text += &match text.split_once('e') {
            Some((digits, exponent)) => match exponent.strip_prefix('-') {
                Some(magnitude) => format!("{digits}e-{magnitude:0>2}"),
                None => format!("{digits}e+{exponent}"),
            },
            None if self.syntax == Syntax::Repr => text.replace("NaN", "nan"),
            None => text.replace("inf", "Infinity"),
        };
    }
}

fn invalid(detail: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, detail)
}
