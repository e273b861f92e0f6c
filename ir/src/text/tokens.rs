//! Reads the words, numbers and lists that the text form is made of.

use crate::Real;

/// Text that is not valid IR.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct ParseError {
    line: usize,
    problem: String,
}

pub(super) type Parsed<T> = Result<T, ParseError>;

pub(super) struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
    /// Whether the body of a `repeat` is being parsed. Loops do not nest, which bounds the parser's recursion.
    pub(super) is_in_loop: bool,
}

impl<'a> Parser<'a> {
    /// Reads all of `text` as one `item`.
    pub(super) fn whole<T>(text: &'a str, item: fn(&mut Self) -> Parsed<T>) -> Parsed<T> {
        let mut parser = Self { text, rest: text, is_in_loop: false };
        let item = item(&mut parser)?;
        if parser.peek().is_empty() { Ok(item) } else { Err(parser.expected("the end")) }
    }

    /// Reads the `N =` that opens a definition. Definitions are numbered in order, so `N` must be `index`.
    pub(super) fn label(&mut self, index: usize) -> Parsed<()> {
        self.expect(&index.to_string())?;
        self.expect("=")
    }

    pub(super) fn bracketed<T>(&mut self, item: fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        self.expect("[")?;
        let items = if self.peek() == "]" { Vec::new() } else { self.separated(item)? };
        self.expect("]")?;
        Ok(items)
    }

    pub(super) fn separated<T>(&mut self, item: impl Fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub(super) fn string(&mut self) -> Parsed<String> {
        self.expect("\"")?;
        let (mut string, mut characters) = (String::new(), self.rest.chars());
        loop {
            match characters.next() {
                Some('"') => break,
                Some('\\') => string.extend(characters.next()),
                Some(character) => string.push(character),
                None => return Err(self.error("the string does not end")),
            }
        }
        self.rest = characters.as_str();
        Ok(string)
    }

    pub(super) fn number(&mut self) -> Parsed<usize> {
        // Sizes stay far enough below the word size that shape rules can add them.
        self.token("a number", |token| token.parse().ok().filter(|&number| number < 1 << 48))
    }

    pub(super) fn real(&mut self) -> Parsed<Real> {
        self.token("a real number", |token| token.parse().ok().map(Real::new))
    }

    pub(super) fn named<T: Clone>(&mut self, what: &str, table: &[(&str, T)]) -> Parsed<T> {
        self.token(what, |token| lookup(table, token))
    }

    pub(super) fn token<T>(&mut self, what: &str, read: impl FnOnce(&str) -> Option<T>) -> Parsed<T> {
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

    pub(super) fn expected(&self, what: &str) -> ParseError {
        let (found, rest) = split_token(self.rest);
        Self { rest, ..*self }.error(format!("expected {what}, found `{found}`"))
    }

    pub(super) fn error(&self, problem: impl ToString) -> ParseError {
        let read = &self.text[..self.text.len() - self.rest.len()];
        ParseError { line: 1 + read.matches('\n').count(), problem: problem.to_string() }
    }
}

pub(super) fn lookup<T: Clone>(table: &[(&str, T)], name: &str) -> Option<T> {
    table.iter().find(|(known, _)| *known == name).map(|(_, item)| item.clone())
}

/// The next word or punctuation mark, which is empty at the end, and what follows it.
fn split_token(mut text: &str) -> (&str, &str) {
    text = text.trim_start();
    while text.starts_with(';') {
        text = text.split_once('\n').map_or("", |(_, rest)| rest).trim_start();
    }
    let word = text.find(|c: char| !c.is_alphanumeric() && !"_.-".contains(c)).unwrap_or(text.len());
    text.split_at(if word > 0 { word } else { text.chars().next().map_or(0, char::len_utf8) })
}
