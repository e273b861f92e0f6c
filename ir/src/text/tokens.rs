//! Reads the words, numbers and lists that the text form is made of.

use std::collections::BTreeMap;

use crate::Real;

/// Sizes stay far enough below the word size that shape rules can add them.
const SIZE_LIMIT: usize = 1 << 48;

/// The most characters of a word that an error quotes.
const QUOTED: usize = 60;

/// Text that is not valid IR. Lines and columns count from 1.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}, column {column}: {problem}")]
pub struct ParseError {
    pub line: usize,
    pub column: usize,
    pub problem: String,
}

pub(super) type Parsed<T> = Result<T, ParseError>;

/// The byte offset at which a word starts.
#[derive(Clone, Copy, Default)]
pub(super) struct At(usize);

/// The index that each name of one kind stands for.
pub(super) type Labels<'a> = BTreeMap<&'a str, usize>;

/// A recursive-descent parser. The methods for functions and programs are in the modules of those names.
pub(super) struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
    pub(super) sizes: BTreeMap<&'a str, usize>,
    /// Whether the body of a `repeat` is being parsed. Loops do not nest, which bounds the parser's recursion.
    pub(super) is_in_loop: bool,
    /// Whether the text is a user's, and so is held to the [limits](super::limits).
    pub(super) is_source: bool,
    /// How many operations have been read.
    pub(super) operations: usize,
}

impl<'a> Parser<'a> {
    /// Reads all of `text` as one `item`.
    pub(super) fn whole<T>(text: &'a str, item: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        let mut parser =
            Self { text, rest: text, sizes: BTreeMap::new(), is_in_loop: false, is_source: false, operations: 0 };
        let item = item(&mut parser)?;
        if parser.peek().is_empty() { Ok(item) } else { Err(parser.expected("the end")) }
    }

    /// Reads the `NAME =` that opens a definition. The caller records the name once the definition has ended.
    pub(super) fn label(&mut self, known: &Labels) -> Parsed<&'a str> {
        let (at, name) = (self.at(), self.name()?);
        if known.contains_key(name) {
            return Err(self.error(at, format!("`{}` is defined twice", quoted(name))));
        }
        self.expect("=").map(|()| name)
    }

    /// Reads the name of something of this `kind` that has been defined.
    pub(super) fn defined(&mut self, kind: &str, known: &Labels) -> Parsed<usize> {
        let (at, name) = (self.at(), self.name()?);
        known.get(name).copied().ok_or_else(|| self.unknown(at, kind, name, known.keys().copied()))
    }

    pub(super) fn name(&mut self) -> Parsed<&'a str> {
        let word = self.peek();
        // The compiler makes names longer, so only the names in a user's file are limited.
        if self.is_source && word.len() > QUOTED {
            return Err(self.expected(&format!("a name of at most {QUOTED} characters")));
        }
        self.token("a name of letters, digits and underscores", |_| is_name(word).then_some(word))
    }

    pub(super) fn bracketed<T>(&mut self, item: fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        self.expect("[")?;
        let items = if self.peek() == "]" { Vec::new() } else { self.separated(item)? };
        self.token("`,` or `]`", |token| (token == "]").then_some(items))
    }

    pub(super) fn separated<T>(&mut self, item: impl Fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub(super) fn string(&mut self) -> Parsed<String> {
        let at = self.at();
        self.expect("\"")?;
        let (mut string, mut characters) = (String::new(), self.rest.chars());
        loop {
            match characters.next() {
                Some('"') => break,
                Some('\\') => string.extend(characters.next()),
                Some(character) => string.push(character),
                None => return Err(self.error(at, "the string does not end")),
            }
        }
        self.rest = characters.as_str();
        Ok(string)
    }

    /// Reads a product of whole numbers and of sizes.
    pub(super) fn number(&mut self) -> Parsed<usize> {
        let (at, mut product) = (self.at(), self.factor()?);
        while self.eat("*") {
            product = product.saturating_mul(self.factor()?);
        }
        if product < SIZE_LIMIT { Ok(product) } else { Err(self.error(at, "expected a number below 2^48")) }
    }

    fn factor(&mut self) -> Parsed<usize> {
        let size = self.sizes.get(self.peek()).copied();
        if size.is_none() && !self.sizes.is_empty() && self.peek().starts_with(char::is_alphabetic) {
            return Err(self.unknown(self.at(), "size", self.peek(), self.sizes.keys().copied()));
        }
        self.token("a whole number or a size", |token| size.or(token.parse().ok()))
    }

    pub(super) fn real(&mut self) -> Parsed<Real> {
        let size = self.sizes.get(self.peek()).map(|&size| size as f32);
        self.token("a real number or a size", |token| size.or(token.parse().ok()).map(Real::new))
    }

    pub(super) fn named<T: Clone>(&mut self, what: &str, table: &[(&str, T)]) -> Parsed<T> {
        self.token(what, |token| lookup(table, token))
    }

    pub(super) fn token<T>(&mut self, what: &str, read: impl FnOnce(&'a str) -> Option<T>) -> Parsed<T> {
        let item = read(self.peek()).ok_or_else(|| self.expected(what))?;
        self.next();
        Ok(item)
    }

    pub(super) fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    pub(super) fn eat(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        if found {
            self.next();
        }
        found
    }

    pub(super) fn peek(&self) -> &'a str {
        split_token(self.rest).0
    }

    pub(super) fn next(&mut self) -> &'a str {
        let token;
        (token, self.rest) = split_token(self.rest);
        token
    }

    /// The position of the next word.
    pub(super) fn at(&self) -> At {
        let (token, rest) = split_token(self.rest);
        At(self.text.len() - rest.len() - token.len())
    }

    pub(super) fn expected(&self, what: &str) -> ParseError {
        let found = if self.peek().is_empty() { "the end".to_owned() } else { format!("`{}`", quoted(self.peek())) };
        self.error(self.at(), format!("expected {what}, found {found}"))
    }

    pub(super) fn unknown<'k>(
        &self,
        at: At,
        kind: &str,
        name: &str,
        known: impl Iterator<Item = &'k str>,
    ) -> ParseError {
        let name = quoted(name);
        let nearest = known.min_by_key(|other| strsim::damerau_levenshtein(&quoted(other), &name));
        let hint = nearest.map(|other| format!("; the nearest is `{}`", quoted(other))).unwrap_or_default();
        self.error(at, format!("there is no {kind} `{name}`{hint}"))
    }

    pub(super) fn error(&self, At(offset): At, problem: impl ToString) -> ParseError {
        let lines = self.text[..offset].split('\n');
        let column = 1 + lines.clone().next_back().map_or(0, |line| line.chars().count());
        ParseError { line: lines.count(), column, problem: problem.to_string() }
    }
}

pub(super) fn lookup<T: Clone>(table: &[(&str, T)], name: &str) -> Option<T> {
    table.iter().find(|(known, _)| *known == name).map(|(_, item)| item.clone())
}

/// Whether `word` is a valid name. Names end up in generated source and in file names, so few characters are allowed.
fn is_name(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

fn quoted(word: &str) -> String {
    word.chars().take(QUOTED).flat_map(char::escape_debug).collect()
}

/// Splits `text` into its next word or punctuation mark, and what follows. At the end, the word is empty.
fn split_token(mut text: &str) -> (&str, &str) {
    text = text.trim_start();
    while text.starts_with(';') {
        text = text.split_once('\n').map_or("", |(_, rest)| rest).trim_start();
    }
    let word = text.find(|c: char| !c.is_alphanumeric() && !"_.-".contains(c)).unwrap_or(text.len());
    text.split_at(if word > 0 { word } else { text.chars().next().map_or(0, char::len_utf8) })
}
